"""Prints the backend's warnings. Doctor redirects the log to a file to learn the transports."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from parallel.device import Platform

_POLL_S = 0.3  # short, because a rank exits within a second of a backend error, without cleanup


@contextmanager
def showing_warnings(platform: Platform, log: Path) -> Iterator[list[str]]:
    """Print each new warning once, as it appears. The yielded list is complete after the block."""
    # The user's log file may hold warnings from earlier runs.
    earlier, done = platform.warnings_in(log), threading.Event()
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
