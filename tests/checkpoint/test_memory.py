"""Loading and exporting stream: their memory does not follow the size of the model."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from checkpoint.huggingface.export import export
from checkpoint.load import load
from checkpoint.manifest import read_manifest
from model.pieces import Piece
from tests.checkpoint import runs
from tests.one_process import import_weights

LARGE = replace(runs.TINY, vocab_size=1 << 21, tie_embeddings=True)
EMBEDDING_MIB = 64


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def growth_mib(function, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident_mib("VmRSS")
    function(*arguments)
    return resident_mib("VmHWM") - before


def measure(run_dir):
    writer, out = runs.saver(run_dir), run_dir / "out"
    piece = Piece("embedding.weight", (1_000_000, 0), torch.zeros(1 << 16, 8))
    tensors = runs.blank(architecture=LARGE)
    for weight in tensors["weight"]:
        weight.tensor.zero_()  # an export refuses NaN
    growth = {"save": growth_mib(writer.save, runs.state_at(1, LARGE), tensors)}
    growth["load"] = growth_mib(load, writer.wait(), {"weight": [piece]}, runs.alone)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("model.pieces._BLOCK_ELEMENTS", 1 << 19)
        manifest = read_manifest(writer.wait())
        growth["export"] = growth_mib(export, manifest, out, torch.float32, 10**9)
    growth["import"] = growth_mib(import_weights, out, [piece])
    return growth


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_whole_tensor_is_held(ranks, tmp_path):
    (growth,) = ranks.run(1, measure, tmp_path)
    assert max(growth.values()) < EMBEDDING_MIB / 2, growth
