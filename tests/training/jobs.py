"""A two-rank job that is over in a moment, and ways to watch and upset it."""

import json
import socket
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from tests.training.faults import before_step

STEPS = 4
JOB = [
    "parallel.pp=2",
    "parallel.layout=Et|t|m|L",
    "model.hidden_size=16",
    "model.ffn_size=32",
    "train.seq_len=8",
    "train.micro_batch_size=2",
    "train.global_batch_size=4",
    f"train.steps={STEPS}",
    "train.eval_every=0",
    "train.device=cpu",
]
ENDLESS = [*JOB, "train.steps=1000000", "run.dir=run"]


def metrics(run_dir):
    path = run_dir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(run_dir):
    return [row["loss"] for row in metrics(run_dir)]


def assert_one_run_with(expected, folder):
    (run_dir,) = (folder / "outputs").iterdir()
    assert losses(run_dir) == pytest.approx(expected, rel=1e-5)


def assert_one_error(output, *words):
    assert output.count("error:") == 1, output
    assert all(word in output for word in words), output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def family(command):
    parent = psutil.Process(command.pid)
    return [parent, *parent.children(recursive=True)]


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while left := [process for process in processes if _alive(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.02)


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def upset(step, rank, action):
    """A command's `setup`: before that step, that rank does `action`. A restart gets past it."""

    def hook(number):
        if (number, dist.get_rank()) == (step, rank) and not Path("upset").exists():
            Path("upset").touch()
            action()

    before_step(hook)
