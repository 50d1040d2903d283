"""The format as docs/development/formats.md gives it to readers who have no Pipeloom."""

import json
import re

import pytest
import torch
from safetensors.numpy import load_file
from xxhash import xxh3_64_hexdigest

from checkpoint.load import load
from checkpoint.manifest import KINDS, read_manifest, tensor_shapes
from tests.checkpoint import runs
from tests.processes import ROOT


def documented_reader():
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/development/formats.md").read_text(), re.S
    )
    (recipe,) = (block for block in blocks if "def read_tensor" in block)
    exec(recipe, names := {})
    return names["read_tensor"]


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    return runs.save_split(ranks, tmp_path_factory.mktemp("format"), 3, tp=2, dp=2)


@pytest.mark.parametrize("kind", KINDS)
def test_the_recipe_rebuilds_every_tensor(folder, kind):
    read_tensor = documented_reader()
    for name, shape in tensor_shapes(runs.TINY).items():
        rebuilt = torch.from_numpy(read_tensor(folder, name, kind))
        assert torch.equal(rebuilt, runs.whole(kind, name, shape, 3))


def test_the_recipe_reads_version_1_as_pipeloom_does():
    read_tensor, shapes = documented_reader(), read_manifest(runs.VERSION_1).shapes
    pieces = runs.pieces_of({name: torch.zeros(shape) for name, shape in shapes.items()})
    load(runs.VERSION_1, {"exp_avg": pieces}, runs.alone)
    for name, _, tensor in pieces:
        assert torch.equal(torch.from_numpy(read_tensor(runs.VERSION_1, name, "exp_avg")), tensor)


def test_the_recipe_refuses_a_kind_that_is_not_there(folder):
    with pytest.raises(KeyError, match="momentum"):
        documented_reader()(folder, "norm.weight", "momentum")


def test_the_checksums_are_as_documented(folder):
    fields = json.loads((folder / "manifest.json").read_bytes())
    own, step = fields.pop("checksum"), fields["chunk_bytes"]
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    assert own == xxh3_64_hexdigest(text.encode())
    for name, expected in fields["tokenizer"].items():
        assert expected == xxh3_64_hexdigest((folder / "tokenizer" / name).read_bytes())
    for name, shard in fields["shards"].items():
        content = (folder / name).read_bytes()
        header = content[: 8 + int.from_bytes(content[:8], "little")]
        assert shard["header_checksum"] == xxh3_64_hexdigest(header)
        arrays = load_file(folder / name)
        table = arrays.pop("checksums")
        assert shard["table_checksum"] == xxh3_64_hexdigest(table.tobytes())
        slices = [arrays[key].tobytes() for key in json.loads(header[8:]) if key in arrays]
        chunks = [part[at : at + step] for part in slices for at in range(0, len(part), step)]
        assert [row.tobytes().hex() for row in table] == list(map(xxh3_64_hexdigest, chunks))


def test_the_index_is_as_documented(tmp_path, monkeypatch):
    monkeypatch.setattr("checkpoint.index.PAGE_ENTRIES", 2)
    shares = [runs.filled(1, rank=rank, tp=2, dp=4) for rank in range(8)]
    folder = runs.save_from_threads(tmp_path, {1: shares})
    fields = json.loads((folder / "manifest.json").read_bytes())
    index = (folder / "index.jsonl").read_bytes()
    assert fields["index"] == {"size": len(index), "checksum": xxh3_64_hexdigest(index)}

    def slices(position, length, checksum):
        page = index[position : position + length]
        assert xxh3_64_hexdigest(page) == checksum
        for offsets, shape, below in json.loads(page):
            if isinstance(below, list):
                yield from slices(*below)
            else:
                yield below, (tuple(offsets), tuple(shape))

    listed = [
        (rank, kind, name, box)
        for name, kinds in fields["kinds"].items()
        for kind, root in kinds.items()
        for rank, box in slices(*root)
    ]
    saved = [
        (rank, kind, piece.name, piece.box)
        for rank, share in enumerate(shares)
        for kind, pieces in share.items()
        for piece in pieces
    ]
    assert sorted(listed) == sorted(saved)
