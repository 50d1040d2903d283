"""The job that the cluster tests run: four pipeline ranks, interleaved, with shared weights."""

import pytest

from tests.system.hosts import TRAIN, call, read_metrics

STEPS = 30
SMALL_RUN = [
    "parallel.pp=4",
    "parallel.layout=E|(t|)*3,m|m||L",
    "model.hidden_size=32",
    "train.seq_len=32",
    "train.global_batch_size=16",
    f"train.steps={STEPS}",
    "train.eval_every=0",
    "train.device=cpu",
    "wandb.mode=disabled",
]
# Keeps W&B to a closed port of the test's own host.
NO_WANDB_SERVER = dict.fromkeys(
    ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"), "http://127.0.0.1:9"
)


def metrics_on_one_node(folder, *overrides):
    call(*TRAIN, *SMALL_RUN, *overrides, f"run.dir={folder}", cwd=folder)
    return read_metrics(folder)


def assert_same_losses(run_dir, reference):
    metrics = read_metrics(run_dir)
    assert [row["step"] for row in metrics] == list(range(1, STEPS + 1))
    # Not bit for bit: a rank's share of the cores, and so the order of its sums, may differ.
    expected = [row["loss"] for row in reference]
    assert [row["loss"] for row in metrics] == pytest.approx(expected, rel=1e-5)


def saved_steps(run_dir):
    manifests = run_dir.glob("checkpoints/step_*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step_")) for path in manifests)
