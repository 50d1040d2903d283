"""W&B as the real trainer feeds it, read back from offline logs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from tests.training.jobs import JOB, metrics, upset
from tests.training.tracking.wandb_files import history, records, values


def die_once_wandb_has_step_8():
    deadline = time.monotonic() + 100
    while len(history(Path("run"))) < 8 and time.monotonic() < deadline:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.system
def test_save_at_5_die_at_8_and_resume_is_one_run_with_every_step(cli, tmp_path):
    run_dir = tmp_path / "run"
    job = [*JOB, "train.steps=10", "checkpoint.every=5", "parallel.device_tflops=1", "run.dir=run"]
    cli("train", *job, setup=partial(upset, 9, 0, die_once_wandb_has_step_8), status=1)
    assert cli("train", *job).stderr == ""

    assert len({head.run_id for head in records(run_dir, "run")}) == 1
    written, logged = metrics(run_dir), history(run_dir)
    assert [row["step"] for row in written] == list(range(1, 11))
    assert {row["step"] for row in logged[:8]} == set(range(1, 9))
    assert [{key: row[key] for key in written[0]} for row in logged[-5:]] == written[5:]
    assert all(row["loss"] == written[row["step"] - 1]["loss"] for row in logged)
    expected = {"mtp_loss", "lr", "grad_norm", "tokens_per_s", "mfu"}
    assert expected | {"rank_1/busy", "rank_1/peak_memory_gib"} <= logged[-1].keys()
    assert written[-1] in [values(record.update) for record in records(run_dir, "summary")]
    config = values(records(run_dir, "run")[-1].config.update)
    assert (config["model"]["num_layers"], config["train"]["precision"]) == (2, "fp32")
    table = json.loads(max(run_dir.glob("wandb/offline-*/files/media/table/layout*")).read_text())
    assert table["data"] == [[0, 0, "Et"], [1, 1, "t"], [2, 0, "m"], [3, 1, "L"]]
    assert not (tmp_path / "wandb").exists()


@pytest.mark.system
def test_the_jobs_of_a_multirun_are_runs_of_one_group(cli, tmp_path):
    jobs = ["--multirun", *JOB, "train.steps=1", "train.seed=1,2"]
    assert "WANDB_RUN_ID is not used" in cli("train", *jobs, env={"WANDB_RUN_ID": "mine"}).stderr
    (sweep,) = (tmp_path / "outputs").iterdir()
    heads = [head for job in sorted(sweep.iterdir()) for head in records(job, "run")]
    assert [values(head.config.update)["train"]["seed"] for head in heads] == [1, 2]
    assert [head.run_group for head in heads] == [sweep.name] * 2
    assert heads[0].run_id != heads[1].run_id


# megatron-core imports wandb wherever it finds it, which would hide an import of ours.
TRAIN_AFTER_MEGATRON = """
import sys
sys.modules["wandb"] = None
import megatron.core
del sys.modules["wandb"]
from pipeloom.cli import main
main(["train", *sys.argv[1:]])
"""


@pytest.mark.system
def test_the_trainer_never_imports_wandb_itself(tmp_path):
    """In a fresh interpreter. It and its ranks list their imports; W&B's process has no stderr."""
    job = [*JOB, "train.steps=2", "wandb.mode=offline", f"run.dir={tmp_path}"]
    finished = subprocess.run(
        [sys.executable, "-c", TRAIN_AFTER_MEGATRON, *job],
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert [row["step"] for row in history(tmp_path)] == [1, 2]
    imported = set(re.findall(r"\| +([\w.]+)$", finished.stderr, re.MULTILINE))
    assert {"training.trainer", "training.tracking.wandb_link"} <= imported
    assert [name for name in imported if name.startswith("wandb.")] == []
