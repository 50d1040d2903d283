"""The settings that a job takes from the run that it continues.

config.yaml holds values, but not whether they were `auto`. So each job leaves a note of what it was
asked for, and a later job derives those keys again.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from conf.schema import OPTIONS, Config, SetBy
from conf.values import flatten, with_keys
from support.errors import UserError
from training.job.devices import visible_gpus
from training.job.origin import Origin
from training.job.placement import outer_placement
from training.job.search import layout_word, search_key, searched
from training.saved_config import read_config

Values = dict[str, Any]
Derived = dict[str, tuple[Any, Any]]  # what was asked for, and what the job made of it

_NOTE = ".started.json"
_SCHEMA = flatten(asdict(Config()))
# The values that leave a key to the job. Deriving the warm-up again would make the rate jump.
_OPEN_VALUES: dict[str, tuple[str | None, ...]] = {
    "parallel.layout": ("even", "auto"),
    "parallel.schedule": ("auto",),
    "parallel.dp": (None,),
    "parallel.shard": (None,),
    "parallel.scored_share": (None,),
    "train.device": ("auto",),
    "train.precision": ("auto",),
    "train.compile": ("auto",),
    "optim.decay_steps": (None,),
}
# The tuples below hold prefixes of keys. No later job takes these.
_OF_ONE_LAUNCH = ("cluster.", "launch.nnodes", "launch.node_rank", "launch.rendezvous", "run.")
# `pipeloom resume` takes these too. `pipeloom train` has them from its command.
_OF_THE_COMMAND = (
    *("parallel.", "launch.", "plugins", "train.device", "train.compile", "train.micro_batch_size"),
    *("train.exit_", "train.trace_step", "checkpoint.async_save"),
)
# What a new run takes from a whole checkpoint, and what it takes only if it has the same data.
_OF_THE_STATE = ("optim.", "objective.", "train.seed", "model.mtp_loss_weight")
_OF_THE_DATA = (
    *("data.", "train.seq_len", "train.global_batch_size", "train.eval_"),
    *("train.steps", "train.epochs", "train.tokens"),
)


class StartNote(NamedTuple):
    folder: Path  # the working folder
    derived: Derived


def derived_keys(asked: Config, settled: Config) -> Derived:
    before, after = flatten(asdict(asked)), flatten(asdict(settled))
    before["parallel.layout"] = layout_word(asked)
    keys = [key for key in _OPEN_VALUES if before[key] in _OPEN_VALUES[key]]
    if not asked.states("parallel.recompute"):
        keys.append("parallel.recompute")
    derived = {key: (before[key], after[key]) for key in keys}
    if settled.train.epochs or settled.train.tokens:
        derived["train.steps"] = settled.train.steps, settled.train.steps
    if names := searched(asked):
        derived |= {key: (after[key], after[key]) for key in map(search_key, names)}
        derived["parallel.search"] = names, []
    return derived


def write_note(run_dir: Path, derived: Derived) -> None:
    with suppress(OSError):  # a full disk is reported with config.yaml
        (run_dir / _NOTE).write_text(json.dumps({"folder": str(Path.cwd()), "derived": derived}))


def read_note(run_dir: Path) -> StartNote | None:
    try:
        note = json.loads((run_dir / _NOTE).read_bytes())
        derived = {key: (asked, made) for key, (asked, made) in note["derived"].items()}
        return StartNote(Path(note["folder"]), derived)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def with_whole_run(config: Config, saved: Config, note: StartNote | None) -> Config:
    """`config` on top of all of a run's settings, as `pipeloom resume` takes them."""
    return config.merged(_saved_values(config, flatten(asdict(saved)), note), SetBy.RUN)


