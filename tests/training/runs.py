"""One tiny job in many shapes, its unbroken runs, and what a run leaves in its folder."""

import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

from checkpoint.manifest import KINDS
from tests.checkpoint.test_format import documented_reader
from tests.processes import Command

STEPS, HALF = 4, 2
# Tied weights and a multi-token layer: three blocks share the embedding.
JOB = [
    "model.hidden_size=16", "model.num_heads=2", "model.ffn_size=22", "model.num_layers=2",
    "model.mtp_layers=1", "model.tie_embeddings=true", "model.init_std=0.2",
    f"train.steps={STEPS}", "train.seq_len=8", "train.micro_batch_size=1",
    "train.global_batch_size=4", "train.eval_every=0", "train.device=cpu", "optim.lr=0.01",
]  # fmt: skip
_ALL = "pp=2 dp=2 tp=2 layout=Et|tmL"
SHAPES = {
    "one": "pp=1",
    "pp": "pp=2 layout=Et|tmL",
    "zbv": "pp=2 layout=Et|t|m|L schedule=zbv",
    "empty-rank": "pp=4 layout=Et||tm|L",
    "dp-none": "dp=2 shard=none",
    "dp-optimizer": "dp=2 shard=optimizer",
    "dp-full": "dp=2 shard=full",
    "dp4": "dp=4",
    "tp": "tp=2 sequence_parallel=true",
    "cp": "cp=2",
    "all-none": f"{_ALL} shard=none",
    "all-optimizer": f"{_ALL} shard=optimizer",
    "all-full": f"{_ALL} shard=full",
}
_RESULTS = ("step", "loss", "mtp_loss", "grad_norm", "lr", "tokens", "val_loss")


def parallel(shape):
    return [f"parallel.{setting}" for setting in SHAPES[shape].split()]


def train(shape, *overrides):
    """The command for the tiny job in the folder `run`. A later override replaces an earlier."""
    settings = [*JOB, *parallel(shape), "run.dir=run", *overrides]
    return ["train", *{setting.partition("=")[0]: setting for setting in settings}.values()]


@pytest.fixture
def unbroken(tmp_path_factory):
    """A shape's run from start to end, with every step's checkpoint. It is run only once."""

    def unbroken(shape):
        own = tmp_path_factory.getbasetemp()
        shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
        folder = shared / f"unbroken-{shape}"
        if not folder.exists():
            draft = tmp_path_factory.mktemp("draft")
            command = train(shape, "checkpoint.every=1", "checkpoint.keep=0")
            finished = Command(command, draft).finish()
            assert finished.status == 0, finished.output
            with suppress(OSError):  # another worker was quicker
                (draft / "run").rename(folder)
        return folder

    return unbroken


def copy_until(step, source, run_dir):
    """The folder of a run that died after logging its last step, and had saved up to `step`."""
    shutil.copytree(source, run_dir)
    for later in saved_steps(run_dir)[step:]:
        shutil.rmtree(checkpoint(run_dir, later))


def checkpoint(run_dir, step):
    return run_dir / "checkpoints" / f"step_{step:08d}"


def saved_steps(run_dir):
    return sorted(int(path.name[5:]) for path in run_dir.glob("checkpoints/step_*"))


def results(run_dir):
    """The lines of metrics.jsonl, without what depends on the clock."""
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [{key: row[key] for key in _RESULTS if key in row} for row in rows]


def tensors(folder, kinds=KINDS):
    """Read by the manual's recipe, which shares no code with the trainer."""
    read, names = documented_reader(), json.loads((folder / "manifest.json").read_text())["shapes"]
    return {(kind, name): read(folder, name, kind) for kind in kinds for name in names}


def assert_identical(run_dir, reference, step=STEPS):
    """Every metric up to `step`, and that step's weights and moments, bit for bit."""
    assert results(run_dir) == results(reference)[:step]
    found, expected = (tensors(checkpoint(run, step)) for run in (run_dir, reference))
    assert [key for key in expected if found[key].tobytes() != expected[key].tobytes()] == []


def assert_close(run_dir, reference, first_step=1):
    expected = results(reference)[first_step - 1 :]
    assert results(run_dir) == [pytest.approx(row, rel=2e-5) for row in expected]
    found, expected = (tensors(checkpoint(run, STEPS)) for run in (run_dir, reference))
    for key, tensor in expected.items():
        np.testing.assert_allclose(found[key], tensor, atol=2e-4 * abs(tensor).max(), err_msg=key)
