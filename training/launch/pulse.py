"""A heartbeat that tells the parent when all its ranks have frozen, and none can report it."""

import threading
import time
from contextlib import suppress
from pathlib import Path

_NAME = "pulse"


def keep_pulse(folder: Path, timeout_s: float) -> None:
    """Start a rank's heartbeat thread. It touches a file for as long as the interpreter runs."""

    def beat() -> None:
        while True:
            with suppress(OSError):
                (folder / _NAME).touch()
            time.sleep(min(timeout_s / 10, 10))

    threading.Thread(target=beat, name="pulse", daemon=True).start()


class Pulse:
    """The parent's side. It counts only its own waits, so a suspended job does not look frozen."""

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