def with_continued_run(config: Config, origin: Origin) -> Config:
    """A key that is left out keeps the run's value, if it bears on the result or what is kept."""
    if not (state := origin.goes_on_from(config)):
        return config
    saved, note = flatten(state.config), None
    began = {"model.init_from": saved["model.init_from"]}  # no command changes where a run began
    if origin.kind == "resume":
        began |= {key: saved[key] for key in ("checkpoint.load", "checkpoint.weights_only")}
        run_dir = Path(origin.name).expanduser()
        with suppress(UserError):  # without config.yaml, the checkpoint's own copy will do
            saved, note = flatten(asdict(read_config(run_dir))), read_note(run_dir)
        values = _saved_values(config, saved, note)
        kept = {key: values[key] for key in values if not key.startswith(_OF_THE_COMMAND)}
    else:
        same_data = not config.data.sources or config.data.sources == saved["data.sources"]
        taken = (*_OF_THE_STATE, *(_OF_THE_DATA if same_data else ()))
        values = _saved_values(config, saved, None)
        kept = {key: values[key] for key in values if key.startswith(taken)}
        if saved.get("optim.decay_style") == "wsd":  # its decay belongs to that run's length
            kept.pop("optim.decay_steps", None)
        if config.model.lora.rank and not state.architecture.lora.rank:
            kept = {key: kept[key] for key in kept if key not in ("optim.lr", "optim.min_lr")}
    return with_keys(config.merged(kept, SetBy.RUN), began)


def _saved_values(config: Config, saved: Values, note: StartNote | None) -> Values:
    """The saved settings that can lie under `config`: none that was derived, or that conflicts."""
    values = {
        key: value
        for key, value in (saved | _as_asked(saved, note)).items()
        if key in _SCHEMA or key.startswith(OPTIONS)
    }
    dropped = {key for key in values if key.startswith(_OF_ONE_LAUNCH)}
    dropped |= _conflicts(config, values, bool(note))
    if note and note.derived.get("parallel.recompute") == ("none", saved["parallel.recompute"]):
        dropped.add("parallel.recompute")
    if saved["optim.min_lr"] == saved["optim.lr"] / 10:
        dropped.add("optim.min_lr")
    if values.get("parallel.scored_share") is None:
        dropped.add("parallel.scored_share")
    return {key: value for key, value in values.items() if key not in dropped}


def _as_asked(saved: Values, note: StartNote | None) -> Values:
    """The derived keys as they were asked for, unless config.yaml was edited since."""
    copies = (saved["parallel.dp"] or 1) * saved.get("parallel.cp", 1)
    usual: Derived = {
        "parallel.shard": (None, "optimizer" if copies > 1 else "none"),
        "train.device": ("auto", "cuda"),
        "train.precision": ("auto", "fp32" if saved["train.device"] == "cpu" else "bf16"),
    }
    derived = note.derived if note else usual
    values = {key: asked for key, (asked, made) in derived.items() if saved.get(key) == made}
    if "train.steps" in derived.keys() - values.keys():  # edited, so it is the run's length now
        values |= {"train.epochs": None, "train.tokens": None}
    if names := values.get("parallel.search"):
        values["parallel.search"] = [name for name in names if search_key(name) in values]
    return values


def _conflicts(config: Config, saved: Values, noted: bool) -> set[str]:
    """The saved keys that the given ones, or the launcher, make wrong."""
    given = {k: v for k, v in flatten(asdict(config)).items() if config.source(k) > SetBy.RUN}
    now, changed = _SCHEMA | saved | given, {key for key in given if given[key] != saved.get(key)}
    splits = {"parallel.pp", "parallel.virtual_stages", *([] if noted else ["parallel.schedule"])}
    layout, outer = now["parallel.layout"], outer_placement(config.launch)
    ranks = math.prod(now[f"parallel.{axis}"] or 1 for axis in ("pp", "dp", "cp", "tp"))
    on_gpus = not noted and saved["train.device"] != "cpu"
    conflicts = {
        "parallel.layout": changed & splits and layout != "auto",
        "parallel.virtual_stages": "parallel.layout" in changed and layout not in ("even", "auto"),
        "parallel.sequence_parallel": now["parallel.tp"] == 1,
        "parallel.tp_chunks": now["parallel.tp"] == 1 or "tp" in searched(config),
        "parallel.fsdp.modules": now["parallel.shard"] != "full",
        "parallel.fsdp.min_params": now["parallel.shard"] != "full",
        "parallel.dp": outer
        or (on_gpus and ranks > visible_gpus(now["train.device"]) * config.launch.nnodes),
        "launch.max_restarts": outer,
        "optim.decay_steps": "optim.decay_style" in changed,  # each style counts in its own way
    }
    return {key for key, is_wrong in conflicts.items() if is_wrong}
