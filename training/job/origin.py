"""Where a run's first weights come from, and the architecture that follows."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from checkpoint.damage import none_loads
from checkpoint.folders import find_checkpoint, step_folders
from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.repository import Repository
from checkpoint.manifest import (
    DamagedCheckpoint,
    Manifest,
    RunState,
    read_manifest,
    read_manifest_only,
)
from checkpoint.plugged_in import with_catalog
from conf.errors import UserError
from conf.limits import flatten
from conf.messages import Notify
from conf.schema import Config, ModelConfig
from conf.values import with_keys
from model.architecture import Architecture
from model.families import Catalog, catalog_of
from training.run_folder import explained

_DEPTH = ("num_layers", "mtp_layers")


@dataclass(frozen=True)
class Origin:
    kind: str = "fresh"  # or resume, checkpoint, pretrained
    name: str = ""  # as the user gave it
    architecture: Architecture | None = None
    max_positions: int | None = None
    tokenizer: str = "bytes"
    folder: Path | None = None
    state: RunState | None = None
    notices: tuple[str, ...] = ()
    source: str = ""  # of a pretrained model: its folder, or its Hub name with the commit


def find_origin(config: Config, catalog: Catalog | None = None, leads: bool = True) -> Origin:
    """A run's own checkpoints come first, so that the command that began it also resumes it.

    Of the ranks that torchrun or srun started, only the one that `leads` looks for every file.
    """
    read = read_manifest if leads else read_manifest_only
    if config.checkpoint.weights_only and not config.checkpoint.load:
        raise UserError(
            "checkpoint.weights_only is set, but there is no checkpoint to take them from\n"
            "Set checkpoint.load too."
        )
    if config.run.dir and (manifest := _newest_readable(Path(config.run.dir).expanduser(), read)):
        return _from_checkpoint("resume", config.run.dir, with_catalog(manifest, catalog))
    name = config.model.init_from
    if path := config.checkpoint.load:
        manifest = with_catalog(read(find_checkpoint(path)), catalog)
        origin = _from_checkpoint("checkpoint", path, manifest)
        if name and name != manifest.state.config["model"]["init_from"]:
            notice = f"model.init_from={name} is not read: the weights are those of {path}."
            return replace(origin, notices=(notice,))
        return origin
    if name:
        source = Repository(name).pinned_name  # a push must not mix two commits into one job
        model = read_pretrained(source, catalog=catalog)
        origin = Origin("pretrained", name, model.architecture, model.max_positions, source)
        return replace(origin, notices=model.notices, source=source)
    return Origin()


def adopt_architecture(config: Config, origin: Origin, notify: Notify) -> Config:
    """With the `model` keys that loaded weights decide, except those typed."""
    if origin.architecture is None:
        return config
    ours, theirs = flatten(asdict(config.model)), _keys(origin.architecture)
    if origin.kind == "pretrained":
        del theirs["mtp_layers"]  # these start fresh
    elif origin.kind == "resume" and not (config.model.init_from or config.checkpoint.load):
        theirs = {key: theirs[key] for key in _DEPTH}

    def is_fixed(key: str) -> bool:
        if key in _DEPTH or (key.startswith("options.") and "model.options" in config.typed):
            return ours.get(key) is not None
        return f"model.{key}" in config.typed

    adopted = {key: value for key, value in theirs.items() if not is_fixed(key)}
    defaults = flatten(asdict(ModelConfig()))
    if overruled := [
        f"model.{key}={value} (not {ours[key]})"
        for key, value in adopted.items()
        if ours.get(key) not in (defaults.get(key), value)
    ]:
        notify(f"{origin.name} sets {', '.join(overruled)}.")
    adopted["max_positions"] = config.model.max_positions or origin.max_positions
    return with_keys(config, {f"model.{key}": value for key, value in adopted.items()})


def check_architecture(architecture: Architecture, origin: Origin) -> None:
    if origin.architecture is None:
        return
    ours, theirs = _keys(architecture), _keys(origin.architecture)
    if origin.kind == "pretrained":
        del ours["mtp_layers"]
    if lines := differences(ours, theirs, "  model.{key} is {ours} here, and {theirs} there"):
        other = {"resume": "run.dir", "checkpoint": "checkpoint.load"}.get(origin.kind)
        raise UserError(
            f"the model differs from that of {origin.name}\n" + "\n".join(lines) + "\n"
            f"Give these keys its values, or choose another {other or 'model.init_from'}."
        )


def _keys(architecture: Architecture) -> dict[str, Any]:
    options = catalog_of(architecture).default_options(architecture) | architecture.options
    return flatten(architecture.to_dict() | {"options": options})


def differences(ours: dict[str, Any], theirs: dict[str, Any], line: str) -> list[str]:
    return [
        line.format(key=key, ours=ours[key], theirs=theirs[key])
        for key in ours
        if key in theirs and ours[key] != theirs[key]
    ]


def _newest_readable(run_dir: Path, read: Callable[[Path], Manifest]) -> Manifest | None:
    """The ranks check the tensors, and report each checkpoint that they pass over."""
    problems = []
    with explained(run_dir):
        folders = step_folders(run_dir)
    for folder in folders:
        try:
            return read(folder)
        except DamagedCheckpoint as error:
            problems.append(str(error).splitlines()[0])
    if problems:
        raise none_loads(run_dir, problems)
    return None


def _from_checkpoint(kind: str, name: str, manifest: Manifest) -> Origin:
    state, folder = manifest.state, manifest.folder
    positions = state.config["model"]["max_positions"]
    return Origin(
        kind, name, state.architecture, positions, str(folder / "tokenizer"), folder, state
    )
