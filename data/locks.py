"""Lets one process write a file, and tells the others whom they wait for."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from conf.errors import UserError
from conf.messages import Notify, shown
from conf.progress import progress

_QUIET_S = 2.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def locked(prefix: Path, notify: Notify) -> Iterator[Path]:
    """Hold the right to write `prefix`, by a lock file. `notify` gets progress while waiting."""
    holder = prefix.with_name(f".{prefix.name}.holder")
    with ExitStack() as stack:
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            lock = _acquire(prefix, holder, notify)
            stack.callback(lock.release)
            stack.callback(holder.unlink, missing_ok=True)
            holder.unlink(missing_ok=True)  # a killed process of another user may have left it
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except OSError as error:
            raise UserError(
                f"cannot write to {shown(prefix.parent)}: {shown(error)}\n"
                "Set --output or data.cache_dir to a folder that you can write in."
            ) from None
        yield Path(lock.lock_file)


def _acquire(prefix: Path, holder: Path, notify: Notify) -> BaseFileLock:
    """Prefer an OS lock, which is freed if we are killed. Without those, use a marker file."""
    try:
        return _wait(FileLock(prefix.with_name(f".{prefix.name}.lock")), prefix, holder, notify)
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
    return _wait(SoftFileLock(prefix.with_name(f".{prefix.name}.claim")), prefix, holder, notify)


def _wait(lock: BaseFileLock, prefix: Path, holder: Path, notify: Notify) -> BaseFileLock:
    if _got(lock):
        return lock
    notify(
        f"Waiting for {_who(holder)}, which is writing {shown(prefix)}. If it is stopped, "
        f"continue or end it. If it is gone, delete {shown(lock.lock_file)}"
    )
    with progress(f"waiting for {_who(holder)}", notify=notify) as meter:
        while not _got(lock):
            meter.doing = f"waiting for {_who(holder)}"
    return lock


def _got(lock: BaseFileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=_QUIET_S)
    return lock.is_locked


def _who(holder: Path) -> str:
    with suppress(OSError, ValueError):
        if text := holder.read_text():
            return shown(text)
    return "another process"
