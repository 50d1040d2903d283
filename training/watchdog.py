"""Explains a hang in the pipeline's terms, and ends the job.

A thread on each rank watches the rank's activity. Once stalled, it keeps a note of where it stands
in a shared folder, which needs no rank to be alive. A rank without a fresh note has stopped.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from parallel.activity import Activity, ActivityLog
from parallel.schedule import Action, Op

_LISTED = 24


class Watchdog:
    def __init__(
        self,
        activity: ActivityLog,
        rank: int,
        pipeline_stride: int,
        timeout_s: float,
        give_up: Callable[[str], None],
    ) -> None:
        self._activity, self._rank, self._stride = activity, rank, pipeline_stride
        self._timeout_s, self._give_up = timeout_s, give_up
        self._tick_s = min(timeout_s / 20, 10)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._place = Path(), range(0)

    def watch(self, folder: Path, ranks: range) -> None:
        """Start, or move to a folder that more ranks share."""
        self._place = folder, ranks
        if not self._thread.is_alive():
            self._thread.start()

    def stop(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
            self._forget()

    def _watch(self) -> None:
        # Counted in ticks, so that a job that was suspended as a whole does not count that time.
        last, ticks, noted = None, 0, False
        while not self._done.wait(self._tick_s):
            activity, moment = self._activity.current()
            last, ticks = moment, ticks + 1 if moment is last else 0
            stalled_s = ticks * self._tick_s
            if stalled_s >= self._timeout_s * 0.2:
                noted = True
                self._note(activity)
            elif noted:
                noted = False
                self._forget()
            if stalled_s >= self._timeout_s * 0.7 and (report := self._report(moment)):
                self._give_up(report)

    def _report(self, moment: object) -> str | None:
        """None if the wait ended after all, or if storage is slow and all ranks still answer."""
        before = self._notes()
        for _ in range(4):
            if self._done.wait(self._tick_s) or self._activity.current()[1] is not moment:
                return None
            self._note(self._activity.current()[0])
        after = self._notes()
        silent = [rank for rank in self._place[1] if after.get(rank) == before.get(rank)]
        if self._rank in silent:  # the folder cannot be written, so it tells nothing of the others
            after, silent = {self._rank: self._describe(self._activity.current()[0])}, []
        if not silent and any(note["storage"] for note in after.values()):
            return None
        lines = [f"  rank {rank} stopped answering" for rank in silent]
        answering = sorted(set(after) - set(silent), key=lambda rank: (after[rank]["waits"], rank))
        lines += [f"  rank {rank} {after[rank]['text']}" for rank in answering]
        more = [f"  and {len(lines) - _LISTED} more ranks"] if len(lines) > _LISTED else []
        return "\n".join(
            [
                f"the job hangs: no progress within parallel.timeout_s={self._timeout_s:g}",
                *lines[:_LISTED],
                *more,
                "Look at the first rank listed and its machine. If it is only slow, raise the limit.",
            ]
        )

    def _describe(self, activity: Activity) -> dict[str, Any]:
        kind, what = activity
        if isinstance(what, Action):
            text = self._describe_action(what)
        else:
            text = {"wait": "waits for ", "compute": "is computing ", "storage": "is "}[kind] + what
        return {"text": text, "storage": kind == "storage", "waits": kind == "wait"}

    def _describe_action(self, action: Action) -> str:
        where = f"stage {action.stage}, micro-batch {action.microbatch}"
        if action.peer is None:
            return f"is computing the {action.op} of {where}"
        peer = action.peer * self._stride + self._rank % self._stride
        verb = "send" if action.op == Op.RECV else "receive"
        return f"waits for rank {peer} to {verb} the {'gradient' if action.gradient else 'output'} of {where}"

    def _note(self, activity: Activity) -> None:
        path = self._path(self._rank)
        with suppress(OSError):
            path.with_suffix(".new").write_text(
                json.dumps({**self._describe(activity), "at": time.time()})
            )
            path.with_suffix(".new").replace(path)

    def _notes(self) -> dict[int, dict[str, Any]]:
        notes = {}
        for rank in self._place[1]:
            with suppress(OSError, ValueError):
                notes[rank] = json.loads(self._path(rank).read_text())
        return notes

    def _forget(self) -> None:
        with suppress(OSError):
            self._path(self._rank).unlink()

    def _path(self, rank: int) -> Path:
        return self._place[0] / f"rank_{rank}.json"
