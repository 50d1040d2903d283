"""The defaults for each kind of job, and what follows from a run's length.

docs/configuration.md has them as a table. A new kind of job adds its values in `job_defaults`.
"""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from conf.schema import Config, OptimConfig, SetBy, TrainConfig
from conf.values import flatten, with_keys
from model.objectives.objective import Objective
from support.errors import UserError
from support.log import log
from support.text import counted, shown
from training.job.origin import Origin

if TYPE_CHECKING:
    from data.corpus import Corpus

_TUNING = {"optim.weight_decay": 0.0, "optim.betas": [0.9, 0.999]}
_RATE_TIMES_WIDTH = 3e-4 * 4096  # Llama 3's rates: 3e-4 at a width of 4,096, and 1.5e-4 at 8,192
_TOY_WIDTH = 512  # a narrower fresh model is a trial, and keeps the schema's defaults
_SHORTEST_ROW, _TEXT_ROW = 128, 2048
_NO_CONTEXT = 32768  # bounds the conversations of a model that states no context
_FEWEST_ROWS, _MOST_CHAT_ROWS, _MOST_TEXT_ROWS = 8, 64, 512  # in a step
_FEWEST_STEPS, _ENOUGH_STEPS = 16, 1000  # in an epoch
_LENGTHS = ("train.steps", "train.epochs", "train.tokens")
_SHOWN = (
    *("optim.lr", "optim.warmup_steps", "train.epochs", "train.steps", "train.seq_len"),
    *("train.global_batch_size", "train.micro_batch_size", "train.eval_every"),
    *("data.mask_documents", "parallel.recompute"),
)


def is_tuning(config: Config) -> bool:
    """Whether the run began from trained weights."""
    model, checkpoint = config.model, config.checkpoint
    return bool(model.init_from or checkpoint.weights_only or (model.lora.rank and checkpoint.load))


def is_toy(config: Config) -> bool:
    return config.model.hidden_size < _TOY_WIDTH and not is_tuning(config)


def without_general_presets(config: Config, origin: Origin) -> Config:
    """A preset's tuning rate must not overrule LoRA's, nor its empty data a resumed run's."""
    adapts = config.model.lora.rank or (origin.architecture and origin.architecture.lora.rank)
    general = {
        "optim.lr": adapts and config.optim.lr == Objective.tuning_rates[0],  # of optim=finetune
        "data.sources": origin.kind == "resume" and not config.data.sources,
    }
    keys = [key for key in general if general[key] and config.source(key) == SetBy.PRESET]
    return config.attributed(dict.fromkeys(keys, SetBy.SCHEMA))


def depends_on_data(config: Config) -> bool:
    """Whether a setting follows from the size of the data, even if that is plain text."""
    length = _given_length(config)
    is_given = (
        length and config.states("train.seq_len") and config.states("train.global_batch_size")
    )
    return length == "train.epochs" or bool(
        config.data.sources and not (is_toy(config) or is_given)
    )


def row_lengths(config: Config, origin: Origin, chat: bool) -> tuple[int, int] | None:
    """The bounds within which the data chooses train.seq_len. None if it does not."""
    if config.states("train.seq_len") or (is_toy(config) and not chat):
        return None
    most = config.model.max_positions or _NO_CONTEXT
    published = config.model.init_from or (
        origin.state and origin.state.config["model"]["init_from"]
    )
    if not chat:
        most = min(most, _TEXT_ROW)
    elif not (published or config.states("model.max_positions")):
        most = max(most, _NO_CONTEXT)  # its max_positions is only the length that it has seen
    return min(_SHORTEST_ROW, most), most


def text_length(config: Config, origin: Origin, tokens: int) -> int:
    """Small data gets short rows, so that it lasts some steps. `tokens` is 0 if it is unknown."""
    least, seq_len = row_lengths(config, origin, chat=False) or (config.train.seq_len,) * 2
    while 0 < tokens < _FEWEST_STEPS * _FEWEST_ROWS * seq_len and seq_len // 2 >= least:
        seq_len //= 2
    return seq_len


def job_defaults(
    config: Config, origin: Origin, corpus: "Corpus | None", objective: Objective
) -> dict[str, Any]:
    return (
        _optimizer(config, objective) | _batch(config, origin, corpus) | _for_data(config, corpus)
    )


def _optimizer(config: Config, objective: Objective) -> dict[str, Any]:
    if config.model.lora.rank or is_tuning(config):
        return _TUNING | {"optim.lr": objective.tuning_rates[bool(config.model.lora.rank)]}
    rate = min(OptimConfig.lr, _RATE_TIMES_WIDTH / config.model.hidden_size)
    return {} if is_toy(config) else {"optim.lr": float(f"{rate:.2g}")}


def _batch(config: Config, origin: Origin, corpus: "Corpus | None") -> dict[str, Any]:
    """Large data gets more rows a step."""
    parts = (corpus.training or corpus.validation) if corpus else ()
    packed = any(part.packing for part in parts)
    if is_toy(config) and not packed:
        rows = config.train.global_batch_size
        return {"train.micro_batch_size": math.gcd(TrainConfig.micro_batch_size, rows)}
    tokens = corpus.training_tokens if corpus and (config.data.sources or packed) else 0
    seq_len = corpus.seq_len if corpus else text_length(config, origin, 0)
    rows = _FEWEST_ROWS if tokens or packed else TrainConfig.global_batch_size
    most = _MOST_CHAT_ROWS if packed else _MOST_TEXT_ROWS
    while rows < most and tokens >= _ENOUGH_STEPS * 2 * rows * seq_len:
        rows *= 2
    return {"train.seq_len": seq_len, "train.global_batch_size": rows, "train.micro_batch_size": 1}


