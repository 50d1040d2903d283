"""What trains beside LoRA's adapters, and the checks of `model.lora`, `freeze` and `quantize`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from conf.schema import Config
from model.assembled import Model, model_parameters
from model.parameters import EMBEDDING, HEAD, parameters_in
from support.errors import UserError
from support.log import log
from support.text import shown
from training.job.data import job_tokenizer
from training.job.origin import Origin

if TYPE_CHECKING:
    from data.corpus import Corpus


def lora_defaults(config: Config, origin: Origin, corpus: "Corpus | None") -> dict[str, Any]:
    """The unset keys that make weights train which the origin never learnt: adapters cannot.

    The rows are examined only if `origin.folder` is set, so that a plan needs no weights.
    """
    model, loaded = config.model, origin.architecture
    if not model.lora.rank or loaded is None:
        return {}
    tokens = {*(loaded.lora.tokens or ()), *_new_tokens(config, origin)}
    # Loaded adapters go on with the rows that they were trained with.
    if corpus and origin.folder and not loaded.lora.rank and model.lora.tokens is None:
        from training.job.unlearnt import unlearnt_tokens  # it imports torch

        tokens |= unlearnt_tokens(config, origin, corpus)
    fresh_layers = max((model.mtp_layers or 0) - loaded.mtp_layers, 0)
    values = {
        "tokens": sorted(tokens),
        "full_mtp_layers": (loaded.lora.full_mtp_layers or 0) + fresh_layers,
    }
    return {
        f"model.lora.{key}": value
        for key, value in values.items()
        if value and getattr(model.lora, key) in (None, getattr(loaded.lora, key))
    }


def _new_tokens(config: Config, origin: Origin) -> range:
    """The ids that the loaded weights have no row for. Rows past the tokenizer's are padding."""
    assert origin.architecture
    loaded, rows = origin.architecture.vocab_size, config.model.vocab_size or 0
    return range(
        loaded, min(rows, job_tokenizer(config, origin).vocab_size) if rows > loaded else 0
    )


def check_tuning(config: Config, model: Model, origin: Origin) -> None:
    given = [key for key, value in asdict(model.lora).items() if value]
    if given and not model.lora.rank:
        raise UserError(f"model.lora.{given[0]} has no effect without LoRA\nSet model.lora.rank.")
    if (last := max(model.tuning.tokens, default=0)) >= model.vocab_size:
        raise UserError(
            f"model.lora.tokens has {last}, but the ids end at {model.vocab_size - 1}\nRemove it."
        )
    if (model.lora.full_mtp_layers or 0) > model.mtp_layers:
        raise UserError(
            f"model.lora.full_mtp_layers is more than the model's {model.mtp_layers}\nLower it."
        )
    if model.quantize and not model.tuning.quantized:
        raise UserError(
            "model.quantize has no effect, as no layer's matrix is frozen\nSet model.lora.rank."
        )
    if model.quantize and config.train.precision == "fp8":
        raise UserError(
            "train.precision=fp8 would round the weights of model.quantize a second time\n"
            "Set train.precision=bf16."
        )
    if not model.tuning.frozen:
        return
    table = model_parameters(model)
    if not (trained := sum(spec.numel() for spec in table.values() if spec.spread.trains)):
        raise UserError("model.freeze leaves nothing to train\nFreeze less.")
    total = sum(parameters_in(spec.numel(), spec.role) for spec in table.values())
    log.info(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).")
    if origin.architecture:
        _check_adapters_begin_a_run(config, origin.architecture, origin)
        _check_fresh_weights_train(model, origin.architecture, _new_tokens(config, origin))
    else:
        log.info("No weights are loaded, so the frozen ones keep their random start.")


def _check_adapters_begin_a_run(config: Config, loaded: Model, origin: Origin) -> None:
    if config.model.lora.rank and not loaded.lora.rank and origin.goes_on_from(config):
        raise UserError(
            f"{shown(origin.name)} has no adapters, and new ones would go on with its step count "
            "and learning rate\nSet checkpoint.weights_only=true."
        )


def _check_fresh_weights_train(model: Model, loaded: Model, new_tokens: range) -> None:
    tuning = model.tuning
    if fresh := sorted(tuning.frozen - model_parameters(loaded.untuned).keys()):
        raise UserError(
            f"{fresh[0]} starts fresh, and would be frozen at its random values\n"
            "Make model.freeze leave it out, and leave model.lora.full_mtp_layers unset."
        )
    for name in sorted(tuning.frozen & {EMBEDDING, HEAD}):
        if frozen := set(new_tokens).difference(
            tuning.tokens if name in tuning.with_tokens else ()
        ):
            raise UserError(
                f"token {min(frozen)} is new, and its row in {name} would be frozen untrained\n"
                "Make model.freeze leave that matrix out, and leave model.lora.tokens unset."
            )
