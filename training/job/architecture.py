"""From the `model` keys to an architecture."""

import math

from conf.errors import UserError
from conf.limits import walk
from conf.messages import shown
from conf.schema import Config, ModelConfig, RopeConfig
from conf.values import with_keys
from model.architecture import Architecture
from model.families import Catalog
from model.parameters import model_parameters
from training.job.experts import check_experts, shape_of


def complete_model(config: Config, vocab_size: int, catalog: Catalog) -> Config:
    """Fills the keys that follow from others. The depth must be set by now."""
    model = config.model
    if model.head_dim is None and model.hidden_size % model.num_heads:
        raise UserError(
            f"model.num_heads={model.num_heads} does not divide "
            f"model.hidden_size={model.hidden_size}\nChange one of them, or set model.head_dim."
        )
    defaults = catalog.default_options(_as_given(model, catalog))
    if unknown := [name for name in model.options if name not in defaults]:
        known = f"Choose from {', '.join(defaults)}" if defaults else "Remove it"
        raise UserError(
            f"model.options.{shown(unknown[0])} is no option of model.family={model.family} or of "
            f"its parts\n{known}."
        )
    filled = {
        "model.vocab_size": vocab_size,
        "model.max_positions": max(model.max_positions or 0, config.train.seq_len),
        "model.num_kv_heads": model.num_kv_heads or model.num_heads,
        "model.head_dim": model.head_dim or model.hidden_size // model.num_heads,
        "model.sliding_layers": model.sliding_layers and sorted(set(model.sliding_layers)),
        "model.lora.alpha": model.lora.alpha or 2.0 * model.lora.rank or None,
        "model.options": defaults | model.options,
    }
    return with_keys(config, filled)


def build_architecture(model: ModelConfig, catalog: Catalog | None = None) -> Architecture:
    """Build and check the architecture. `model` must have been through `complete_model`."""
    architecture = _as_given(model, catalog)
    _check_heads(architecture)
    _check_rope(architecture.rope)
    _check_windows(architecture)
    check_experts(architecture, model.moe)
    model_parameters(architecture)  # builds the specs, which refuse invalid settings
    return architecture


def _as_given(model: ModelConfig, catalog: Catalog | None) -> Architecture:
    values = {key: getattr(model, key) for key in Architecture.key_names()}
    values["moe"] = shape_of(model.moe)
    return Architecture(**values, catalog=catalog)


def _check_heads(model: Architecture) -> None:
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


def _check_windows(model: Architecture) -> None:
    if model.sliding_layers is None:
        return
    if model.sliding_window is None:
        raise UserError(
            "model.sliding_layers has no effect without a window\n"
            "Set model.sliding_window, or remove it."
        )
    if beyond := [number for number in model.sliding_layers if number >= model.num_layers]:
        raise UserError(
            f"model.sliding_layers names layer {beyond[0]}, but there are {model.num_layers}\n"
            "Count the layers from 0."
        )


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
