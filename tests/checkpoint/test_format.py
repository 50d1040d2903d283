"""The format as docs/checkpoints.md gives it to readers who have no Pipeloom."""

import json
import re

import pytest
import torch
from safetensors.numpy import load_file
from xxhash import xxh3_64_hexdigest

from checkpoint.manifest import KINDS, tensor_shapes
from tests.checkpoint import runs
from tests.processes import ROOT


def documented_reader():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S)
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
        for key, array in load_file(folder / name).items():
            chunks = (array.tobytes()[at : at + step] for at in range(0, array.nbytes, step))
            assert shard["slices"][key]["checksums"] == list(map(xxh3_64_hexdigest, chunks))
