"""Where a run's first weights come from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from checkpoint.base import Base
from checkpoint.damage import DamagedCheckpoint, none_loads
from checkpoint.folders import find_checkpoint, kept_start, start_folder, step_folders
from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.peft_format import PeftAdapter, base_of, read_adapter
from checkpoint.huggingface.repository import ADAPTER_CONFIG, Repository
from checkpoint.manifest import Manifest, RunState, read_manifest, read_manifest_only, with_catalog
from conf.schema import Config
from data.tokenizing.tokenizer_files import DEFINITION
from model.assembled import Model
from model.families import Catalog
from support.errors import UserError
from support.log import log
from support.text import shown
from training.run_folder import explained


@dataclass(frozen=True)
class Origin:
    kind: str = "fresh"  # or resume, checkpoint, pretrained
    name: str = ""  # as the user gave it
    architecture: Model | None = None
    max_positions: int | None = None
    tokenizer: str = "bytes"
    folder: Path | None = None
    state: RunState | None = None
    source: str = ""  # of a pretrained model: its folder, or its Hub name with the commit
    new_tokenizer: bool = False  # the tokens differ, so the saved data positions are void
    base: Base | None = None  # the trained weights that the run began from, if any
    adapter: PeftAdapter | None = None  # on top of the pretrained model

    def goes_on_from(self, config: Config) -> RunState | None:
        """The state that a run continues, unless it takes only weights."""
        return self.state if self.kind == "resume" or not config.checkpoint.weights_only else None

    def data_state(self, config: Config) -> dict[str, Any] | None:
        """The position in the data that a run goes on from."""
        state = None if self.new_tokenizer else self.goes_on_from(config)
        return state.data if state else None


def find_origin(config: Config, catalog: Catalog, leads: bool) -> Origin:
    """A run's own checkpoints come first, so that the command that began it also resumes it.

    Of the ranks that torchrun or srun started, only the one that `leads` looks for every file.
    """
    read = read_manifest if leads else read_manifest_only
    if config.checkpoint.weights_only and not config.checkpoint.load:
        raise UserError(
            "checkpoint.weights_only is set, but there is no checkpoint to take them from\n"
            "Set checkpoint.load too."
        )
    run_dir = Path(config.run.dir).expanduser() if config.run.dir else None
    name, load = config.model.init_from, config.checkpoint.load
    if run_dir and (manifest := _newest_readable(run_dir, read)):
        if name and not (load or _began_from(name, manifest.state)):  # `load` goes before it
            base = manifest.state.base
            raise UserError(
                f"run.dir {run_dir} began from {shown(base.source) if base else 'fresh weights'}, "
                f"so model.init_from={shown(name)} would not be read\nTo start from that model, "
                "choose a new run.dir. To go on with this run, remove model.init_from."
            )
        return from_checkpoint("resume", str(config.run.dir), with_catalog(manifest, catalog))
    kept = _kept_start(run_dir, load) if run_dir else None
    if load:
        folder = start_folder(run_dir) if run_dir and kept else find_checkpoint(load)
        manifest = with_catalog(read(folder), catalog)
        origin = from_checkpoint("checkpoint", load, manifest)
        if name and not _began_from(name, manifest.state):
            log.info(f"model.init_from={name} is not read: the weights are those of {load}.")
        tunes = config.checkpoint.weights_only or config.model.lora.rank
        # A LoRA run's checkpoint holds its base's weights unchanged, so that base stays the base.
        if tunes and not (manifest.state.architecture.lora.rank and origin.base):
            step = str(kept or folder.resolve())
            return replace(origin, base=Base(step, None, manifest.fingerprint, is_checkpoint=True))
        return origin
    return from_pretrained(name, catalog) if name else Origin()


def from_pretrained(name: str, catalog: Catalog) -> Origin:
    repository = Repository(name)
    if base := base_of(repository):
        return _from_adapter(repository, base, catalog)
    return _from_model(name, repository.pinned_name, catalog)


def _from_adapter(repository: Repository, base: str, catalog: Catalog) -> Origin:
    try:
        origin = _from_model(repository.name, Repository(base).pinned_name, catalog)
    except UserError as error:
        raise UserError(
            f"{error} It is the base of the adapter {shown(repository.name)}: to change that, set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from error
    assert origin.architecture
    adapter = read_adapter(repository, origin.architecture)
    tokenizer = repository.pinned_name if repository.has(DEFINITION) else origin.tokenizer
    return replace(origin, architecture=adapter.model, tokenizer=tokenizer, adapter=adapter)


def _from_model(name: str, source: str, catalog: Catalog) -> Origin:
    """`source` pins the commit, in case the Hub's repository changes."""
    model = read_pretrained(source, catalog=catalog)
    origin = Origin("pretrained", name, model.architecture, model.max_positions, tokenizer=source)
    return replace(origin, source=source, base=Base.named(source))


def from_checkpoint(kind: str, name: str, manifest: Manifest) -> Origin:
    state, folder = manifest.state, manifest.folder
    positions, tokenizer = state.config["model"]["max_positions"], str(folder / "tokenizer")
    origin = Origin(kind, name, state.architecture, positions, tokenizer, folder, state)
    return replace(origin, base=state.base)


def can_use_base(state: RunState) -> bool:
    """Whether a checkpoint's frozen weights are known to be those of its base."""
    return bool(state.architecture.lora.rank and state.base and state.base.fingerprint)


def differences(ours: dict[str, Any], theirs: dict[str, Any], line: str) -> list[str]:
    return [
        line.format(key=key, ours=ours[key], theirs=theirs[key])
        for key in ours
        if key in theirs and ours[key] != theirs[key]
    ]


def _newest_readable(run_dir: Path, read: Callable[[Path], Manifest]) -> Manifest | None:
    """The newest readable manifest.

    The ranks later check the tensors, and report what they skip.
    """
    problems = []
    with explained(run_dir):
        folders = step_folders(run_dir)
    for folder in folders:
        try:
            return read(folder)
        except DamagedCheckpoint as error:
            problems.append(str(error).splitlines()[0])
        with suppress(DamagedCheckpoint):  # the lost file may hold only weights that the base has
            if can_use_base((manifest := read_manifest_only(folder)).state):
                manifest.tokenizer_files()
                return manifest
    if problems:
        raise none_loads(run_dir, problems)
    return None


def _kept_start(run_dir: Path, load: str | None) -> Path | None:
    """The step's folder that a run began from, if the run has not saved since."""
    if not (kept := kept_start(run_dir)):
        return None
    given, folder = kept
    if load == given or (
        load and Path(load).expanduser().resolve() in (folder, *folder.parents[:2])
    ):
        return folder
    raise UserError(
        f"run.dir {run_dir} began from {shown(folder)}, and this job would begin otherwise\n"
        "For another start, choose a new run.dir. To go on, use `pipeloom resume` on it."
    )


def _began_from(name: str, state: RunState) -> bool:
    """Whether this `model.init_from` is the run's own, by any spelling, or moved elsewhere."""
    asked, base = Base.named(name), state.base
    before = state.config["model"]["init_from"]
    if before and Path(name).expanduser().resolve() == Path(before).expanduser().resolve():
        return True
    if base and asked.name == base.name and asked.revision in (None, base.revision):
        return True
    return bool(base and base.is_in(Path(asked.name)))
