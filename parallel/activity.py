"""What a rank does and when: the one record behind busy shares, traces and hang reports."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import torch

from parallel.device import platform_of
from parallel.schedule import Action


class Activity(NamedTuple):
    """`kind` is compute, transfer (posting one), wait, or, for any time, storage or idle."""

    kind: str
    what: Action | str


class Span(NamedTuple):
    activity: Activity
    start: float  # seconds since the log was restarted
    end: float


class Moment(Protocol):
    """The part of a device's event that the log uses."""

    def query(self) -> bool: ...
    def elapsed_time(self, end_event: Self) -> float: ...


class _HostMoment:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Self) -> float:
        return (end_event.seconds - self.seconds) * 1e3


def _device_clock(device: torch.device) -> Callable[[], Moment]:
    # Not torch.Event: its record() holds the GIL, and on a hung GPU would stop the watchdog too.
    module = torch.get_device_module(device)
    compute_stream = module.current_stream(device)

    def now() -> Moment:
        event: Moment = compute_stream.record_event(module.Event(enable_timing=True))
        return event

    return now


class ActivityLog:
    """Marks each activity's start. On a GPU a mark is a device event, as the host runs ahead."""

    def __init__(self, device: torch.device) -> None:
        self.device, queued = device, platform_of(device.type).queues_work
        self.now: Callable[[], Moment] = _device_clock(device) if queued else _HostMoment
        self._marks: list[tuple[Activity, Moment]] = []
        self.restart("storage", "starting")

    def restart(self, kind: str, what: str) -> None:
        """Clear the log, but for what the device has yet to finish, and begin this activity."""
        reached = self._reached(self._marks)
        queued = self._marks[max(reached - 1, 0) :] if reached < len(self._marks) else []
        self._marks = [*queued, (Activity(kind, what), self.now())]

    def begin(self, kind: str, what: Action | str) -> None:
        self._marks.append((Activity(kind, what), self.now()))

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Log a wait, then resume the activity that it interrupted."""
        interrupted = self._marks[-1][0]
        self.begin("wait", what)
        yield
        self.begin(*interrupted)

    def current(self) -> tuple[Activity, Moment]:
        """The last mark that the device has reached. Safe to ask from another thread."""
        marks = self._marks[:]
        return marks[max(self._reached(marks) - 1, 0)]

    def spans(self) -> list[Span]:
        """The activities that the device has finished."""
        marks = self._marks[: self._reached(self._marks)]
        times = [marks[0][1].elapsed_time(moment) / 1e3 for _, moment in marks]
        return [
            Span(activity, start, end)
            for (activity, _), (start, end) in zip(marks, pairwise(times), strict=False)
        ]

    @staticmethod
    def _reached(marks: list[tuple[Activity, Moment]]) -> int:
        return next((count for count in range(len(marks), 0, -1) if marks[count - 1][1].query()), 0)
