"""Keeps a second job out of a run's folder, also on a file system that has no locks."""

import errno
import fcntl
import itertools
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from conf.disk import UNSUPPORTED
from conf.errors import UserError
from conf.messages import shown
from conf.progress import progress

LOCK = ".lock"
_DYING_S = 3.0  # the ranks of a job that was just killed need a moment to go
_BEAT_S, _SILENCE_S = 1.0, 30.0


class RunLock:
    """Held by an open descriptor, so it follows a folder that is moved.

    The kernel drops a lock with its process. Without locks (Lustre without `flock`, NFS without its
    lock service), the holder keeps rewriting the file, and counts as dead once it stops.
    """

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / LOCK
        self._released = threading.Event()
        self._heart: threading.Thread | None = None
        self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not self._take():
                raise UserError(
                    f"another job is running in {run_dir}\nStop it, or choose another run.dir."
                )
        except BaseException:
            os.close(self.descriptor)
            raise

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            if self._heart:
                self._heart.join()
                os.ftruncate(self.descriptor, 0)
            else:
                # Unlock explicitly, because a forked child may share the descriptor.
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        with suppress(OSError):
            os.close(self.descriptor)

    def _take(self) -> bool:
        deadline = time.monotonic() + _DYING_S
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in {*UNSUPPORTED, errno.ENOLCK}:
                    return self._take_by_heartbeat()
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
                time.sleep(0.05)
            else:
                return True
        return False

    def _take_by_heartbeat(self) -> bool:
        # Each read opens the file anew, which gets past an NFS client's cache.
        last, deadline = self._path.read_bytes(), time.monotonic() + _SILENCE_S
        folder = shown(self._path.parent)
        with progress(f"making sure that no job runs in {folder}, whose file system has no locks"):
            while last and time.monotonic() < deadline:
                time.sleep(_BEAT_S)
                before, last = last, self._path.read_bytes()
                if last not in (before, b""):
                    return False
        name = secrets.token_hex(8).encode()
        self._beat(name, 0)
        time.sleep(_BEAT_S)  # of two jobs that start together, the later writer wins
        if not self._path.read_bytes().startswith(name):
            return False
        self._heart = threading.Thread(target=self._live, args=[name], name="lock", daemon=True)
        self._heart.start()
        return True

    def _live(self, name: bytes) -> None:
        for count in itertools.count(1):
            if self._released.wait(_BEAT_S):
                return
            with suppress(OSError):  # a brief storage outage must not end the heartbeat
                self._beat(name, count)

    def _beat(self, name: bytes, count: int) -> None:
        os.pwrite(self.descriptor, b"%s %012d\n" % (name, count), 0)
        os.fsync(self.descriptor)
