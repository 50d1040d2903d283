"""Made-up run states with known tensors, and the ways in which ranks can split them."""

import json
import math
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from checkpoint.load import load
from checkpoint.manifest import KINDS, RunState, _own_checksum
from checkpoint.save import Saver
from data.tokenizing.tokenizer import load_tokenizer
from model.assembled import Model, model_parameters
from model.parameters import share
from model.pieces import Piece, cut_into_pieces

TINY = Model(
    num_layers=2, hidden_size=8, num_heads=2, num_kv_heads=2, head_dim=4, ffn_size=12,
    vocab_size=101, mtp_layers=1,
)  # fmt: skip
TOKENIZER_FILES = load_tokenizer("bytes").files()
VERSION_1 = Path(__file__).with_name("version_1") / "run/checkpoints/step_00000002"
SGD = ("weight", "momentum")
FROZEN = "embedding.weight"


def alone(value):
    return [json.loads(json.dumps(value))]


def gather(value):
    texts = [None] * dist.get_world_size()
    dist.all_gather_object(texts, json.dumps(value))
    return [json.loads(text) for text in texts]


def state_at(step, architecture=TINY):
    config = {"model": {"max_positions": 64}, "parallel": {"pp": 1, "layout": "even"}}
    config |= {"objective": {"kind": "lm"}, "optim": {"kind": "adamw"}}
    return RunState(step, 100 * step, step, "run-id", {"at": [step]}, config, architecture, "print")


def whole(kind, name, shape, step):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{kind} {name} {step}".encode()))
    return torch.randn(shape, generator=generator)


def part_of(tensor, box):
    return tensor[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]


def blank(rank=0, pp=1, tp=1, dp=1, architecture=TINY, kinds=KINDS):
    """NaN pieces: whole tensors go to pp ranks, boxes to tp ranks, flat runs to dp ranks."""
    specs = list(model_parameters(architecture).values())
    pp_rank, tp_rank, dp_rank = rank // (tp * dp), rank % tp, rank // tp % dp
    boxes = [
        (spec.name, spec.box(tp_rank, tp))
        for spec in specs[pp_rank::pp]
        if spec.tp_dim is not None or tp_rank == 0
    ]
    run = share(sum(math.prod(box.shape) for _, box in boxes), dp_rank, dp)
    return {
        kind: list(cut_into_pieces(torch.full((len(run),), math.nan), run.start, boxes))
        for kind in kinds
    }


def expected(kind, piece, step, architecture=TINY):
    shape = model_parameters(architecture)[piece.name].shape
    return part_of(whole(kind, piece.name, shape, step), piece.box)


def filled(step, architecture=TINY, **split):
    tensors = blank(architecture=architecture, **split)
    for kind, pieces in tensors.items():
        for piece in pieces:
            piece.tensor.copy_(expected(kind, piece, step, architecture))
    return tensors


def partly_frozen(tensors):
    return {
        kind: [piece for piece in pieces if kind == "weight" or piece.name != FROZEN]
        for kind, pieces in tensors.items()
    }


def assert_holds(tensors, step):
    for kind, pieces in tensors.items():
        for piece in pieces:
            assert torch.equal(piece.tensor, expected(kind, piece, step)), (kind, piece.name)


def assert_loads(folder, step):
    tensors = blank()
    assert load(folder, tensors, alone).state == state_at(step)
    assert_holds(tensors, step)


def saver(run_dir, keep=0, async_save=False, rank=0, gather=alone):
    return Saver(run_dir, rank, gather, keep, async_save, TOKENIZER_FILES)


def save(run_dir, *steps, **options):
    """Save these steps from one process, and return the last one's folder."""
    writer = saver(run_dir, **options)
    for step in steps:
        writer.save(state_at(step), filled(step))
    return writer.wait()


def save_tensors(run_dir, step, tensors):
    writer = saver(run_dir)
    writer.save(state_at(step), tensors)
    return writer.wait()


def save_from_threads(run_dir, steps):
    """`steps` has each rank's tensors by step. Threads stand for ranks, so there can be many."""
    (size,) = set(map(len, steps.values()))
    values, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def gather_as(rank, value):
        values[rank] = json.dumps(value)
        barrier.wait()
        gathered = list(map(json.loads, values))
        barrier.wait()
        return gathered

    def save_as(rank):
        writer = saver(run_dir, rank=rank, gather=partial(gather_as, rank))
        for step, shares in steps.items():
            writer.save(state_at(step), shares[rank])
        return writer.wait()

    with ThreadPoolExecutor(size) as pool:
        (folder,) = set(pool.map(save_as, range(size)))
    return folder


def use_small_chunks(patch):
    """Chunks of 25 elements, which end in the middle of rows."""
    patch.setattr("checkpoint.save.CHUNK_BYTES", 100)


def save_as_rank(run_dir, step, split):
    rank = dist.get_rank()
    writer = saver(run_dir, async_save=True, rank=rank, gather=gather)
    with pytest.MonkeyPatch.context() as patch:
        use_small_chunks(patch)
        writer.save(state_at(step), filled(step, rank=rank, **split))
        return writer.wait()


def save_split(ranks, run_dir, step, **split):
    """Save from real ranks, and return the folder."""
    (folder,) = set(ranks.run(math.prod(split.values()), save_as_rank, run_dir, step, split))
    return folder


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error), str(error)
    return None


def pieces_of(weights):
    return [Piece(name, (0,) * tensor.dim(), tensor) for name, tensor in weights.items()]


def flip_byte(path, position=-1):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def edit_manifest(folder, change, reseal=False):
    document = json.loads((folder / "manifest.json").read_text())
    change(document)
    if reseal:
        document["checksum"] = _own_checksum(document)
    (folder / "manifest.json").write_text(json.dumps(document))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def names_in(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())
