"""A hang ends the job in time, with a report of who waits for whom."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from queue import Empty, Queue

import psutil
import pytest
import torch
import torch.distributed as dist

from model.whole import WholeModel
from parallel import activity
from parallel.mesh import Mesh
from parallel.optimizers.adamw import AdamW
from parallel.schedule import Action
from tests.test_docs import shown_output
from tests.training import faults, runs
from tests.training.jobs import free_port
from tests.training.runs import saved_steps, train
from training.launch.watchdog import Watchdog

unbroken = runs.unbroken
TIMEOUT_S = 4


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def block():
    threading.Event().wait()


def stall_forward(rank, stall):
    """Once, as this rank computes its second micro-batch."""

    def hook(log, kind, what):
        second = isinstance(what, Action) and (kind, what.microbatch) == ("compute", 1)
        if second and dist.get_rank() == rank and not Path("stalled").exists():
            begin(log, kind, what)
            Path("stalled").touch()
            stall()

    begin = activity.ActivityLog.begin
    faults.before(activity.ActivityLog, "begin", hook)
    faults.note_pids()


def freeze_rank_0_after_its_first_send():
    """A send goes on behind the next pass, and would freeze with it."""

    def note(_, kind, what):
        if kind == "compute" and isinstance(what, Action) and dist.get_rank() == 1:
            Path("received").touch()

    def stall():
        while not Path("received").exists():
            time.sleep(0.01)
        freeze()

    faults.before(activity.ActivityLog, "begin", note)
    stall_forward(0, stall)


def hang(cli, shape, setup, *overrides):
    """The report's lines on ranks."""
    command = train(shape, f"parallel.timeout_s={TIMEOUT_S}", *overrides)
    lines = cli(*command, setup=setup, status=1).stderr.splitlines()
    assert lines[0] == f"error: the job hangs: no progress within parallel.timeout_s={TIMEOUT_S}"
    return [line.strip() for line in lines[1:-1]]


@pytest.mark.system
def test_a_stopped_rank_is_named_as_in_the_docs_and_the_job_restarts(cli, tmp_path, unbroken):
    command = train("pp", f"parallel.timeout_s={TIMEOUT_S}", "launch.max_restarts=1")
    report = cli(*command, setup=freeze_rank_0_after_its_first_send).stderr
    assert report == shown_output("error: the job hangs").replace("=600", f"={TIMEOUT_S}")
    assert "rank 0 stopped answering" in (tmp_path / "run/train.log").read_text()
    runs.assert_identical(tmp_path / "run", unbroken("pp"))


@pytest.mark.system
def test_a_rank_stuck_in_compute_comes_first_and_no_rank_is_left(cli, tmp_path):
    report = hang(cli, "pp", partial(stall_forward, 3, block), "parallel.dp=2")
    assert report[0] == "rank 3 is computing the forward of stage 1, micro-batch 1"
    assert report[2] == "rank 1 waits for rank 3 to send the gradient of stage 1, micro-batch 1"
    assert len(report) == 4 and "rank 0 waits for" in report[1] and "rank 2 waits for" in report[3]
    assert not any(psutil.pid_exists(faults.pid_of(rank, tmp_path)) for rank in range(4))


def queue_work_like_a_gpu():
    """Rank 1's device sticks in a receive, while its host runs on to the end of the step."""
    stuck = []

    class Event(activity._HostMoment):
        def __init__(self):
            super().__init__()
            self.reached = len(stuck) < 2

        def query(self):
            return self.reached

    def count_marks(_, kind, what):
        if stuck or (
            dist.get_rank() == 1 and kind == "wait" and getattr(what, "microbatch", 0) == 2
        ):
            stuck.append(what)

    activity._HostMoment = Event
    faults.before(activity.ActivityLog, "begin", count_marks)
    faults.before(AdamW, "update", lambda *_: stuck and block())


