"""Starts this node's ranks, or joins those that torchrun or srun started."""

import os
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from multiprocessing import get_context, resource_tracker, set_start_method
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from support.log import outlive_readers
from training.job import machine
from training.job.placement import Placement, parse_address
from training.launch.failure import INTERRUPTED, Failures, outer_failures
from training.launch.rank import AnyJob, Work, run_rank
from training.launch.signals import STOP_SIGNALS, StopRequest, die_with_parent, handlers_restored
from training.launch.watchdog import Heartbeat, hang_report, start_heartbeat

_FINISHED = "finished"  # left in the node's folder once the work has returned
_POLL_S = 0.1
_LIKELY_CAUSES = {
    signal.SIGKILL: " If nobody killed it, the machine ran out of memory.",
    signal.SIGABRT: " A library gave up, as torch does after an error of CUDA or NCCL. Its message "
    "is above.",
}


class Outcome(NamedTuple):
    status: int
    stopped: bool = False  # by a signal
    failed: bool = False  # as opposed to a status that the work returned
    message: str = ""  # of the failure, as it was shown


def launch(work: Work[AnyJob], job: AnyJob) -> Outcome:
    """Run `work` on every rank. A job with a run folder stops gracefully, and can restart."""
    stop = StopRequest()
    if job.outer:
        if job.outer.launcher == "torchrun":
            die_with_parent(os.getppid())
        with handlers_restored(), outer_failures(job.folder) as failures:
            if job.folder:
                stop.listen()
            return Outcome(run_rank(work, job, job.outer, failures, stop), stop.requested)

    restarts = job.config.launch.max_restarts if job.folder else 0
    with handlers_restored():
        stop.listen()
        for restart in range(1, restarts + 2):
            outcome = _run_ranks(work, job, stop)
            if restart > restarts or stop.requested or not outcome.failed or outcome.status != 1:
                break
            print(f"Restart {restart} of {restarts}, from the newest checkpoint.", flush=True)
    return outcome


def _run_ranks(work: Work[AnyJob], job: AnyJob, stop: StopRequest) -> Outcome:
    settings, world = job.config.launch, job.setup.world_size
    count, timeout_s = world // settings.nnodes, job.config.parallel.timeout_s
    address = parse_address(settings.rendezvous or "") if settings.nnodes > 1 else None
    placements = [
        Placement(settings.node_rank * count + local, world, local, count, "pipeloom", address)
        for local in range(count)
    ]
    with tempfile.TemporaryDirectory(prefix="pipeloom-") as folder:
        failures = Failures(Path(folder), True, job.folder)
        method = _start_method(job.setup.device)
        context: Any = get_context(method)
        ranks: dict[int, BaseProcess] = {}
        sys.stdout.flush()
        try:
            with _signals_blocked(method):
                for placement in placements:
                    arguments = work, job, placement, failures, os.getpid()
                    process = context.Process(target=_rank_main, args=arguments)
                    process.start()
                    ranks[placement.rank] = process
            heartbeat = Heartbeat(failures.folder, timeout_s, settings.join_timeout_s)
            ended = _supervise(ranks, stop, heartbeat, graceful=job.folder is not None)
        except KeyboardInterrupt:
            if job.folder:
                failures.show(INTERRUPTED)
            raise
        finally:
            _kill(ranks.values())
        if ended is None:
            frozen = [f"  rank {rank} stopped answering" for rank in ranks]
            return _failed(failures, hang_report(frozen, timeout_s))
        return _explain(ended, failures)._replace(stopped=stop.requested)


def _start_method(device: str) -> str:
    """Forked ranks share the parent's imports, but CUDA does not survive a fork.

    On a machine with a GPU, CPU ranks are spawned too, because some imports start CUDA.
    """
    safe = device == "cpu" and sys.platform == "linux" and not machine.gpu_count()
    return "fork" if safe else "spawn"


@contextmanager
def _signals_blocked(method: str) -> Iterator[None]:
    """Ranks start with the stop signals blocked, and unblock them after setting handlers."""
    if method == "spawn":
        resource_tracker.ensure_running()  # starting it later would unblock the signals
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _supervise(
    alive: dict[int, BaseProcess], stop: StopRequest, heartbeat: Heartbeat, graceful: bool
) -> dict[int, int] | None:
    """Wait until all ranks have ended or one has failed, and give the bad exit codes by rank.

    Returns None if all ranks have frozen.
    """
    codes: dict[int, int] = {}
    forwarded = False
    while alive and not codes:
        quiet = not wait([process.sentinel for process in alive.values()], _POLL_S)
        if quiet and heartbeat.has_stopped(_POLL_S):
            return None
        ended = {rank: process.exitcode for rank, process in alive.items()}
        alive = {rank: alive[rank] for rank, code in ended.items() if code is None}
        codes = {rank: code for rank, code in ended.items() if code}
        if stop.requested and not forwarded:
            if not graceful:
                raise KeyboardInterrupt
            forwarded = True
            if stop.interrupted:
                print("\nSaving after this step. Ctrl-C again stops at once.", flush=True)
            for process in alive.values():
                assert process.pid
                os.kill(process.pid, signal.SIGUSR1)
    return codes


def _kill(ranks: Collection[BaseProcess]) -> None:
    for process in ranks:
        process.kill()
    for process in ranks:
        process.join(30)  # a process that is stuck in a driver never ends


def _failed(failures: Failures, message: str, status: int = 1) -> Outcome:
    failures.show(message)
    return Outcome(status, failed=True, message=message)


def _explain(codes: dict[int, int], failures: Failures) -> Outcome:
    for rank, code in codes.items():
        if code < 0:
            killer = signal.Signals(-code)
            hint = _LIKELY_CAUSES.get(killer, "")
            return _failed(failures, f"rank {rank} was killed by {killer.name}.{hint}")
    if cause := failures.cause():
        return _failed(failures, *cause)
    if codes and not (failures.folder / _FINISHED).exists():
        rank, code = min(codes.items())
        return _failed(failures, f"rank {rank} exited with status {code} before its work was done")
    return Outcome(max(codes.values(), default=0))


def _rank_main(
    work: Work[AnyJob], job: AnyJob, placement: Placement, failures: Failures, parent: int
) -> NoReturn:
    die_with_parent(parent)
    outlive_readers(any_error=job.folder is not None)
    # Under "spawn", libraries' locks are named semaphores, which os._exit would leak.
    set_start_method("fork", force=True)
    stop = StopRequest(second_ctrl_c_raises=False)  # the parent gets it too, and kills the ranks
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to the parent too
        signal.signal(number, signal.SIG_IGN)
    if job.folder:
        stop.listen()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    start_heartbeat(failures.folder, job.config.parallel.timeout_s)
    status = run_rank(work, job, placement, failures, stop)
    (failures.folder / _FINISHED).touch()
    # The signal may have reached only another node, and a multirun must end on all.
    if stop.requested:
        os.kill(parent, signal.SIGUSR1)
    os._exit(status)
