"""Gives a rank its first weights, from wherever the job's origin says."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from checkpoint.agreement import Gather, together
from checkpoint.base import Base, weights_fingerprint
from checkpoint.huggingface.adapter import import_adapter
from checkpoint.huggingface.weights import PretrainedWeights, fetch_weights
from checkpoint.load import load
from checkpoint.manifest import CARRIED, Manifest, read_manifest_only, tensor_shapes, with_catalog
from checkpoint.shards import ShardReader, Tensors
from model.init import initialize
from model.ops.nf4 import fill_quantized
from model.pieces import Piece, empty_row_blocks
from parallel.engine import Engine
from support.errors import UserError
from support.progress import progress
from training.job.job import Job
from training.job.origin import Origin, can_use_base, from_checkpoint, from_pretrained
from training.launch.rank import Rank

_NEW_ROW_SPREAD = 0.01  # a share of the old rows' std; enough to tell new tokens apart


def build_engine(job: Job, rank: Rank) -> Engine:
    # A link that cannot be opened is a hang like any other; loading may take any time.
    rank.activity.restart("wait", "its links to the other ranks to open")
    layout, program = job.plan.layout, job.plan.program
    engine = Engine(job.setup, layout, program, rank.device, rank.activity, job.balance)
    rank.groups.extend(engine.mesh.groups)
    rank.activity.restart("storage", "loading weights")
    if engine.teacher and (theirs := job.of_teacher):
        fill_engine(theirs, rank, engine.teacher)
        rank.activity.restart("storage", "loading weights")
    return engine


def loaded_engine(job: Job, rank: Rank) -> Engine:
    fill_engine(job, rank, engine := build_engine(job, rank))
    return engine


def fill_engine(job: Job, rank: Rank, engine: Engine) -> None:
    rank.activity.restart("storage", "loading weights")
    with progress("loading the weights"):
        fill_weights(job, engine.weight_pieces(), rank.host.gather)
    rank.activity.restart("wait", "the weights of the other ranks")
    engine.weights.all_gather()


def fill_weights(job: Job, pieces: list[Piece], gather: Gather) -> None:
    fill_state(job, {"weight": pieces}, gather)


def fill_state(job: Job, tensors: dict[str, list[Piece]], gather: Gather) -> None:
    """Load the origin's tensors. Weights that it lacks are initialized; other kinds are left."""
    together(gather, lambda: _Filler(job).fill_all(tensors))


class _Filler:
    """Makes any part of any tensor on this rank alone, and the same on all ranks."""

    def __init__(self, job: Job) -> None:
        self._job, origin = job, job.origin
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the tensors in the origin's folder
        self._read: Callable[[Tensors], None] = lambda tensors: None
        if origin.folder and origin.architecture and origin.kind == "pretrained":
            weights = PretrainedWeights(origin.folder, job.plugins.catalog)
            self._shapes = tensor_shapes(origin.architecture.untuned)
            self._read = lambda tensors: weights.fill(tensors["weight"])
        elif origin.folder:
            manifest = read_manifest_only(origin.folder)
            self._shapes, self._read = manifest.shapes, ShardReader(manifest).fill

    def fill_all(self, tensors: dict[str, list[Piece]]) -> None:
        for kind in sorted(tensors.keys() - {"weight"}):
            self._read({kind: _by_age(tensors[kind], self._shapes)[0]})
        self._fill(tensors["weight"])
        if adapter := self._job.origin.adapter:
            import_adapter(adapter, tensors["weight"], self._fill)

    def _fill(self, pieces: list[Piece]) -> None:
        config, (old, new) = self._job.config, _by_age(pieces, self._shapes)
        self._read_weights(old)
        model, std = self._job.setup.architecture, config.model.init_std
        packed = {piece.name for piece in new if model.all_parameters[piece.name].role == "nf4"}
        fill_quantized((piece for piece in new if piece.name in packed), self._fill)
        initialize([p for p in new if p.name not in packed], model, config.train.seed, std)
        added_rows = [piece for piece in new if piece.name in self._shapes]
        _center(added_rows, self._shapes, self._read_weights, std)

    def _read_weights(self, pieces: list[Piece]) -> None:
        self._read({"weight": pieces})


