"""From `RUN [OVERRIDES]` to a config: the run's own settings, fitted to this machine."""

import argparse
import glob
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from checkpoint.folders import MANIFEST, find_checkpoint, kept_start, step_folders
from conf.schema import Config
from conf.values import flatten, with_keys
from data.reading.files import SHIPPED
from pipeloom.settings.overrides import compose_requests
from pipeloom.settings.quoting import override
from support.errors import UserError
from support.log import log
from support.text import shell_line, shown, some
from training.job.placement import outer_placement
from training.job.saved import read_note, with_whole_run
from training.saved_config import jobs_of, read_config

_DATA_KEYS = (
    "data.sources",
    "data.validation",
    "data.chat_template",
    "data.cache_dir",
    "objective.teacher",
)
_WEIGHT_KEYS = ("checkpoint.load", "model.init_from", "data.tokenizer")
# These may be names on the Hub, or of modules.
_MAY_BE_NAMES = ("model.init_from", "data.tokenizer", "objective.teacher", "plugins")


class SavedRun(NamedTuple):
    dir: Path
    checkpoint: Path | None  # the one that was named, or else the newest
    config: Config  # its run.dir is the run's folder, unless an override names another
    folder: Path  # the working folder; paths stay relative, as they also name the sources
    names_step: bool  # whether the user chose the checkpoint


def named_run(options: argparse.Namespace) -> str | None:
    """The argument that names a run, not an override. A folder's name may contain '=' too."""
    words: list[str] = options.overrides
    return next((word for word in words if "=" not in word or os.path.isdir(word)), None)  # noqa: PTH112


def load_run(name: str, options: argparse.Namespace, command: str) -> SavedRun:
    run_dir, checkpoint = _locate(name, command)
    if options.config_name:
        raise UserError(
            "--config-name and --config-path have no effect: the settings are the run's own\n"
            "Remove them, or start a new run with `pipeloom train`."
        )
    saved, note = read_config(run_dir), read_note(run_dir)
    overrides = [word for word in options.overrides if word != name]
    (request,) = compose_requests(argparse.Namespace(**vars(options) | {"overrides": overrides}))
    config = with_whole_run(request.config, saved, note)
    for key in ("checkpoint.load", "checkpoint.weights_only", "model.init_from"):
        if key in config.typed:
            raise UserError(
                f"{key} has no effect: the weights are those of {shown(name)}\n"
                "Remove it, or start a new run with `pipeloom train`."
            )

    # The run's own keys whose files the command will read.
    has_weights = checkpoint or kept_start(run_dir)
    read = {*_DATA_KEYS, *(() if has_weights else _WEIGHT_KEYS)} - config.typed
    if command == "eval" and config.data.validation:
        read.discard("data.sources")
    if command == "generate":
        read = set()
    noted = note.folder if note else None
    if config.plugins and "plugins" not in config.typed:
        home = _working_folder(config, ["plugins"], noted)
        plugins = anchored(config, ["plugins"], home).plugins
        flags = [f"--config-dir={options.config_dir}"] if options.config_dir else []
        again = ["pipeloom", command, name, *flags, *overrides, override("plugins", plugins)]
        raise UserError(
            f"{shown(name)} has plug-ins, and a run's folder loads no code by itself: "
            f"{some(config.plugins)}\nIf you trust them: {shell_line(again)}"
        )
    folder = _working_folder(config, sorted(read), noted)
    if folder != Path.cwd():
        typed = config.typed.intersection([*_DATA_KEYS, *_WEIGHT_KEYS, "plugins"])
        config = anchored(config, typed, Path.cwd())
        log.info(f"The run's relative paths start at {folder}.")
    nodes = saved.launch.nnodes
    if nodes > 1 and "launch.nnodes" not in config.typed and not outer_placement(config.launch):
        log.info(
            f"The run was on {nodes} nodes. To use several again, give each launch.nnodes, "
            "launch.node_rank and launch.rendezvous."
        )
    cluster = {f"cluster.{name}": value for name, value in asdict(saved.cluster).items() if value}
    dropped = [override(key, value) for key, value in cluster.items() if key not in config.typed]
    if dropped and command == "resume":
        log.info(f"The run had {' '.join(dropped)}. Give that again if it still holds.")
    target = config.run.dir if "run.dir" in config.typed else None
    own = {"run.dir": str(Path(target).expanduser().absolute() if target else run_dir)}
    names_step = bool(checkpoint and checkpoint.name in Path(name).expanduser().resolve().parts)
    return SavedRun(run_dir, checkpoint, with_keys(config, own), folder, names_step)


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


def _working_folder(config: Config, keys: Iterable[str], noted: Path | None) -> Path:
    """Where the run was started, if the keys' relative paths are still there. Else here."""
    values = flatten(asdict(config))
    paths = [(key, path) for key in keys for path in _relative(values[key])]
    optional = (*_MAY_BE_NAMES, "data.cache_dir")
    needed = [(key, path) for key, path in paths if key not in optional or path.endswith(".py")]
    if paths and noted and noted.is_dir() and all(_is_in(noted, path) for _, path in needed):
        return noted
    for key, path in needed:
        if not _is_in(Path.cwd(), path):
            raise UserError(
                f"cannot find {shown(path)}, which is in the run's {key}"
                + (f" and was in {shown(noted)}" if noted else "")
                + f"\nRun this in the folder that has it, or give {key} with its new place."
            )
    return Path.cwd()


def anchored(config: Config, keys: Iterable[str], folder: Path) -> Config:
    """Make the relative paths in these keys start at `folder`."""

    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(key, item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return value | {"path": anchor(key, value["path"])}
        is_path = _relative(value) and (key not in _MAY_BE_NAMES or _is_in(folder, value))
        return f"{folder}/{value}" if is_path else value

    values = flatten(asdict(config))
    return with_keys(config, {key: anchor(key, values[key]) for key in keys if key in values})


def _relative(value: Any) -> list[str]:
    if isinstance(value, list):
        return [path for item in value for path in _relative(item)]
    if isinstance(value, dict):
        return _relative(value.get("path"))
    return [value] if isinstance(value, str) and not value.startswith(("/", "~", SHIPPED)) else []


def _is_in(folder: Path, path: str) -> bool:
    """Whether `path` exists in `folder` as a file, a folder, a token files' prefix or a glob."""
    patterns = (glob.escape(path), f"{glob.escape(path)}.idx", path)
    return any(any(glob.iglob(each, root_dir=folder, recursive=True)) for each in patterns)  # noqa: PTH207
