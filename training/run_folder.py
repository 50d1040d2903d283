"""A run's folder: its name and its lock."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from checkpoint.folders import MANIFEST, step_folders
from conf.errors import UserError

LOG = "train.log"
_LOCK = ".lock"


def new_name() -> Path:
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")


def check_writable(run_dir: Path) -> Path:
    """Returns the folder itself, or the nearest around it that exists."""
    with explained(run_dir):
        nearest = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(
            f"cannot make run.dir {run_dir}: {nearest} is not a writable folder\n"
            "Choose another run.dir."
        )
    return nearest


def check_shared(seen_by_rank: list[bool], run_dir: Path) -> None:
    if not all(seen_by_rank):
        raise UserError(
            f"rank {seen_by_rank.index(False)} does not see rank 0's run folder {run_dir}\n"
            "Put run.dir on a file system that all nodes share, under the same path."
        )


def check_usable(run_dir: Path) -> None:
    """Creates nothing. Rank 0 takes the lock for good."""
    check_writable(run_dir)
    with explained(run_dir):
        _check_is_ours(run_dir)
        if (run_dir / _LOCK).exists():
            lock(run_dir).release()


def lock(run_dir: Path) -> FileLock:
    """The kernel drops it with its process, so a dead job's lock blocks nothing."""
    with explained(run_dir):
        _check_is_ours(run_dir)
        run_dir.mkdir(parents=True, exist_ok=True)
        held = FileLock(run_dir / _LOCK)
        try:
            held.acquire(timeout=3)  # the ranks of a job that was just killed need a moment to go
        except Timeout:
            raise UserError(
                f"another job is running in {run_dir}\nStop it, or choose another run.dir."
            ) from None
        (run_dir / LOG).touch()
        return held


def _check_is_ours(run_dir: Path) -> None:
    if (run_dir / MANIFEST).exists() or any(run_dir.glob(f"step_*/{MANIFEST}")):
        raise UserError(
            f"run.dir {run_dir} is a checkpoint or a folder of them, not a run's folder\n"
            "Give its run's folder to resume, or start a new run from it with checkpoint.load."
        )
    config = run_dir / "config.yaml"
    begun = (run_dir / LOG).exists() and config.is_file() and b"nnodes:" in config.read_bytes()
    if not (begun or step_folders(run_dir)):
        for name in ("config.yaml", "metrics.jsonl"):
            if (run_dir / name).exists():
                raise UserError(
                    f"run.dir {run_dir} is not a run's folder, and its {name} would be overwritten"
                    "\nChoose a new or empty folder."
                )


@contextmanager
def explained(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot use run.dir {run_dir}: {error.strerror}\n"
            "Give it room and write access, or choose another."
        ) from error
