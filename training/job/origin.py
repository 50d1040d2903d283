"""Where a run's first weights come from, and the architecture that follows."""

import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from checkpoint.damage import none_loads
from checkpoint.folders import find_checkpoint, step_folders
from checkpoint.huggingface.config import read_pretrained
from checkpoint.manifest import DamagedCheckpoint, Manifest, RunState, read_manifest
from conf.errors import UserError
from conf.limits import flatten, walk
from conf.schema import Config, ModelConfig, RopeConfig
from model.architecture import Architecture
from training.run_folder import explained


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


def find_origin(config: Config) -> Origin:
    """A run's own checkpoints come first, so that the command that began it also resumes it."""
    if config.checkpoint.weights_only and not config.checkpoint.load:
        raise UserError(
            "checkpoint.weights_only is set, but there is no checkpoint to take them from\n"
            "Set checkpoint.load too."
        )
    if config.run.dir and (manifest := _newest_readable(Path(config.run.dir).expanduser())):
        return _from_checkpoint("resume", config.run.dir, manifest)
    name = config.model.init_from
    if path := config.checkpoint.load:
        manifest = read_manifest(find_checkpoint(path))
        origin = _from_checkpoint("checkpoint", path, manifest)
        if name and name != manifest.state.config["model"]["init_from"]:
            notice = f"model.init_from={name} is not read: the weights are those of {path}."
            return replace(origin, notices=(notice,))
        return origin
    if name:
        model = read_pretrained(name, config.train.seq_len)
        return Origin(
            "pretrained", name, model.architecture, model.max_positions, name, notices=model.notices
        )
    return Origin()


def adopt_architecture(config: Config, origin: Origin) -> list[str]:
    """Set the `model` keys that loaded weights decide, except those typed. Returns notices."""
    if origin.architecture is None:
        return []
    model, theirs = config.model, flatten(asdict(origin.architecture))
    model.max_positions = model.max_positions or origin.max_positions
    if origin.kind == "pretrained":
        del theirs["mtp_layers"]  # these start fresh
    elif origin.kind == "resume" and not (model.init_from or config.checkpoint.load):
        theirs = {key: theirs[key] for key in ("num_layers", "mtp_layers")}
    defaults = {key: value for key, value, _ in walk(ModelConfig())}
    overruled = []
    for key, ours, field in list(walk(model)):
        fixed = f"model.{key}" in config.typed or (key.endswith("_layers") and ours is not None)
        if key in theirs and not fixed:
            setattr(model.rope if key.startswith("rope.") else model, field.name, theirs[key])
            if ours not in (defaults[key], theirs[key]):
                overruled.append(f"model.{key}={theirs[key]} (not {ours})")
    return [f"{origin.name} sets {', '.join(overruled)}."] if overruled else []


def build_architecture(model: ModelConfig) -> Architecture:
    """Fills the keys that follow from others. Depth and vocabulary must be set by now."""
    model.num_kv_heads = model.num_kv_heads or model.num_heads
    if model.head_dim is None and model.hidden_size % model.num_heads:
        raise UserError(
            f"model.num_heads={model.num_heads} does not divide "
            f"model.hidden_size={model.hidden_size}\nChange one of them, or set model.head_dim."
        )
    model.head_dim = model.head_dim or model.hidden_size // model.num_heads
    if model.num_heads % model.num_kv_heads:
        raise UserError(
            f"model.num_kv_heads={model.num_kv_heads} does not divide "
            f"model.num_heads={model.num_heads}\n"
            f"Set it to {math.gcd(model.num_heads, model.num_kv_heads)} or {model.num_heads}."
        )
    if model.head_dim % 2:
        raise UserError(
            f"model.head_dim is {model.head_dim}, but RoPE turns pairs of dimensions\n"
            "Make it even, or change model.hidden_size or model.num_heads."
        )
    _check_rope(model.rope)
    values = {field.name: getattr(model, field.name) for field in fields(Architecture)}
    return Architecture(**values)


def check_architecture(architecture: Architecture, origin: Origin) -> None:
    if origin.architecture is None:
        return
    ours, theirs = flatten(asdict(architecture)), flatten(asdict(origin.architecture))
    if origin.kind == "pretrained":
        del ours["mtp_layers"]
    if lines := differences(ours, theirs, "  model.{key} is {ours} here, and {theirs} there"):
        other = {"resume": "run.dir", "checkpoint": "checkpoint.load"}.get(origin.kind)
        raise UserError(
            f"the model differs from that of {origin.name}\n" + "\n".join(lines) + "\n"
            f"Give these keys its values, or choose another {other or 'model.init_from'}."
        )


def differences(ours: dict[str, Any], theirs: dict[str, Any], line: str) -> list[str]:
    return [
        line.format(key=key, ours=ours[key], theirs=theirs[key])
        for key in ours
        if key in theirs and ours[key] != theirs[key]
    ]


def _check_rope(rope: RopeConfig) -> None:
    used = {
        "default": (),
        "linear": ("factor",),
        "llama3": ("factor", "original_positions", "low_freq_factor", "high_freq_factor"),
        "yarn": (
            *("factor", "original_positions", "beta_fast", "beta_slow"),
            *("truncate", "attention_factor"),
        ),
    }[rope.kind]
    for key, value, field in walk(rope):
        if key not in ("kind", "theta", *used) and value != field.default:
            raise UserError(
                f"model.rope.{key} has no effect with model.rope.kind={rope.kind}\n"
                "Remove it, or choose the kind of scaling that uses it."
            )
    if "original_positions" in used and rope.original_positions is None:
        raise UserError(
            f"model.rope.kind={rope.kind} needs model.rope.original_positions\n"
            "Set it to the context length before scaling."
        )
    if rope.high_freq_factor <= rope.low_freq_factor:
        raise UserError(
            "model.rope.high_freq_factor is not above model.rope.low_freq_factor\nRaise it."
        )


def _newest_readable(run_dir: Path) -> Manifest | None:
    """The ranks check the tensors, and report each checkpoint that they pass over."""
    problems = []
    with explained(run_dir):
        folders = step_folders(run_dir)
    for folder in folders:
        try:
            return read_manifest(folder)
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