def identify_base(job: Job, rank: Rank) -> Base | None:
    """The run's base. Published weights get their fingerprint now that they are at hand."""
    base, folder = job.origin.base, job.origin.folder
    if not (job.origin.kind == "pretrained" and base and folder):
        return base
    found = together(rank.host.gather, lambda: None if rank.number else weights_fingerprint(folder))
    return replace(base, fingerprint=found[0])


def carried_tensors(job: Job, rank: Rank) -> bytes | None:
    """On rank 0, the file of the origin's tensors that the run leaves alone, if it has any."""
    origin, found = job.origin, list[bytes | None]()

    def read() -> None:
        if rank.number or not origin.folder:
            found.append(None)
        elif origin.kind == "pretrained":
            weights = PretrainedWeights(origin.folder, job.plugins.catalog)
            found.append(weights.carried_tensors(bool(job.setup.architecture.mtp_layers)))
        else:
            path = read_manifest_only(origin.folder).kept_file(CARRIED)
            found.append(path.read_bytes() if path else None)

    together(rank.host.gather, read)
    return found[0]


def recover_adapters(
    job: Job, rank: Rank, trained: dict[str, list[Piece]], frozen: list[Piece], folder: Path
) -> Manifest | None:
    """Load what trains from a damaged LoRA checkpoint, and the rest from its base, if both can."""
    gather, origins = rank.host.gather, list[Origin]()
    try:
        manifest = load(folder, trained, gather)
        if not (can_use_base(manifest.state) and (base := manifest.state.base)):
            return None
        together(gather, manifest.check_kept_files if rank.number == 0 else lambda: None)
        together(gather, lambda: origins.append(open_base(job, base, checks=rank.number == 0)))
        fill_weights(replace(job, origin=origins[0]), frozen, gather)
    except UserError:
        return None
    return manifest


def open_base(job: Job, base: Base, checks: bool) -> Origin:
    if base.is_checkpoint:
        manifest = with_catalog(read_manifest_only(Path(base.name)), job.plugins.catalog)
        origin = from_checkpoint("checkpoint", base.name, manifest)
        is_same = manifest.fingerprint == base.fingerprint
    else:
        origin = from_pretrained(base.source, job.plugins.catalog)
        assert origin.architecture
        folder = fetch_weights(origin.source, origin.architecture)
        origin, is_same = replace(origin, folder=folder), not checks or base.is_in(folder)
    if not is_same:
        raise UserError(f"{base.name} holds other weights by now")
    return origin


def _by_age(
    pieces: list[Piece], shapes: dict[str, tuple[int, ...]]
) -> tuple[list[Piece], list[Piece]]:
    """The parts that lie inside the origin's tensors, and the rest. Only rows are ever added."""
    old, new = [], []
    for name, (first, *others), tensor in pieces:
        count = max(shapes.get(name, (0,))[0] - first, 0)
        old.append(Piece(name, (first, *others), tensor[:count]))
        new.append(Piece(name, (first + count, *others), tensor[count:]))
    return [p for p in old if p.tensor.numel()], [p for p in new if p.tensor.numel()]


def _center(
    pieces: list[Piece],
    shapes: dict[str, tuple[int, ...]],
    read: Callable[[list[Piece]], None],
    std: float,
) -> None:
    """Move fresh rows to the old ones' mean, where they barely disturb old tokens' odds."""
    moments = {name: _moments(name, shapes[name], read) for name in {p.name for p in pieces}}
    for name, (_, left), tensor in pieces:
        mean, spread = (each[left : left + tensor.shape[1]].to(tensor) for each in moments[name])
        tensor.mul_(spread * (_NEW_ROW_SPREAD / std)).add_(mean)


def _moments(name: str, shape: tuple[int, ...], read: Callable[[list[Piece]], None]) -> Tensor:
    """Each column's mean and standard deviation, read in the same blocks under every layout."""
    rows, width = shape
    sums = torch.zeros(2, width, dtype=torch.float64)
    for piece in empty_row_blocks(name, shape):
        read([piece])
        block = piece.tensor.double()
        sums += torch.stack([block.sum(0), block.square().sum(0)])
    mean, square = sums / rows
    return torch.stack([mean, (square - mean**2).clamp(min=0).sqrt()])