@pytest.mark.system
def test_the_device_and_not_the_host_tells_where_a_rank_waits(cli):
    assert hang(cli, "pp", queue_work_like_a_gpu) == [
        "rank 0 waits for the other ranks to end the step",
        "rank 1 waits for rank 0 to send the output of stage 0, micro-batch 2",
    ]


def never_connect():
    faults.before(Mesh, "across_pipeline", lambda *_: dist.get_rank() and freeze())


@pytest.mark.system
def test_a_hang_before_the_first_step_is_explained(cli):
    assert hang(cli, "pp", never_connect) == [
        "rank 1 stopped answering",
        "rank 0 waits for its links to the other ranks to open",
    ]


def stall_the_reference():
    faults.before(WholeModel, "forward_backward", lambda *_: block())


@pytest.mark.system
def test_a_hang_in_the_reference_of_verify_is_no_wait_for_storage(cli):
    job = ["parallel.pp=2", "parallel.dp=1", f"parallel.timeout_s={TIMEOUT_S}"]
    report = cli("verify", *job, setup=stall_the_reference, status=1).stderr.splitlines()
    assert report[1:-1] == [
        "  rank 0 is computing the step in one process",
        "  rank 1 waits for rank 0 to run the step in one process",
    ]


def load_the_reference_slowly():
    faults.before(WholeModel, "__init__", lambda *_: time.sleep(3 * TIMEOUT_S))


@pytest.mark.system
def test_the_other_nodes_of_verify_wait_as_long_as_the_reference_loads(start):
    job = ["parallel.pp=2", "parallel.dp=1", f"parallel.timeout_s={2 * TIMEOUT_S}"]
    job += ["launch.nnodes=2", f"launch.rendezvous=127.0.0.1:{free_port()}"]
    nodes = [
        start("verify", *job, f"launch.node_rank={node}", setup=load_the_reference_slowly)
        for node in range(2)
    ]
    ended = [node.finish() for node in nodes]
    assert [each.status for each in ended] == [0, 0], [each.output for each in ended]


@pytest.fixture
def watched(tmp_path):
    """Two ranks' logs under watchdogs with a limit of 2 s, and their reports."""
    logs, reports = [activity.ActivityLog(torch.device("cpu")) for _ in range(2)], Queue()
    dogs = [Watchdog(log, rank, 1, 2, reports.put) for rank, log in enumerate(logs)]
    logs[0].begin("wait", "rank 1")
    for dog in dogs:
        dog.watch(tmp_path, range(2))
    yield logs, reports
    for dog in dogs:
        dog.stop()
    assert not any(tmp_path.iterdir())


@pytest.mark.system
def test_a_long_wait_for_a_rank_that_moves_is_no_hang_until_that_rank_stalls(watched):
    logs, reports = watched
    for _ in range(25):
        logs[1].begin("compute", "something")
        with pytest.raises(Empty):
            reports.get(timeout=0.1)
    assert "rank 1 is computing something\n  rank 0 waits for rank 1" in reports.get(timeout=30)


def test_the_report_comes_within_the_limit(tmp_path, monkeypatch):
    """On a clock that only the watchdog's own sleep moves."""
    slept, reports = [], []
    log = activity.ActivityLog(torch.device("cpu"))
    log.begin("wait", "rank 1")
    dog = Watchdog(log, 0, 1, 600, lambda report: reports.append((sum(slept), report)))
    monkeypatch.setattr(dog._done, "wait", lambda seconds: slept.append(seconds) or bool(reports))
    dog.watch(tmp_path, range(2))
    dog.stop()
    ((seconds, report),) = reports
    assert 540 <= seconds < 600 and "rank 1 stopped answering" in report


def never_disconnect():
    dist.destroy_process_group = lambda: time.sleep(100)


@pytest.mark.system
def test_a_backend_that_cannot_shut_down_does_not_hold_the_job(cli, tmp_path):
    job = train("pp", "train.steps=1", "parallel.timeout_s=3")
    assert "could not close" in cli(*job, setup=never_disconnect, status=1).stderr
    assert saved_steps(tmp_path / "run") == [1]
