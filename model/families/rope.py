"""RoPE settings in transformers' spellings, before and since its version 5."""

import math
from typing import Any

from conf.schema import RopeConfig
from model.families.settings import Settings, Unsupported

_ORIGINAL = "original_max_position_embeddings"
# The numbers that each kind reads, under the same names in both projects.
_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow"),
}


def rope_group(config: Settings) -> Settings:
    """The RoPE settings. If several spellings are present, the same wins as in transformers."""
    group = config.group("rope_scaling") or config.group("rope_parameters")
    if nested := [key for key, value in group.items() if isinstance(value, dict)]:
        raise Unsupported(f"rope_parameters differ by layer type ({', '.join(nested)})")
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return Settings({**outer, **group})


def read_rope(config: Settings, max_positions: int, partial: bool = False) -> RopeConfig:
    """With `partial`, the family rotates only a part of each head and reads that share itself."""
    settings = rope_group(config)
    if not partial:
        settings.require("partial_rotary_factor", 1)
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in list(_NUMBERS):
        raise Unsupported(f"rope_type is {kind!r}; supported are {', '.join(_NUMBERS)}")

    rope = RopeConfig(kind=kind, theta=settings.number("rope_theta", 10000.0, above=1))
    if kind in ("llama3", "yarn"):
        rope.original_positions = config.count(_ORIGINAL, settings.count(_ORIGINAL, max_positions))
        if kind == "yarn":
            stretch = max_positions / rope.original_positions
            defaults = {"factor": stretch, "beta_fast": rope.beta_fast, "beta_slow": rope.beta_slow}
            settings.update({key: settings.get(key) or value for key, value in defaults.items()})
            rope.truncate = settings.flag("truncate", True)
            rope.attention_factor = _attention_factor(settings)
    for key in _NUMBERS[kind]:
        setattr(rope, key, settings.number(key))
    if rope.high_freq_factor <= rope.low_freq_factor:
        raise Unsupported("high_freq_factor is not above low_freq_factor")
    return rope


def rope_settings(rope: RopeConfig) -> dict[str, Any]:
    """Write both spellings, so that old and new versions of transformers compute the same."""
    scaling = {"rope_type": rope.kind, **{key: getattr(rope, key) for key in _NUMBERS[rope.kind]}}
    if rope.kind in ("llama3", "yarn"):
        scaling[_ORIGINAL] = rope.original_positions
    if rope.kind == "yarn" and rope.attention_factor is not None:
        scaling["attention_factor"] = rope.attention_factor
    if rope.kind == "yarn" and not rope.truncate:
        scaling["truncate"] = False
    return {
        "rope_theta": rope.theta,
        **({} if rope.kind == "default" else {"rope_scaling": scaling}),
        "rope_parameters": {**scaling, "rope_theta": rope.theta},
    }


def yarn_growth(factor: float) -> float:
    """YaRN scales attention by 1 plus a multiple of this."""
    return 0.1 * math.log(max(factor, 1))


def _attention_factor(settings: Settings) -> float | None:
    if settings.get("attention_factor") is not None:
        return settings.number("attention_factor")
    if not (settings.get("mscale") and settings.get("mscale_all_dim")):
        return None
    growth = yarn_growth(settings.number("factor"))
    return (1 + growth * settings.number("mscale")) / (
        1 + growth * settings.number("mscale_all_dim")
    )
