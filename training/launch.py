"""Starts this node's ranks, or joins those that torchrun or srun started."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, NoReturn

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.multiprocessing.api import SignalException

from training.failure import Failures, outer_failures
from training.placement import Placement, parse_address
from training.rank import Work, run_rank
from training.resolve import Job
from training.signals import STOP_SIGNALS, StopRequest, die_with_parent, handlers_restored


class Outcome(NamedTuple):
    status: int
    stopped: bool = False  # by a signal
    failed: bool = False  # as opposed to a status that the work returned


def launch(work: Work, job: Job) -> Outcome:
    """Run `work` on every rank. A job with a run folder stops gracefully, and can restart."""
    stop = StopRequest()
    if job.outer:
        if job.outer.launcher == "torchrun" and "TORCHELASTIC_RUN_ID" in os.environ:
            die_with_parent(os.getppid())
        with handlers_restored(), outer_failures(job.run_dir) as failures:
            if job.run_dir:
                stop.listen()
            return Outcome(run_rank(work, job, job.outer, failures, stop), stop.requested)

    restarts = job.config.launch.max_restarts if job.run_dir else 0
    with handlers_restored():
        for restart in range(1, restarts + 2):
            outcome = _attempt(work, job, stop)
            if restart > restarts or stop.requested or not outcome.failed or outcome.status != 1:
                break
            print(f"Restart {restart} of {restarts}, from the newest checkpoint.", flush=True)
    return outcome


def _attempt(work: Work, job: Job, stop: StopRequest) -> Outcome:
    settings, world = job.config.launch, job.setup.world_size
    count = world // settings.nnodes
    address = parse_address(settings.rendezvous or "") if settings.nnodes > 1 else None
    placements = [
        Placement(settings.node_rank * count + local, world, local, count, "pipeloom", address)
        for local in range(count)
    ]
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="pipeloom-") as folder:
        failures = Failures(Path(folder), True, job.run_dir)
        sys.stdout.flush()
        # Signals wait until this process and each rank have their handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        context = start_processes(
            "rank",
            _rank_main,
            args={p.local_rank: (work, job, p, failures, os.getpid()) for p in placements},
            envs={local: {} for local in range(count)},
            logs_specs=DefaultLogsSpecs(log_dir=folder),
            # Forked ranks share the parent's imports, but CUDA does not survive a fork.
            start_method="fork"
            if job.setup.device == "cpu" and sys.platform == "linux"
            else "spawn",
        )
        try:
            stop.listen()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            ranks = {pid: placements[local].rank for local, pid in context.pids().items()}
            ended = _supervise(ranks, stop, graceful=job.run_dir is not None)
        except SignalException as hangup:
            return Outcome(128 + hangup.sigval, stopped=True)
        finally:
            context.close(signal.SIGKILL)
        return _explain(ended, failures)._replace(stopped=stop.requested)


def _supervise(ranks: dict[int, int], stop: StopRequest, graceful: bool) -> dict[int, int]:
    """Wait until all ranks have ended or one has failed. Returns the bad exit codes by rank."""
    alive: list[BaseProcess] = [p for p in multiprocessing.active_children() if p.pid in ranks]
    codes = {rank: 1 for pid, rank in ranks.items() if pid not in (p.pid for p in alive)}
    told = False
    while alive and not codes:
        wait([process.sentinel for process in alive], timeout=0.1)
        if stop.requested and not told:
            if not graceful:
                raise KeyboardInterrupt
            told = True
            for process in alive:
                os.kill(process.pid or 0, signal.SIGUSR1)
        ended = {process: process.exitcode for process in alive}
        alive = [process for process, code in ended.items() if code is None]
        codes = {ranks[process.pid or 0]: code for process, code in ended.items() if code}
    return codes


def _explain(codes: dict[int, int], failures: Failures) -> Outcome:
    for rank, code in codes.items():
        if code < 0:
            hint = " If nobody killed it, the machine ran out of memory." * (
                code == -signal.SIGKILL
            )
            failures.show(f"rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
            return Outcome(1, failed=True)
    if cause := failures.cause():
        failures.show(cause[0])
        return Outcome(cause[1], failed=True)
    return Outcome(max(codes.values(), default=0))


def _rank_main(
    work: Work, job: Job, placement: Placement, failures: Failures, parent: int
) -> NoReturn:
    die_with_parent(parent)
    stop = StopRequest()
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears the same Ctrl-C
    if job.run_dir:
        stop.listen()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    status = run_rank(work, job, placement, failures, stop)
    sys.stdout.flush()
    os._exit(status)
