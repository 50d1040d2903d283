"""Where a run keeps its checkpoints, and how they appear and disappear in one rename."""

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from conf.disk import sync_path
from conf.errors import UserError

MANIFEST = "manifest.json"
_CHECKPOINTS = "checkpoints"
_STEP = re.compile(r"step_([0-9]{8,})")
_SCRATCH = ".scratch_"


def step_folder(run_dir: Path, step: int) -> Path:
    return Path(run_dir, _CHECKPOINTS, f"step_{step:08d}")


def rank_file_name(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"


def step_folders(run_dir: Path) -> list[Path]:
    """A run's published checkpoints, newest first."""
    return _steps_in(Path(run_dir, _CHECKPOINTS))


def find_checkpoint(path: Path | str) -> Path:
    """The step's folder that a CHECKPOINT argument means."""
    path = Path(path).expanduser()
    advice = "Give a run's folder, or one of its checkpoints/step_* folders."
    try:
        if path.is_file() and path.name == MANIFEST:
            return path.parent
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UserError(f"the checkpoint {path} {problem}\n{advice}")
        if (path / MANIFEST).exists():
            return path
        if steps := step_folders(path) or _steps_in(path):
            return steps[0]
        if _STEP.fullmatch(path.name) or any(path.glob("rank_*.safetensors")):
            return path  # it has lost its manifest, which the reader reports as damage
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}\n{advice}") from error
    raise UserError(f"{path} holds no checkpoint\n{advice}")


def damage_note(folder: Path) -> Path:
    """The file that says why a resume passed over `folder`. Pruning then leaves `folder` alone."""
    return folder.with_name(f"damaged_{folder.name}.txt")


def new_scratch(folder: Path, make_run_dir: bool = True) -> Path:
    """An empty folder that will become `folder`. Clears what killed saves left behind."""
    folder.parent.mkdir(parents=make_run_dir, exist_ok=True)
    for debris in folder.parent.glob(f"{_SCRATCH}*"):
        shutil.rmtree(debris, ignore_errors=True)
    scratch = _scratch_path(folder)
    scratch.mkdir()
    return scratch


def publish(scratch: Path, folder: Path) -> None:
    sync_path(scratch)
    _set_aside(folder)
    scratch.rename(folder)
    sync_path(folder.parent)
    sync_path(folder.parent.parent)


def remove(folder: Path) -> None:
    """Rename first, so that a kill leaves no half-deleted checkpoint."""
    scratch = folder.rename(_scratch_path(folder))
    if scratch.is_symlink():
        scratch.unlink()
    else:
        shutil.rmtree(scratch, ignore_errors=True)  # the next save tries again


def write_durably(path: Path, parts: Iterable[bytes | memoryview]) -> int:
    """Write a new file through to the disk, and return its size."""
    with path.open("xb") as file:
        size = sum(map(file.write, parts))
        file.flush()
        os.fsync(file.fileno())
    return size


def _steps_in(parent: Path) -> list[Path]:
    if not parent.is_dir():
        return []
    steps = {
        path: int(match[1])
        for path in parent.iterdir()
        if (match := _STEP.fullmatch(path.name)) and path.is_dir()
    }
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _scratch_path(folder: Path) -> Path:
    # Unique, so that a straggler from a dead job cannot write into it.
    return folder.with_name(f"{_SCRATCH}{folder.name}_{secrets.token_hex(4)}")


def _set_aside(folder: Path) -> None:
    """Rename any folder that already has this step's name, instead of deleting it."""
    note = damage_note(folder)
    if not os.path.lexists(folder):
        note.unlink(missing_ok=True)
        return
    reason = "damaged" if note.exists() else "replaced"
    names = (folder.with_name(f"{reason}_{folder.name}_{n}") for n in itertools.count(1))
    aside = folder.rename(next(name for name in names if not os.path.lexists(name)))
    if note.exists():
        note.rename(aside.with_suffix(".txt"))
