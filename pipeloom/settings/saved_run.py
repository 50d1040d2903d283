"""From `RUN [OVERRIDES]` to a config: the run's own settings, fitted to this machine."""

import argparse
import os
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from checkpoint.folders import MANIFEST, find_checkpoint, step_folders
from conf.errors import UserError
from conf.messages import shown, some
from conf.schema import Config
from conf.values import with_keys
from pipeloom.settings.commands import override, shell_line
from pipeloom.settings.derived import give_way, read_note, reopened
from pipeloom.settings.overrides import apply_overrides
from pipeloom.settings.paths import DATA_KEYS, WEIGHT_KEYS, anchored, working_folder
from training.job.placement import outer_placement
from training.saved_config import jobs_of, read_config


class SavedRun(NamedTuple):
    dir: Path
    checkpoint: Path | None  # the one that was named, or else the newest
    config: Config  # its run.dir is the run's folder, unless an override names another
    folder: Path  # the working folder; paths stay relative, as they also name the sources
    notices: list[str]


def named_run(options: argparse.Namespace) -> str | None:
    """The argument that names a run, not an override. A folder's name may contain '=' too."""
    words: list[str] = options.overrides
    return next((word for word in words if "=" not in word or os.path.isdir(word)), None)  # noqa: PTH112


def load_run(name: str, options: argparse.Namespace, command: str) -> SavedRun:
    run_dir, checkpoint = _locate(name, command)
    saved, note = read_config(run_dir), read_note(run_dir)
    base = reopened(saved, note)
    overrides = [word for word in options.overrides if word != name]
    config = give_way(apply_overrides(base, overrides, options), base, noted=bool(note))
    for key in ("checkpoint.load", "checkpoint.weights_only", "model.init_from"):
        if key in config.typed:
            raise UserError(
                f"{key} has no effect: the weights are those of {shown(name)}\n"
                "Remove it, or start a new run with `pipeloom train`."
            )

    read = {*DATA_KEYS, *(() if checkpoint else WEIGHT_KEYS)} - config.typed
    if command == "eval" and config.data.validation:
        read.discard("data.sources")
    noted = note.folder if note else None
    if config.plugins and "plugins" not in config.typed:
        home = working_folder(config, ["plugins"], run_dir, noted) or Path.cwd()
        plugins = anchored(config, ["plugins"], home).plugins
        flags = [f"--config-dir={options.config_dir}"] if options.config_dir else []
        again = ["pipeloom", command, name, *flags, *overrides, override("plugins", plugins)]
        raise UserError(
            f"{shown(name)} has plug-ins, and a run's folder loads no code by itself: "
            f"{some(config.plugins)}\nIf you trust them: {shell_line(again)}"
        )
    found, notices = working_folder(config, sorted(read), run_dir, noted), []
    folder = found or Path.cwd()
    if folder != Path.cwd():
        typed = config.typed.intersection([*DATA_KEYS, *WEIGHT_KEYS, "plugins"])
        config = anchored(config, typed, Path.cwd())
    if found and not found == noted == Path.cwd():
        notices.append(f"The run's relative paths start at {folder}.")
    nodes = saved.launch.nnodes
    if nodes > 1 and "launch.nnodes" not in config.typed and not outer_placement(config.launch):
        notices.append(
            f"The run was on {nodes} nodes. To use several again, give each launch.nnodes, "
            "launch.node_rank and launch.rendezvous."
        )
    cluster = {f"cluster.{name}": value for name, value in asdict(saved.cluster).items() if value}
    dropped = [override(key, value) for key, value in cluster.items() if key not in config.typed]
    if dropped and command == "resume":
        notices.append(f"The run had {' '.join(dropped)}. Give that again if it still holds.")
    target = config.run.dir if "run.dir" in config.typed else None
    own = {"run.dir": str(Path(target).expanduser().absolute() if target else run_dir)}
    return SavedRun(run_dir, checkpoint, with_keys(config, own), folder, notices)


def _locate(name: str, command: str) -> tuple[Path, Path | None]:
    """The run's folder and its checkpoint."""
    path = Path(os.path.abspath(Path(name).expanduser()))  # noqa: PTH100 - links stay, `..` goes
    try:
        if path.name == MANIFEST or (path / MANIFEST).exists() or any(path.glob("step_*/")):
            checkpoint = find_checkpoint(path)
            if checkpoint.parent.name == "checkpoints":
                return checkpoint.parents[1], checkpoint
            start = "train" if command == "resume" else command
            raise UserError(
                f"the checkpoint {shown(name)} is not in a run's folder\nGive the settings "
                f"yourself: {shell_line(['pipeloom', start, override('checkpoint.load', name)])}"
            )
        if jobs := jobs_of(Path(name).expanduser()):
            raise UserError(
                f"{shown(name)} is a multirun's folder\n"
                f"Give one of its jobs: {shell_line(['pipeloom', command, str(jobs[0])])}"
            )
        return path, next(iter(step_folders(path)), None)
    except OSError as error:
        raise UserError(
            f"cannot read {shown(name)}: {error.strerror}\n"
            "Give a run's folder, as printed after `Results:`."
        ) from error
