"""Ends a job that cannot go on and raises no error: it hangs, is frozen, or its backend failed."""

import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from parallel.activity import Activity, ActivityLog
from parallel.device import platform_of
from parallel.grid import Grid
from parallel.schedule import Action, Op
from support.progress import repeating
from support.text import some

# Time is counted in the thread's own ticks, so time during which the job is suspended is ignored.
_TICKS_PER_TIMEOUT = 20
# Ticks without progress until a rank asks for the others' status, until it first reads it, and
# between reads. It takes two reads to see whether a status changes.
_ASK_FROM, _READ_FROM, _ROUND = 4, 10, 8
_REQUEST, _HEARTBEAT = "request", "heartbeat"  # names of files
_LISTED = 24
_LINK_POLL_S = 1

Statuses = dict[int, dict[str, Any]]  # by rank


def hang_report(lines: list[str], timeout_s: float) -> str:
    more = [f"  and {len(lines) - _LISTED} more ranks"] if len(lines) > _LISTED else []
    title = f"the job hangs: no progress within parallel.timeout_s={timeout_s:g}"
    advice = "Look at the first rank listed and its machine. If it is only slow, raise the limit."
    return "\n".join([title, *lines[:_LISTED], *more, advice])


class Watchdog:
    """A thread that watches its rank's activity, and explains a hang in the pipeline's terms.

    A stalled rank requests the status of the others. Requests and statuses are files in a shared
    folder, so they need no backend. A rank whose status no longer changes has stopped.
    """

    def __init__(
        self,
        activity: ActivityLog,
        rank: int,
        grid: Grid,
        timeout_s: float,
        abort: Callable[[str], None],
    ) -> None:
        self._activity, self._rank, self._grid = activity, rank, grid
        self._timeout_s, self._abort = timeout_s, abort
        self._tick_s = min(timeout_s / _TICKS_PER_TIMEOUT, threading.TIMEOUT_MAX)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._folder, self._ranks = Path(), range(0)

    def watch(self, folder: Path, ranks: range) -> None:
        """Start, or move to a folder that more ranks share."""
        self._folder, self._ranks = folder, ranks
        if not self._thread.is_alive():
            self._thread.start()

    def stop(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
            for name in (_REQUEST, f"rank_{self._rank}"):
                with suppress(OSError):
                    (self._folder / name).unlink()

    def _watch(self) -> None:
        device = self._activity.device
        platform_of(device.type).adopt_thread(device)
        last, ticks = None, 0
        answered: dict[str, Any] = {}
        statuses: Statuses = {}
        while not self._done.wait(self._tick_s):
            activity, moment = self._activity.current()
            last, ticks = moment, ticks + 1 if moment is last else 0
            own = {"kind": activity.kind, "text": self._describe(activity), "ticks": ticks}
            self._refresh()
            if ticks >= _ASK_FROM:
                self._write(_REQUEST, {})
            if (request := self._read(_REQUEST)) != answered:
                answered = request
                self._write(f"rank_{self._rank}", own)
            if ticks >= _READ_FROM and (ticks - _READ_FROM) % _ROUND == 0:
                before = statuses
                statuses = {rank: self._read(f"rank_{rank}") for rank in self._ranks}
                if ticks > _READ_FROM:
                    live = {r: s for r, s in statuses.items() if s not in ({}, before.get(r))}
                    self._abort_if_hung(own, live)

    def _abort_if_hung(self, own: dict[str, Any], answers: Statuses) -> None:
        """A job hangs unless all ranks answer, and one moves or waits for storage or a caller."""
        # Without our own status the folder is unwritable, and other missing ones prove nothing.
        silent = [rank for rank in self._ranks if rank not in answers and self._rank in answers]
        answers[self._rank] = own
        if not silent and any(status["ticks"] < _ROUND for status in answers.values()):
            return
        order = sorted(answers, key=lambda rank: (answers[rank]["kind"] == "wait", rank))
        storing = [rank for rank in order if answers[rank]["kind"] == "storage"]
        if not silent and any(status["kind"] == "idle" for status in answers.values()):
            return
        if storing and not silent:
            if self._rank == storing[0]:
                seconds = own["ticks"] * self._tick_s
                message = f"After {seconds:.0f} s, rank {self._rank} still {own['text']}."
                print(message, "The job waits for storage.", file=sys.stderr, flush=True)
            return
        lines = [f"  rank {rank} stopped answering" for rank in silent]
        lines += [f"  rank {rank} {answers[rank]['text']}" for rank in order]
        self._abort(hang_report(lines, self._timeout_s))

    def _describe(self, activity: Activity) -> str:
        kind, what = activity
        if not isinstance(what, Action):
            return {"wait": "waits for ", "compute": "is computing "}.get(kind, "is ") + what
        where = f"stage {what.stage}, micro-batch {what.microbatch}"
        if what.peer is None:
            return f"is computing the {what.op} of {where}"
        peer = self._grid.moved(self._rank, pp=what.peer)
        verb = "send" if what.op == Op.RECV else "receive"
        tensor = "gradient" if what.gradient else "output"
        return f"waits for rank {peer} to {verb} the {tensor} of {where}"

    def _refresh(self) -> None:
        """List the folder, so that an NFS client drops its cached misses for the statuses."""
        with suppress(OSError):
            next(self._folder.iterdir(), None)

    def _write(self, name: str, status: dict[str, Any]) -> None:
        draft = self._folder / f"draft_{self._rank}"
        with suppress(OSError):
            draft.write_text(json.dumps({**status, "at": time.time()}))
            draft.replace(self._folder / name)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._folder / name).read_text()))
        except (OSError, ValueError):
            return {}


def start_heartbeat(folder: Path, timeout_s: float) -> None:
    """On a rank: touch a file for as long as the interpreter runs."""

    def beat() -> None:
        while True:
            with suppress(OSError):
                (folder / _HEARTBEAT).touch()
            time.sleep(min(timeout_s / 10, 10))

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()


class Heartbeat:
    """Tells the parent that all its ranks have frozen, when no watchdog is left to report it.

    It counts only the parent's own waits, so a suspended job does not look frozen.
    """

    def __init__(self, folder: Path, timeout_s: float, start_s: float) -> None:
        self._path, self._timeout_s = folder / _HEARTBEAT, timeout_s
        self._last: int | None = None
        self._silent_s = -start_s

    def has_stopped(self, waited_s: float) -> bool:
        self._silent_s += waited_s
        with suppress(OSError):
            if (beat := self._path.stat().st_mtime_ns) != self._last:
                self._last, self._silent_s = beat, 0
        return self._silent_s > self._timeout_s


def watching_links(
    groups: list[dist.ProcessGroup], device: torch.device, abort: Callable[[str], None]
) -> AbstractContextManager[None]:
    """Poll for asynchronous errors, such as NCCL's. Groups may be added while this runs."""
    platform = platform_of(device.type)

    def check_links() -> None:
        platform.adopt_thread(device)
        for group in groups[:]:
            if platform.has_failed(group, device):
                backend, ranks = dist.get_backend(group), dist.get_process_group_ranks(group)
                among = some([str(rank) for rank in ranks])
                abort(f"{backend.upper()} reports an error among ranks {among}; see above")

    return repeating(check_links, _LINK_POLL_S)
