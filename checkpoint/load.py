"""Loads a checkpoint of any shape into a rank's pieces."""

from collections.abc import Callable
from pathlib import Path

from checkpoint import folders
from checkpoint.agreement import Gather, together
from checkpoint.damage import DamagedCheckpoint, none_loads
from checkpoint.manifest import Manifest, read_manifest, read_manifest_only
from checkpoint.shards import ShardReader, Tensors
from support.errors import UserError
from support.log import log


def load(folder: Path, tensors: Tensors, gather: Gather) -> Manifest:
    """Fill `tensors` on every rank. After an error, they may be partly filled.

    Each rank checks only the files that it reads. `read_manifest` checks that the others exist,
    once per job.
    """
    return _load(folder, tensors, gather, check_all_files=False)


def _load(folder: Path, tensors: Tensors, gather: Gather, check_all_files: bool) -> Manifest:
    manifests = []

    def read() -> None:
        manifests.append(read_manifest(folder) if check_all_files else read_manifest_only(folder))
        ShardReader(manifests[0]).fill(tensors)
        if check_all_files:
            manifests[0].check_kept_files()

    together(gather, read)
    return manifests[0]


def load_newest(
    run_dir: Path,
    tensors: Tensors,
    rank: int,
    gather: Gather,
    recover: Callable[[Path], Manifest | None] | None = None,
) -> Manifest | None:
    """Load the run's newest good checkpoint; None if it has none at all.

    `recover` may still load a damaged one. Else it is skipped, and the user is told.
    """

    def lead(work: Callable[[], object]) -> list[str]:
        result: list[str] = together(gather, work if rank == 0 else lambda: None)[0]
        return result

    names = lead(lambda: [folder.name for folder in folders.step_folders(run_dir)])
    parent = folders.step_folder(run_dir, 0).parent
    problems: dict[Path, str] = {}
    for name in names:
        try:
            manifest = _load(parent / name, tensors, gather, check_all_files=rank == 0)
        except DamagedCheckpoint as error:
            problem = str(error).splitlines()[0]
            if not (recover and (recovered := recover(parent / name))):
                problems[parent / name] = problem
                continue
            manifest = recovered
            log.info(f"{problem}\nIts adapters are intact, and the rest is read from their base.")
        lead(lambda: _note_damage(problems, manifest.folder))  # noqa: B023
        for problem in problems.values():
            log.info(f"{problem}\nFalling back to {name}. Nothing was deleted.")
        return manifest
    if problems:
        raise none_loads(run_dir, problems.values())
    return None


def _note_damage(problems: dict[Path, str], loaded: Path) -> None:
    """Leave a record for the pruning of this job and of later ones."""
    try:
        folders.damage_note(loaded).unlink(missing_ok=True)  # it has been repaired
        for folder, problem in problems.items():
            folders.damage_note(folder).write_text(f"{problem}\n", "utf-8", "backslashreplace")
    except OSError as error:
        raise UserError(
            f"cannot write to {loaded.parent}: {error.strerror}\n"
            "Give run.dir room and write access."
        ) from error
