"""What loaded weights decide about the model, and the few changes that they allow."""

from dataclasses import asdict
from typing import Any

from conf.errors import UserError
from conf.limits import flatten
from conf.messages import Notify, counted, silent
from conf.schema import Config, ModelConfig
from conf.values import with_keys
from model.architecture import Architecture
from model.families import catalog_of
from training.job.origin import Origin, differences

_DEPTH = ("num_layers", "mtp_layers")
_GROWING = ("vocab_size", "mtp_layers")


def adopt_architecture(config: Config, origin: Origin, notify: Notify = silent) -> Config:
    """Take the `model` keys from the loaded weights, except those that the user has changed."""
    if origin.architecture is None:
        return config
    ours, theirs = flatten(asdict(config.model)), _keys(origin.architecture)
    if origin.kind == "pretrained":
        del theirs["mtp_layers"]  # a layout may have more, which start fresh, or fewer
    elif origin.kind == "resume" and not (config.model.init_from or config.checkpoint.load):
        theirs = {key: theirs[key] for key in _DEPTH}
    defaults = flatten(asdict(ModelConfig()))
    differing = [key for key in theirs if ours.get(key) not in (defaults.get(key), theirs[key])]
    fixed = {key for key in theirs if _is_fixed(key, ours.get(key), config.typed)}
    # Config files that describe a different model, such as a preset, don't count as changes.
    alike = all(_is_rope(key) or key in _GROWING or key in fixed for key in differing)
    if alike and origin.kind != "resume":
        fixed |= {key for key in differing if key != "vocab_size" or ours[key] > theirs[key]}
    adopted = {key: value for key, value in theirs.items() if key not in fixed}
    if overruled := [
        f"model.{key}={theirs[key]} (not {ours[key]})" for key in differing if key in adopted
    ]:
        notify(f"{origin.name} sets {', '.join(overruled)}.")
    positions = origin.max_positions
    if "rope.kind" in fixed and ours["rope.kind"] != theirs["rope.kind"]:
        # The old scaling's parameters don't apply to the new kind.
        adopted |= {key: defaults[key] for key in adopted if key.startswith("rope.")}
        adopted |= {"rope.theta": theirs["rope.theta"]} if "rope.theta" in adopted else {}
        if ours["rope.kind"] in ("llama3", "yarn") and "rope.original_positions" in adopted:
            adopted["rope.original_positions"] = theirs["rope.original_positions"] or positions
    adopted["max_positions"] = config.model.max_positions or positions
    return with_keys(config, {f"model.{key}": value for key, value in adopted.items()})


def check_architecture(architecture: Architecture, origin: Origin, notify: Notify = silent) -> None:
    if origin.architecture is None:
        return
    ours, theirs = _keys(architecture), _keys(origin.architecture)
    ours.setdefault("lora.rank", 0)
    changed = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    free = ("mtp_layers",) if origin.kind == "pretrained" else ()
    allowed = [
        key
        for key in changed
        if _is_rope(key) or key in free or (key in _GROWING and ours[key] > theirs[key])
    ]
    resumes = origin.kind == "resume"
    if resumes and ours["lora.rank"] and "lora.rank" not in theirs:
        raise UserError(f"{origin.name} has no adapters\n{_way_out(origin, only_allowed=True)}")
    if refused := {key: ours[key] for key in changed if resumes or key not in allowed}:
        lines = differences(refused, theirs, "  model.{key} is {ours} here, and {theirs} there")
        raise UserError(
            "\n".join([f"the model differs from that of {origin.name}", *lines])
            + f"\n{_way_out(origin, only_allowed=changed == allowed)}"
        )
    if rope := [f"model.{key} {theirs[key]} -> {ours[key]}" for key in allowed if _is_rope(key)]:
        notify(f"RoPE differs from that of {origin.name}: {', '.join(rope)}.")
    if rows := ours["vocab_size"] - theirs["vocab_size"]:
        notify(f"The vocabulary gets {counted(rows, 'new row')}, near the mean of the others.")
    if layers := ours["mtp_layers"] - theirs["mtp_layers"]:
        has = f"has {theirs['mtp_layers'] or 'no'} multi-token layers"
        notify(f"{origin.name} {has}: {abs(layers)} {'start fresh' if layers > 0 else 'left out'}.")


def _way_out(origin: Origin, only_allowed: bool) -> str:
    if origin.kind != "resume":
        other = "checkpoint.load" if origin.kind == "checkpoint" else "model.init_from"
        return f"Give these keys its values, or choose another {other}."
    if only_allowed:
        return "To change these, give that folder as checkpoint.load to a new run.dir."
    return "To go on with its own settings, use `pipeloom resume` on it. Else choose a new run.dir."


def _is_fixed(key: str, value: Any, typed: frozenset[str]) -> bool:
    if key in _DEPTH or (key.startswith("options.") and "model.options" in typed):
        return value is not None
    return f"model.{key}" in typed


def _is_rope(key: str) -> bool:
    """Whether a key sets RoPE. That includes family options, such as Gemma's local theta."""
    return key.startswith(("rope.", "options.rope_")) and key != "options.rope_interleave"


def _keys(architecture: Architecture) -> dict[str, Any]:
    options = catalog_of(architecture).default_options(architecture) | architecture.options
    values = architecture.to_dict() | {"options": options}
    if not architecture.lora.rank:  # adapters may be added, and what is frozen may change
        del values["lora"], values["freeze"]
    return flatten(values)
