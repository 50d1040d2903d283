"""Kills and other mishaps at random moments change nothing of a run's result."""

import errno
import os
import random
import re
import shutil
import signal
from collections import Counter
from functools import partial
from pathlib import Path
from threading import Timer

import pytest
import torch.distributed as dist

from checkpoint import folders, load, save
from parallel.engine import Engine
from tests.training import faults, runs
from training.trainer import Trainer

LEG = 4  # the most steps that one job takes
# A mishap comes up to 5 ms after one of these begins, so that the short ones are hit too.
PHASES = {
    "write": (save, "write_shard"),
    "step": (Trainer, "step"),
    "validate": (Engine, "forward"),
    "prune": (folders, "remove"),
    "load": (load, "_load"),
    "commit": (folders, "commit"),
    "start": (Trainer, "_restore"),
}


def strike(number, victims):
    def action(parent, draw, world_size):
        ranks = [faults.pid_of(rank, Path()) for rank in range(world_size)]
        chosen = {"a rank": [draw.choice(ranks)], "ranks": ranks[::-1], "parent": [parent]}[victims]
        for pid in chosen:
            os.kill(pid, number)

    return action


# What rank 0 does, and the statuses that the job may end with besides 0.
MISHAPS = {
    "kill a rank": (strike(signal.SIGKILL, "a rank"), [1]),
    "kill the parent": (strike(signal.SIGKILL, "parent"), [-signal.SIGKILL]),
    "hang up": (strike(signal.SIGHUP, "parent"), []),
    "preempt": (strike(signal.SIGTERM, "a rank"), []),
    "close the pipe": (lambda *_: faults.close_the_pipes(), []),
    "move the folder": (lambda *_: Path("run").rename("run.old"), [2]),
    "truncate the data": (lambda *_: os.truncate("train.bin", 10), [2]),
    "fail a write": (None, []),
    "diverge": (None, [1]),
    "freeze": (strike(signal.SIGSTOP, "ranks"), [1]),
}
PHASES_OF = {"move the folder": ["step", "write", "validate"], "truncate the data": ["step"]}


def plant(mishap, phase, seed, world_size):
    draw, calls, parent = random.Random(seed), Counter(), os.getpid()
    call = draw.randint(1, 3) if phase in ("step", "write", "commit") else 1
    action, _ = MISHAPS[mishap]

    def count(*_, **__):
        calls[phase] += 1
        if calls[phase] == call and dist.get_rank() == 0:
            Path("struck").touch()
            Timer(draw.uniform(0, 0.005), action, [parent, draw, world_size]).start()

    faults.note_pids()
    faults.before(Trainer, "_restore", lambda *_: dist.barrier())  # all have noted theirs
    if action:
        faults.before(*PHASES[phase], count)
    else:
        Path("struck").touch()
    if mishap == "fail a write":
        faults.fail_one_write(errno.EIO)


def clean_up(folder, mishap, output, data):
    """What the user would do."""
    if (folder / "run.old").exists():
        assert not (folder / "run").exists()
        (folder / "run.old").rename(folder / "run")
    if mishap == "truncate the data":
        (folder / "train.bin").write_bytes(data)
    if mishap == "diverge":
        (sound,) = re.findall(r"has followed is \S+step_(\d+)", output)
        for step in runs.saved_steps(folder / "run"):
            if step > int(sound):
                shutil.rmtree(runs.checkpoint(folder / "run", step))


LONG = [pytest.mark.system, pytest.mark.timeout(3600)]
QUICK = ["kill a rank", "kill the parent", "truncate the data"]
HUNDRED = [*MISHAPS, "kill a rank", "kill a rank", "kill the parent", "kill a rank"] * 8


@pytest.mark.system
@pytest.mark.parametrize(
    ("shape", "world_size", "mishaps"),
    [("pp", 2, QUICK), pytest.param("all-optimizer", 8, HUNDRED[:100], marks=LONG)],
    ids=["three", "a hundred"],
)
def test_a_run_with_one_mishap_after_another_equals_the_unbroken_one(
    cli, tmp_path, shape, world_size, mishaps
):
    words = random.Random(0).choices(["warp", "weft", "loom", "shuttle", "\n"], k=20_000)
    (tmp_path / "train.txt").write_text(" ".join(words))
    (tmp_path / "held.txt").write_text("the loom and the shuttle")
    cli("prepare", "train.txt", "--output", "train")
    data, run = (tmp_path / "train.bin").read_bytes(), tmp_path / "run"
    job = ["train.steps=1000", "train.eval_every=3", "data.sources=[train]"]
    job += ["data.validation=[held.txt]", "optim.warmup_steps=0", "checkpoint.keep_best=false"]
    command = partial(runs.train, shape, *job, "checkpoint.every=1", "checkpoint.keep=2")
    cli(*command("train.exit_at_step=3"))

    for number, mishap in enumerate(mishaps):
        phases = PHASES_OF.get(mishap, list(PHASES))
        phase = phases[(number + number // len(PHASES)) % len(phases)]
        leg = [f"train.exit_at_step={runs.saved_steps(run)[-1] + LEG}"]
        leg += {"diverge": ["optim.lr=1e30"], "freeze": ["parallel.timeout_s=8"]}.get(mishap, [])
        setup = partial(plant, mishap, phase, number, world_size)
        ended = cli(*command(*leg), status=None, setup=setup, env={"TMPDIR": str(tmp_path)})
        assert ended.status in (0, *MISHAPS[mishap][1]), (mishap, phase, ended.output)
        assert "damaged" not in ended.output and "Traceback" not in ended.output, (mishap, phase)
        (tmp_path / "struck").unlink()
        clean_up(tmp_path, mishap, ended.output, data)

    last = runs.saved_steps(run)[-1] + 2
    cli(*command(f"train.exit_at_step={last}"))
    cli(*runs.train(shape, *job, "run.dir=unbroken", f"train.exit_at_step={last}"))
    assert [row["step"] for row in runs.results(run)] == list(range(1, last + 1))
    runs.assert_identical(run, tmp_path / "unbroken", last)
    left = sorted((run / "checkpoints").iterdir())
    assert left == [runs.checkpoint(run, step) for step in (last - 1, last)]
