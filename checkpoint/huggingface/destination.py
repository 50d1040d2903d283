"""The folder of an export. It appears whole or not at all, and overwrites nothing."""

import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from checkpoint.folders import write_durably
from conf.disk import sync_path
from conf.errors import UserError

_UNFINISHED = ".unfinished_export_"


def write_folder(out: Path, files: Mapping[str, Iterable[bytes | memoryview]], config: str) -> None:
    """The file named `config` comes last: without it, nothing takes the folder for a model."""
    with _filling(out, config) as scratch:
        for name, contents in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            write_durably(scratch / name, contents)


@contextmanager
def _filling(out: Path, last: str) -> Iterator[Path]:
    """A scratch folder whose files move to `out` on success. It lies inside `out`, which may be
    a mount point or the working folder, and so cannot be replaced by a rename."""
    scratch, is_new = out / f"{_UNFINISHED}{secrets.token_hex(4)}", False
    try:
        _require_empty(out)
        is_new = not out.exists()
        for debris in out.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(debris)
        scratch.mkdir(parents=True)
        yield scratch
        _require_empty(out)
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == last):
            path.rename(out / path.name)
        sync_path(out)
    except OSError as error:
        raise UserError(
            f"cannot write {out}: {error.strerror}\nGive a folder with room and write access."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                out.rmdir()  # only if nothing arrived


def _require_empty(out: Path) -> None:
    if out.exists() and (
        not out.is_dir() or any(not path.name.startswith(_UNFINISHED) for path in out.iterdir())
    ):
        raise UserError(
            f"{out} already exists and is not an empty folder; an export never overwrites\n"
            "Give another folder, or remove that one first."
        )
