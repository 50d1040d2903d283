"""Ranks that the command starts itself: their failures, their end and their sockets."""

import ipaddress
import os
import signal
import time
from functools import partial

import pytest

from tests.training.jobs import (
    ENDLESS,
    JOB,
    assert_gone,
    assert_one_error,
    assert_one_run_with,
    family,
    losses,
    metrics,
    upset,
)


def fail():
    raise ValueError("the cause")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("action", "words", "tracebacks"),
    [
        (fail, ["rank 1 failed", "ValueError: the cause"], 1),
        (die, ["rank 1 was killed by SIGKILL", "memory"], 0),
        (partial(os._exit, 3), ["rank 1 exited with status 3"], 0),
    ],
)
def test_a_rank_s_failure_is_shown_once_with_its_cause(cli, tmp_path, action, words, tracebacks):
    failed = cli("train", *JOB, "run.dir=run", setup=partial(upset, 2, 1, action), status=1)
    assert_one_error(failed.stderr, *words)
    assert failed.stderr.startswith("error:") and failed.output.count("Traceback") == tracebacks
    assert_one_error((tmp_path / "run/train.log").read_text(), *words)


@pytest.mark.system
def test_a_restart_goes_on_from_the_checkpoint(cli, tmp_path, job_losses):
    saving = ["checkpoint.every=2", "checkpoint.async_save=false", "launch.max_restarts=1"]
    done = cli("train", *JOB, *saving, setup=partial(upset, 4, 1, die))
    assert "Restart 1 of 1" in done.stdout and "Resuming from step 2" in done.stdout
    assert_one_run_with(job_losses, tmp_path)


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_one_node_stays_on_loopback_outlives_nohup_s_hangup_and_dies_with_its_parent(
    start, tmp_path
):
    run = start("train", *ENDLESS, setup=under_nohup)
    run.wait_until(lambda: metrics(tmp_path / "run"))
    processes = family(run)
    assert len(processes) == 3
    sockets = [socket for process in processes for socket in process.net_connections("inet")]
    assert any(socket.status == "LISTEN" for socket in sockets)
    assert all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)

    os.killpg(run.pid, signal.SIGHUP)
    later = len(losses(tmp_path / "run")) + 5
    run.wait_until(lambda: len(losses(tmp_path / "run")) > later)
    run.kill()
    assert_gone(processes)


def test_a_second_ctrl_c_does_not_wait_for_the_step(start, tmp_path):
    run = start("train", *ENDLESS, setup=partial(upset, 2, 1, partial(time.sleep, 600)))
    run.wait_until((tmp_path / "upset").exists)
    processes = family(run)
    os.killpg(run.pid, signal.SIGINT)
    run.wait_until(lambda: "Ctrl-C again" in run.output)
    os.killpg(run.pid, signal.SIGINT)
    ended = run.finish(timeout=30)
    assert ended.status == 130 and "Traceback" not in ended.output
    assert_one_error(ended.stderr, "interrupted twice")
    assert_gone(processes)


def start_as_on_gpus():
    from training.launch import processes

    method = processes._start_method("cuda")
    processes._start_method = lambda device: method


@pytest.mark.system
def test_ranks_that_start_as_on_gpus_hear_an_early_signal(start, tmp_path, job_losses):
    run = start("train", *JOB, setup=start_as_on_gpus)

    def spawned():
        return [process for process in family(run) if "spawn_main" in str(process.cmdline())]

    run.wait_until(lambda: len(spawned()) == 2)
    os.killpg(run.pid, signal.SIGTERM)  # they are still importing torch
    ended = run.finish()
    assert (ended.status, ended.stderr) == (0, "")
    assert "Stopped after step 1" in ended.stdout
    assert_one_run_with(job_losses[:1], tmp_path)
