"""Kills at random moments change nothing of a run's result."""

import os
import random
import signal
from collections import Counter
from functools import partial
from pathlib import Path
from threading import Timer

import pytest
import torch.distributed as dist

from checkpoint import folders, load, save
from tests.training import faults, runs
from training.launch import processes
from training.trainer import Trainer

# A kill comes up to 5 ms after one of these begins, so that the short ones are hit too.
PHASES = {
    "write": (save, "write_shard"),
    "step": (Trainer, "step"),
    "prune": (folders, "remove"),
    "load": (load, "_load"),
    "publish": (folders, "publish"),
    "start": (Trainer, "_restore"),
}


def draw_kills(seed, count, world_size):
    """(phase, which call of it, delay, a rank or the parent), with every phase in its turn."""
    draw, phases = random.Random(seed), list(PHASES)
    for number in range(count):
        phase = phases[number % len(phases)]
        call = 1 if phase in ("load", "start") else draw.randint(2, 4)
        victim = "parent" if draw.random() < 0.35 else draw.randrange(world_size)
        yield phase, call, draw.uniform(0, 0.005), victim


def done(folder=Path()):
    return len(list(folder.glob("killed_*")))


def plant(kills):
    """In each attempt of the job, rank 0 carries out the next kill."""
    planned, calls, parent = [], Counter(), os.getpid()

    def take_next(*_):
        planned[:] = kills[done() :][:1]

    def kill(victim):
        Path(f"killed_{done()}").touch()
        os.kill(parent if victim == "parent" else faults.pid_of(victim, Path()), signal.SIGKILL)

    def count(phase, *_, **__):
        calls[phase] += 1
        for wanted, call, delay, victim in planned:
            if (wanted, call) == (phase, calls[phase]) and dist.get_rank() == 0:
                Timer(delay, kill, [victim]).start()

    faults.note_pids()
    faults.before(processes, "_attempt", take_next)
    for phase, (owner, name) in PHASES.items():
        faults.before(owner, name, partial(count, phase))


LONG = [pytest.mark.system, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    ("shape", "world_size", "count", "steps"),
    [("pp", 2, 6, 24), pytest.param("all-optimizer", 8, 30, 130, marks=LONG)],
)
def test_a_run_that_is_killed_over_and_over_equals_the_unbroken_one(
    cli, tmp_path, shape, world_size, count, steps
):
    job = [f"train.steps={steps}", "train.eval_every=7", "data.validation_fraction=0.0002"]
    cli(*runs.train(shape, *job, "run.dir=unbroken"))
    kills = list(draw_kills(1, count, world_size))
    parents = sum(victim == "parent" for *_, victim in kills)
    assert 0 < parents < count

    saving = ["checkpoint.every=1", "checkpoint.keep=2", f"launch.max_restarts={count}"]
    command, options = runs.train(shape, *job, *saving), {"env": {"TMPDIR": str(tmp_path)}}
    for status in [-signal.SIGKILL] * parents + [0]:
        output = cli(*command, status=status, setup=partial(plant, kills), **options).output
        assert "damaged" not in output and "Traceback" not in output
    assert done(tmp_path) == count
    assert [row["step"] for row in runs.results(tmp_path / "run")] == list(range(1, steps + 1))
    runs.assert_identical(tmp_path / "run", tmp_path / "unbroken", steps)
    left = sorted((tmp_path / "run/checkpoints").iterdir())
    assert left == [runs.checkpoint(tmp_path / "run", step) for step in (steps - 1, steps)]
