"""A job that is told to stop ends its step and saves it; one that is killed comes back."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.checkpoint.runs import names_in
from tests.marks import slow
from tests.training import faults, runs
from tests.training.runs import STEPS, results, saved_steps, train

unbroken = runs.unbroken


def send(number, target, job, folder):
    if target == "group":  # as a terminal or Slurm does
        os.killpg(job.pid, number)
    else:
        os.kill(job.pid if target == "parent" else faults.pid_of(target, folder), number)


def pause_until_told(pause):
    """Also makes the file `told` once a rank has heard, so that no test depends on timing."""
    from training.launch.signals import StopRequest

    def told(*_):
        if dist.is_initialized():
            Path("told").touch()

    faults.before(StopRequest, "_handle", told)
    pause()


def stop_while_paused(job, number, target, folder):
    job.wait_until((folder / "paused").exists)
    send(number, target, job, folder)
    job.wait_until((folder / "told").exists)
    (folder / "go").touch()
    finished = job.finish()
    assert finished.status == 0 and "error" not in finished.output, finished.output
    return finished.stdout


QUICK = [("SIGTERM", "parent"), ("SIGUSR1", "parent"), ("SIGINT", "group"), ("SIGHUP", "group")]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        slow(name, target, unless=(name, target) in QUICK)
        for name in ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP")
        for target in ("parent", "group", *(() if name == "SIGHUP" else (0, 1)))
    ],
)
def test_a_signal_stops_all_ranks_after_one_saved_step(start, tmp_path, unbroken, name, target):
    # A rank that waits for the paused one would hear only afterwards.
    setup = partial(pause_until_told, partial(faults.pause_before_step, 2, 0 if target == 0 else 1))
    job = start(*train("pp", "launch.max_restarts=1"), setup=setup)
    output = stop_while_paused(job, signal.Signals[name], target, tmp_path)
    assert f"Stopped after step 2 of {STEPS}, and saved it" in output and "Restart" not in output
    assert saved_steps(tmp_path / "run") == [2]
    runs.assert_identical(tmp_path / "run", unbroken("pp"), step=2)


@pytest.mark.system
@pytest.mark.parametrize("async_save", [True, False])
def test_a_signal_during_a_slow_save_loses_neither_save(start, tmp_path, async_save):
    saving = ["checkpoint.every=2", f"checkpoint.async_save={async_save}", "train.steps=1000"]
    setup = partial(pause_until_told, partial(faults.pause_in_save, 2))
    stop_while_paused(start(*train("pp", *saving), setup=setup), signal.SIGTERM, "group", tmp_path)
    last = results(tmp_path / "run")[-1]["step"]
    assert last <= 5  # step 4's save waits for step 2's
    assert {2, last} <= set(saved_steps(tmp_path / "run"))


@pytest.mark.system
def test_neither_the_timeout_nor_a_signal_cuts_a_slow_last_save_short(start, tmp_path, unbroken):
    def slow_storage_is_reported():
        return "The job waits for storage" in job.output

    command = train("pp", "train.exit_after_minutes=1e-6", "parallel.timeout_s=3")
    job = start(*command, setup=partial(faults.pause_in_save, 1))
    job.wait_until(slow_storage_is_reported)
    os.kill(job.pid, signal.SIGTERM)
    time.sleep(0.5)
    (tmp_path / "go").touch()
    finished = job.finish()
    assert finished.status == 0 and "Stopped after step 1" in finished.stdout, finished.output
    runs.assert_identical(tmp_path / "run", unbroken("pp"), step=1)


def signal_in_a_long_validation():
    from parallel.engine import Engine
    from training import loop

    loop._VALIDATION_GRACE_S = 0
    faults.before(
        Engine, "forward", lambda *_: dist.get_rank() and signal.raise_signal(signal.SIGTERM)
    )


def test_a_long_validation_gives_way_to_the_save(cli, tmp_path, unbroken):
    command = train("pp", "train.eval_every=2")
    output = cli(*command, setup=signal_in_a_long_validation).stdout
    assert "step 2: validation left out" in output and "Stopped after step 2" in output
    runs.assert_identical(tmp_path / "run", unbroken("pp"), step=2)


def run_out_of_time_at(number):
    """Only rank 1's clock passes the limit."""

    def hook(step):
        if step == number and dist.get_rank() == 1:
            later = time.time() + 61 * 60
            time.time = lambda: later

    faults.before_step(hook)


@pytest.mark.system
def test_the_wall_time_limit_stops_like_a_signal(cli, tmp_path, unbroken):
    command = train("pp", "train.exit_after_minutes=60")
    assert "Stopped after step 3" in cli(*command, setup=partial(run_out_of_time_at, 3)).stdout
    assert "Resuming from step 3" in cli(*command).stdout
    runs.assert_identical(tmp_path / "run", unbroken("pp"))


def test_a_rank_killed_in_a_save_is_restarted_from_the_one_before(start, tmp_path, unbroken):
    run = tmp_path / "run"
    command = train("pp", "checkpoint.every=1", "checkpoint.keep=1", "launch.max_restarts=1")
    job = start(*command, setup=partial(faults.pause_in_save, 3))
    job.wait_until((tmp_path / "paused").exists)
    job.wait_until(lambda: any(run.glob("checkpoints/.scratch_step_00000003*/rank_00000*")))
    send(signal.SIGKILL, 1, job, tmp_path)
    (tmp_path / "go").touch()
    finished = job.finish()
    assert finished.status == 0, finished.output
    assert "rank 1 was killed" in finished.stderr and "Resuming from step 2" in finished.stdout
    assert names_in(run) == ["step_00000003", "step_00000004"]
    runs.assert_identical(run, unbroken("pp"))
