"""Settles a run's length, and the keys of its learning rate that follow from that."""

import math
from typing import Any

from conf.errors import UserError
from conf.schema import Config, TrainConfig
from conf.values import with_keys
from training.job.origin import Origin

_LENGTHS = ("steps", "epochs", "tokens")


def is_untouched(config: Config, name: str) -> bool:
    """Whether this key of `train` has its default, and not because that value was given."""
    is_default = getattr(config.train, name) == getattr(TrainConfig, name)
    return is_default and not config.states(f"train.{name}") and "train" not in config.typed


def length_key(config: Config) -> str:
    """The key that says how long the run is."""
    return f"train.{next(name for name in _LENGTHS[::-1] if getattr(config.train, name))}"


def choose_length(config: Config) -> Config:
    """Choose among train.steps, epochs and tokens. A typed one overrules the config files."""
    values = {name: getattr(config.train, name) for name in _LENGTHS}
    typed = [name for name in _LENGTHS if values[name] and f"train.{name}" in config.typed]
    given = typed or [name for name in _LENGTHS[1:] if values[name]]
    if len(given) > 1:
        raise UserError(
            f"train.{given[0]} and train.{given[1]} both say how long the run is\nRemove one."
        )
    return with_keys(config, {f"train.{name}": None for name in _LENGTHS[1:] if name not in given})


def complete_recipe(config: Config, origin: Origin, per_epoch: int = 0, read: int = 0) -> Config:
    """Fill in the steps and the learning-rate schedule.

    The sources have `per_epoch` tokens, and the run has `read` tokens of them so far.
    """
    _check(config)
    train, optim, state = config.train, config.optim, origin.goes_on_from(config)
    done, steps = state.step if state else 0, train.steps
    if tokens := train.tokens or (train.epochs or 0) * per_epoch:
        left = tokens - (state.tokens if state and train.tokens else read)
        steps = max(done + math.ceil(left / (train.global_batch_size * train.seq_len)), 1)
    # A resumed run keeps its warm-up. Otherwise, lengthening the run could put it back in warm-up.
    saved = state.config["optim"] if state else {}
    warmup = optim.warmup_steps
    warmup = saved.get("warmup_steps", steps // 10) if warmup is None else warmup
    filled: dict[str, Any] = {
        "train.steps": steps,
        "optim.min_lr": optim.lr / 10 if optim.min_lr is None else optim.min_lr,
        "optim.warmup_steps": warmup,
    }
    if optim.decay_style == "wsd":
        unchanged = (
            state and saved["decay_style"] == "wsd" and state.config["train"]["steps"] == steps
        )
        usual = saved["decay_steps"] if unchanged else max(min(steps // 10, steps - done), 1)
        decay = filled["optim.decay_steps"] = optim.decay_steps or usual
        if warmup + decay > steps:
            raise UserError(
                f"optim.warmup_steps={warmup} and optim.decay_steps={decay} are more than the "
                f"run's {steps} steps\nShorten one of them, or make the run longer."
            )
    return with_keys(config, filled)


def _check(config: Config) -> None:
    optim = config.optim
    if optim.min_lr is not None and optim.min_lr > optim.lr:
        raise UserError(f"optim.min_lr={optim.min_lr} is above optim.lr={optim.lr}\nLower it.")
    if len(optim.betas) != 2:
        raise UserError(f"optim.betas is {optim.betas}\nGive two numbers, such as [0.9,0.95].")
    idle = {
        "decay_steps": optim.decay_steps and optim.decay_style == "constant",
        "wsd_shape": "optim.wsd_shape" in config.typed and optim.decay_style != "wsd",
    }
    for key in filter(idle.get, idle):
        unset = "set optim.decay_steps=null" if key == "decay_steps" else f"remove optim.{key}"
        raise UserError(
            f"optim.{key} has no effect with optim.decay_style={optim.decay_style}\n"
            f"Set optim.decay_style=wsd, or {unset}."
        )


def decay_notices(config: Config) -> list[str]:
    """A file's decay_steps may be meant for another style, as those of a saved WSD run are."""
    optim, typed = config.optim, config.typed
    is_inherited = "optim.decay_style" in typed and "optim.decay_steps" not in typed
    if not (is_inherited and optim.decay_steps and optim.decay_style != "wsd"):
        return []
    return [
        f"With the config's optim.decay_steps={optim.decay_steps}, the rate is at its lowest that "
        "many steps after the warm-up. Set it to null to decay up to the last step."
    ]