def _for_data(config: Config, corpus: "Corpus | None") -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if corpus and config.data.sources and not is_toy(config):
        keys["train.epochs"] = 1.0
    if corpus and corpus.scored_share < 1:
        keys["parallel.scored_share"] = float(f"{corpus.scored_share:.2g}")
    return keys


def describe_defaults(config: Config) -> list[str]:
    """A line with the main settings that nobody gave."""
    values = flatten(asdict(config))
    given = {key for key in _SHOWN if config.states(key)}
    if config.train.epochs or config.train.tokens:
        given.discard("train.steps")
    words = [
        f"{key}={f'{value:g}' if isinstance(value, float) else str(value).lower()}"
        for key in _SHOWN
        if key not in given and (value := values[key]) and value != "none"
    ]
    kind = "tuning" if is_tuning(config) else "fresh weights"
    kind = "LoRA" if config.model.lora.rank else kind
    if config.objective.kind != "lm":
        kind += f" by objective.kind={config.objective.kind}"
    return [f"Defaults for {kind}: {' '.join(words)}"] if words else []


def describe_passes(config: Config, origin: Origin, corpus: "Corpus") -> list[str]:
    train, state = config.train, origin.goes_on_from(config)
    if (steps := train.steps - (state.step if state else 0)) <= 0:
        return []
    epochs = corpus.epochs_in(steps * train.global_batch_size * train.seq_len)
    most = sorted(epochs, key=epochs.__getitem__, reverse=True)[:5]
    passes = [
        f"{shown(label)} {n:{'.1f' if n >= 0.1 else '.1g'}} times"
        for label, n in epochs.items()
        if label in most
    ]
    more = f", and {len(epochs) - 5} more sources less often" if len(epochs) > 5 else ""
    return [f"Passes in the {counted(steps, 'step')} to come: {', '.join(passes)}{more}"]


def length_key(config: Config) -> str:
    """The key that says how long the run is."""
    return _given_length(config) or "train.steps"


def _given_length(config: Config) -> str | None:
    """The one from the highest source. A saved config has the steps that the others amount to."""
    values = flatten(asdict(config.train), "train.")
    given = [key for key in _LENGTHS if values[key] and config.source(key)]
    highest = max(map(config.source, given), default=None)
    given = [key for key in given if config.source(key) == highest]
    if len(given) > 1 and highest != SetBy.COMMAND:
        given = [key for key in given if key != "train.steps"]
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} both say how long the run is\nRemove one.")
    return given[0] if given else None


def _with_one_length(config: Config) -> Config:
    return with_keys(config, {key: None for key in _LENGTHS[1:] if key != length_key(config)})


def complete_schedule(config: Config, origin: Origin, corpus: "Corpus | None") -> Config:
    """Fill in the steps, and what follows from them: the rate's schedule and the validations."""
    config = _with_one_length(config)
    train, optim, state = config.train, config.optim, origin.goes_on_from(config)
    saved = state.config["optim"] if state else {}
    _check_optim(config, saved)
    done, steps = state.step if state else 0, train.steps
    left = None
    if train.tokens:
        left = train.tokens - (state.tokens if state else 0)
    elif train.epochs and corpus and corpus.training:
        left = train.epochs * corpus.training_tokens - corpus.tokens_read(origin.data_state(config))
    if left is not None:
        steps = max(done + math.ceil(left / (train.global_batch_size * train.seq_len)), 1)
    if (
        steps != train.steps
        and config.source("train.steps") == config.source(length_key(config)) == SetBy.FILE
    ):
        log.info(f"train.steps={train.steps} has no effect: {length_key(config)} makes it {steps}.")
    # A resumed run keeps its warm-up. Otherwise, lengthening the run could put it back in warm-up.
    warmup = optim.warmup_steps
    warmup = saved.get("warmup_steps", steps // 10) if warmup is None else warmup
    filled: dict[str, Any] = {
        "train.steps": steps,
        "optim.min_lr": optim.lr / 10 if optim.min_lr is None else optim.min_lr,
        "optim.warmup_steps": warmup,
    }
    if not (is_toy(config) or config.states("train.eval_every")):
        filled["train.eval_every"] = min(max(math.ceil(steps / 5), 10), 1000)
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


def _check_optim(config: Config, saved: dict[str, Any]) -> None:
    optim = config.optim
    if optim.min_lr is not None and optim.min_lr > optim.lr:
        raise UserError(f"optim.min_lr={optim.min_lr} is above optim.lr={optim.lr}\nLower it.")
    if len(optim.betas) != 2:
        raise UserError(f"optim.betas is {optim.betas}\nGive two numbers, such as [0.9,0.95].")
    idle = {
        "decay_steps": optim.decay_steps and optim.decay_style == "constant",
        "wsd_shape": "optim.wsd_shape" in config.typed and optim.decay_style != "wsd",
    }
    if key := next(filter(idle.get, idle), None):
        unset = "set optim.decay_steps=null" if key == "decay_steps" else f"remove optim.{key}"
        raise UserError(
            f"optim.{key} has no effect with optim.decay_style={optim.decay_style}\n"
            f"Set optim.decay_style=wsd, or {unset}."
        )
    # wsd counts decay_steps back from the end, and the other styles on from the warm-up.
    is_inherited = config.source("optim.decay_style") > config.source("optim.decay_steps")
    if (
        is_inherited
        and optim.decay_steps
        and optim.decay_style not in ("wsd", saved.get("decay_style"))
    ):
        raise UserError(
            f"the config's optim.decay_steps={optim.decay_steps} may be meant for another style "
            f"than {optim.decay_style}\nRepeat it, or set it to null to decay up to the last step."
        )
