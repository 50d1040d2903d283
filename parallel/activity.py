"""What a rank does and when: the one record behind busy shares, traces and hang reports."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import torch

from parallel.schedule import Action


class Activity(NamedTuple):
    """`kind` is compute, transfer (posting one), wait, or storage (which may take any time)."""

    kind: str
    what: Action | str


class Span(NamedTuple):
    activity: Activity
    start: float  # seconds since the log was restarted
    end: float


class Moment(Protocol):
    """The part of torch.Event that the log uses."""

    def query(self) -> bool: ...
    def elapsed_time(self, end_event: Self) -> float: ...


class _HostMoment:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Self) -> float:
        return (end_event.seconds - self.seconds) * 1e3


def _device_moment() -> Moment:
    event = torch.Event(enable_timing=True)
    event.record()
    return event


class ActivityLog:
    """A GPU runs behind its host, so there each mark is an event in the device's own queue."""

    def __init__(self, device: torch.device) -> None:
        self.now: Callable[[], Moment] = _device_moment if device.type == "cuda" else _HostMoment
        self._marks: list[tuple[Activity, Moment]] = []
        self.restart("storage", "starting")

    def restart(self, kind: str, what: str) -> None:
        """Forget the past, and begin this activity."""
        self._marks = [(Activity(kind, what), self.now())]

    def begin(self, kind: str, what: Action | str) -> None:
        self._marks.append((Activity(kind, what), self.now()))

    def current(self) -> tuple[Activity, Moment]:
        """The last mark that the device has reached. Safe to ask from another thread."""
        marks = self._marks[:]
        return next((mark for mark in reversed(marks) if mark[1].query()), marks[0])

    def spans(self) -> list[Span]:
        """All finished activities. The device must have caught up."""
        origin = self._marks[0][1]
        times = [origin.elapsed_time(moment) / 1e3 for _, moment in self._marks]
        return [
            Span(activity, start, end)
            for (activity, _), (start, end) in zip(self._marks, pairwise(times), strict=False)
        ]
