"""Lets the parent see that all of its ranks have frozen, which leaves none to report it."""

import threading
import time
from contextlib import suppress
from pathlib import Path

_NAME = "pulse"


def keep_pulse(folder: Path, timeout_s: float) -> None:
    """In a rank. Its thread runs for as long as Python does there."""

    def beat() -> None:
        while True:
            with suppress(OSError):
                (folder / _NAME).touch()
            time.sleep(min(timeout_s / 10, 10))

    threading.Thread(target=beat, name="pulse", daemon=True).start()


class Pulse:
    """In the parent. Time counts in its own waits, so a suspension of the whole job does not."""

    def __init__(self, folder: Path, timeout_s: float, start_s: float) -> None:
        self._path, self._timeout_s = folder / _NAME, timeout_s
        self._last: int | None = None
        self._silent_s = -start_s

    def has_stopped(self, waited_s: float) -> bool:
        self._silent_s += waited_s
        with suppress(OSError):
            if (beat := self._path.stat().st_mtime_ns) != self._last:
                self._last, self._silent_s = beat, 0
        return self._silent_s > self._timeout_s
