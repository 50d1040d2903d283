"""A run's folder: its name, its lock, and what its file system must be able to do."""

import errno
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from checkpoint.agreement import Gather
from checkpoint.folders import MANIFEST, step_folder, step_folders, write_durably
from support import disk
from support.errors import UserError
from support.progress import progress
from support.text import shown

LOG = "train.log"
_LOCK, _LEASE = ".lock", ".lease"
_DYING_S = 3.0  # the ranks of a job that was just killed need a moment to go
_LEASE_S = 30.0


class HeldFolder:
    """Tells whether a path still leads to the folder that it led to at first."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # While it is open, no new folder can get this one's inode.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except OSError:
            return False


def new_name() -> Path:
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")


def check_writable(run_dir: Path) -> Path:
    """Returns the folder itself, or its nearest parent that exists."""
    with explained(run_dir):
        nearest = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(
            f"cannot make run.dir {run_dir}: {nearest} is not a writable folder\n"
            "Choose another run.dir."
        )
    return nearest


def check_shared(made: Path, run_dir: Path, gather: Gather) -> None:
    """Check that all ranks see `made`, which rank 0 has created. All ranks call this."""
    seen = gather(os.access(made, os.F_OK))
    if not all(seen):
        doing = f"waiting for rank {seen.index(False)} to see {shown(run_dir)}"
        with progress(doing):
            seen = gather(disk.wait_until_visible(made))
    if not all(seen):
        raise UserError(
            f"rank {seen.index(False)} does not see rank 0's run folder {run_dir}, even after "
            f"{disk.VISIBLE_WITHIN_S:g} s\n"
            "Put run.dir on a file system that all nodes share, under the same path."
        )


def check_file_system(run_dir: Path) -> None:
    """Do now what a save does hours later. A mounted bucket, for one, cannot do all of it."""
    checkpoints = step_folder(run_dir, 0).parent  # it may be a link to another file system
    home = checkpoints if checkpoints.is_dir() else run_dir
    trial = home / f".scratch_trial_{secrets.token_hex(4)}"
    draft = trial / "draft"
    try:
        with _needing("write a file through to its disk", run_dir):
            draft.mkdir(parents=True)
            write_durably(draft / "old", [b"old"])
            write_durably(draft / "new", [b"new"])
            disk.sync_path(draft)
        with _needing("append to a file", run_dir), (draft / "new").open("ab") as file:
            file.write(b"er")
        with _needing("rename a file", run_dir):
            (draft / "new").replace(draft / "old")
        with _needing("rename a folder", run_dir):
            draft.rename(trial / "renamed")
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def check_usable(run_dir: Path) -> None:
    """Check the folder without creating anything. Rank 0 takes the lock later."""
    check_writable(run_dir)
    with explained(run_dir):
        _check_is_ours(run_dir)
        if (run_dir / _LOCK).exists() or (run_dir / _LEASE).exists():
            lock(run_dir).release()


def lock(run_dir: Path) -> BaseFileLock:
    """Keep other jobs out of the folder, until the lock is released or this process ends."""
    with explained(run_dir):
        _check_is_ours(run_dir)
        run_dir.mkdir(parents=True, exist_ok=True)
        with _needing("rewrite a file", run_dir):
            try:
                held = _acquire(run_dir)
            except Timeout:
                raise UserError(
                    f"another job is running in {run_dir}\nStop it, or choose another run.dir."
                ) from None
        if not (run_dir / LOG).exists():
            (run_dir / LOG).touch()
        return held


def _acquire(run_dir: Path) -> BaseFileLock:
    """The kernel's lock; or a lease that its holder renews, on a file system without locks."""
    try:
        native = FileLock(run_dir / _LOCK, preserve_lock_file=True)
        native.acquire(timeout=_DYING_S)
        return native
    except OSError as error:
        if error.errno not in {*disk.UNSUPPORTED, errno.ENOLCK}:
            raise
    lease = SoftFileLease(run_dir / _LEASE, lease_duration=_LEASE_S)
    with progress(f"making sure that no job runs in {shown(run_dir)}, which has no locks"):
        lease.acquire(timeout=_LEASE_S + _DYING_S)
    return lease


def _check_is_ours(run_dir: Path) -> None:
    if (run_dir / MANIFEST).exists() or any(run_dir.glob(f"step_*/{MANIFEST}")):
        raise UserError(
            f"run.dir {run_dir} is a checkpoint or a folder of them, not a run's folder\n"
            "Give its run's folder to resume, or start a new run from it with checkpoint.load."
        )
    config = run_dir / "config.yaml"  # a run's own has every key, such as launch.nnodes
    begun = (run_dir / LOG).exists() and config.is_file() and b"nnodes:" in config.read_bytes()
    if not (begun or step_folders(run_dir)):
        for name in ("config.yaml", "metrics.jsonl"):
            if (run_dir / name).exists():
                raise UserError(
                    f"run.dir {run_dir} is not a run's folder, and its {name} would be overwritten"
                    "\nChoose a new or empty folder."
                )


@contextmanager
def _needing(ability: str, run_dir: Path) -> Iterator[None]:
    with explained(run_dir):
        try:
            yield
        except OSError as error:
            if error.errno not in {*disk.UNSUPPORTED, errno.EPERM, errno.EXDEV}:
                raise
            raise UserError(
                f"the file system of run.dir {run_dir} cannot {ability}: {error.strerror}\n"
                "Put run.dir on a disk, or on a shared file system such as NFS or Lustre."
            ) from error


@contextmanager
def explained(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot use run.dir {run_dir}: {error.strerror}\n"
            "Give it room and write access, or choose another."
        ) from error
