"""Shows the warnings in the backend's log, which doctor sends to a file to read its transports."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parallel.device import Platform

_POLL_S = 0.3  # after an error of the backend, a rank ends within a second and unwinds nothing


@contextmanager
def showing_warnings(platform: Platform, log: Path) -> Iterator[list[str]]:
    """Each line is shown once, as it comes. The list has all of them after the block."""
    earlier, done = platform.warnings_in(log), threading.Event()  # a user's file may be an old one
    shown: list[str] = []

    def show() -> None:
        for line in platform.warnings_in(log):
            if line not in earlier and line not in shown:
                shown.append(line)
                print(line, file=sys.stderr, flush=True)

    def follow() -> None:
        while not done.wait(_POLL_S):
            show()

    thread = threading.Thread(target=follow, name="backend log", daemon=True)
    thread.start()
    try:
        yield shown
    finally:
        done.set()
        thread.join()
        show()
