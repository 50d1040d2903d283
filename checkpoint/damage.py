"""Checksums, and the error that says a checkpoint cannot be trusted."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from conf.errors import UserError
from conf.messages import shown


class DamagedCheckpoint(UserError):
    """A checkpoint is not as it was saved, or is in a format that this version cannot read."""


def damaged(folder: Path, problem: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"the checkpoint {folder} is damaged: {shown(problem)}\n"
        "Restore it from a copy, or use an earlier step."
    )


def none_loads(run_dir: Path, problems: Iterable[str]) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"no checkpoint of {run_dir} can be loaded\n"
        + "".join(f"  {problem}\n" for problem in problems)
        + "Restore one from a copy, or start anew in another run.dir. Nothing was deleted."
    )


def checksum(content: bytes | memoryview) -> str:
    digest = xxhash.xxh3_64()
    digest.update(content)  # unlike the one-call form, it releases the GIL in every version
    return digest.hexdigest()


@contextmanager
def reading(folder: Path, name: str) -> Iterator[None]:
    """Tell a lost file from one that we merely cannot open now, which is no reason to fall back."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise damaged(folder, f"{name} is missing") from error
    except OSError as error:
        if error.errno == errno.EIO:
            raise damaged(folder, f"{name} cannot be read: {error.strerror}") from error
        raise UserError(
            f"cannot read {folder / name}: {error.strerror}\nMake it readable and try again."
        ) from error
