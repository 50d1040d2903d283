"""From the `model` keys and the loaded weights to an architecture."""

import math
from dataclasses import asdict, fields
from typing import Any

from conf.schema import Config, ModelConfig, MoeConfig, MoeShape, RopeConfig, SetBy
from conf.values import check_limits, flatten, walk, with_keys
from model.assembled import Model, model_parameters, select_parameters
from model.balance import BIAS, Balance, moves_bias
from model.blocks.router import Router
from model.families import Catalog
from model.families.settings import group_problem
from model.layout import parse_layout
from parallel.planner.plan import LayoutChoice
from support.errors import UserError
from support.log import log
from support.text import counted, shown
from training.job.data import job_tokenizer
from training.job.origin import Origin, differences
from training.job.search import layout_word, searched

_DEPTH = ("num_layers", "mtp_layers")
_GROWING = ("vocab_size", "mtp_layers")
# The defaults for fresh weights. Those for a sigmoid router are DeepSeek-V3's.
_FRESH = {"softmax": Balance(1e-2), "sigmoid": Balance(1e-4, bias_rate=1e-3)}


def settle_model(config: Config, origin: Origin, catalog: Catalog) -> tuple[Config, LayoutChoice]:
    """Fill in the `model` keys, from the loaded weights and the layout, and check them."""
    config, layout = _read_layout(_adopt_architecture(config, origin), origin)
    check_limits(config)  # the weights and the layout bring values of their own
    vocab_size = config.model.vocab_size or job_tokenizer(config, origin).vocab_size
    if origin.adapter and not config.states("model.vocab_size"):  # it may have rows of new tokens
        vocab_size = max(vocab_size, max(config.model.lora.tokens or [0]) + 1)
    config = _complete_model(config, vocab_size, catalog)
    moe = config.model.moe
    if origin.kind == "fresh" and moe.experts and moe.top_k == 1 and moe.normalize:
        if config.source("model.moe.normalize") >= SetBy.FILE:
            raise UserError(
                "model.moe.normalize=true makes the one weight of model.moe.top_k=1 always 1, so "
                "the router would not learn\nSet it to false."
            )
        config = with_keys(config, {"model.moe.normalize": False})
    architecture = build_architecture(config.model, catalog)
    _check_against_weights(architecture, origin)
    select_parameters(architecture, config.optim.no_decay, "optim.no_decay")
    return _complete_balance(config, architecture, origin), layout


def _read_layout(config: Config, origin: Origin) -> tuple[Config, LayoutChoice]:
    """Parse parallel.layout, and settle the model's numbers of layers."""
    model, parallel = config.model, config.parallel
    if (word := layout_word(config)) in ("even", "auto"):
        layers = model.default_layers if model.num_layers is None else model.num_layers
        published = getattr(origin.architecture, "mtp_layers", 0) * (origin.kind == "pretrained")
        mtp_layers = published if model.mtp_layers is None else model.mtp_layers
        depth = {"model.num_layers": layers, "model.mtp_layers": mtp_layers}
        return with_keys(config, depth), "even" if word == "even" else "auto"
    is_open = {"pp", "layout"}.intersection(searched(config))
    pp = 1 if is_open else parallel.pp
    layout = parse_layout(parallel.layout, pp, model.num_layers, model.mtp_layers)
    each = len(layout.stages) // pp
    if not is_open and parallel.virtual_stages not in (None, each):
        raise UserError(
            f"parallel.virtual_stages={parallel.virtual_stages}, but parallel.layout gives each "
            f"rank {each}\nRemove parallel.virtual_stages, or set parallel.layout=even."
        )
    depth = {"model.num_layers": layout.num_layers, "model.mtp_layers": layout.mtp_layers}
    return with_keys(config, depth), layout


def _complete_model(config: Config, vocab_size: int, catalog: Catalog) -> Config:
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
        "model.num_kv_heads": model.num_kv_heads or model.num_heads,
        "model.head_dim": model.head_dim or model.hidden_size // model.num_heads,
        "model.sliding_layers": model.sliding_layers and sorted(set(model.sliding_layers)),
        "model.lora.alpha": model.lora.alpha or 2.0 * model.lora.rank or None,
        "model.options": defaults | model.options,
    }
    return with_keys(config, filled)


def build_architecture(model: ModelConfig, catalog: Catalog) -> Model:
    """Build and check the architecture. `model` must have been through `settle_model`."""
    architecture = _as_given(model, catalog)
    _check_heads(architecture)
    _check_rope(architecture.rope)
    _check_windows(architecture)
    _check_experts(architecture, model.moe)
    model_parameters(architecture)  # builds the specs, which refuse invalid settings
    return architecture


def _as_given(model: ModelConfig, catalog: Catalog) -> Model:
    values = {key: getattr(model, key) for key in Model.key_names()}
    values |= {"moe": _moe_shape(model.moe), "head": model.head or "tokens"}
    return Model(**values, catalog=catalog)


def _check_heads(model: Model) -> None:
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


def _check_windows(model: Model) -> None:
    if model.sliding_layers is None:
        return
    if model.sliding_window is None:
        raise UserError(
            "model.sliding_layers has no effect without a window\n"
            "Set model.sliding_window, or remove it."
        )
    _check_layer_numbers("model.sliding_layers", model.sliding_layers, model)


def _check_layer_numbers(key: str, numbers: list[int], model: Model) -> None:
    if beyond := [number for number in numbers if number >= model.num_layers]:
        raise UserError(
            f"{key} names layer {beyond[0]}, but there are {model.num_layers}\n"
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


def _adopt_architecture(config: Config, origin: Origin) -> Config:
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
        log.info(f"{origin.name} sets {', '.join(overruled)}.")
    positions = origin.max_positions
    if "rope.kind" in fixed and ours["rope.kind"] != theirs["rope.kind"]:
        # The old scaling's parameters don't apply to the new kind.
        adopted |= {key: defaults[key] for key in adopted if key.startswith("rope.")}
        adopted |= {"rope.theta": theirs["rope.theta"]} if "rope.theta" in adopted else {}
        if ours["rope.kind"] in ("llama3", "yarn") and "rope.original_positions" in adopted:
            adopted["rope.original_positions"] = theirs["rope.original_positions"] or positions
    adopted["max_positions"] = config.model.max_positions or positions
    return with_keys(config, {f"model.{key}": value for key, value in adopted.items()})


def _check_against_weights(architecture: Model, origin: Origin) -> None:
    if origin.architecture is None:
        return
    ours, theirs = _keys(architecture), _keys(origin.architecture)
    ours = {"lora.rank": 0, "quantize": None, **ours}
    if origin.kind == "resume":
        theirs.setdefault("quantize", None)
    changed = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    if origin.architecture.head == "score" and architecture.head != "score":
        raise UserError(f"{origin.name} is a reward model, with no head for tokens\nTake another.")
    free = ("mtp_layers",) if origin.kind == "pretrained" or architecture.head == "score" else ()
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
        log.info(f"RoPE differs from that of {origin.name}: {', '.join(rope)}.")
    if rows := ours["vocab_size"] - theirs["vocab_size"]:
        log.info(f"The vocabulary gets {counted(rows, 'new row')}, near the mean of the others.")
    if layers := ours["mtp_layers"] - theirs["mtp_layers"]:
        has = f"has {theirs['mtp_layers'] or 'no'} multi-token layers"
        log.info(
            f"{origin.name} {has}: {abs(layers)} {'start fresh' if layers > 0 else 'left out'}."
        )


def _way_out(origin: Origin, only_allowed: bool) -> str:
    if origin.kind != "resume":
        other = "checkpoint.load" if origin.kind == "checkpoint" else "model.init_from"
        return f"Give these keys its values, or choose another {other}."
    if only_allowed:
        return "To change these, give that folder as checkpoint.load to a new run.dir."
    return "To go on with its own settings, use `pipeloom resume` on it. Else choose a new run.dir."


def _is_fixed(key: str, value: Any, typed: set[str]) -> bool:
    """Whether the user has set a key, so that the loaded weights do not overrule it."""
    if key in _DEPTH or (key.startswith("options.") and "model.options" in typed):
        return value is not None
    return f"model.{key}" in typed


def _is_rope(key: str) -> bool:
    """Whether a key sets RoPE. That includes family options, such as Gemma's local theta."""
    return key.startswith(("rope.", "options.rope_")) and key != "options.rope_interleave"


def _keys(architecture: Model) -> dict[str, Any]:
    options = architecture.catalog.default_options(architecture) | architecture.options
    values = architecture.to_dict() | {"options": options}
    del values["head"]  # the objective chooses it
    if not architecture.quantize:  # a new run may quantize
        del values["quantize"]
        if not architecture.lora.rank:  # adapters may be added, and what is frozen may change
            del values["lora"], values["freeze"]
    return flatten(values)


def _moe_shape(moe: MoeConfig) -> MoeShape:
    return MoeShape(**{field.name: getattr(moe, field.name) for field in fields(MoeShape)})


def _check_experts(model: Model, keys: MoeConfig) -> None:
    moe = model.moe
    if not moe.experts:
        idle = [key for key, value, field in walk(keys) if value not in (field.default, 0)]
        fix = "Set model.moe.experts."
        if idle:
            raise UserError(f"model.moe.{idle[0]} has no effect without experts\n{fix}")
        if model.catalog.family(model).needs_experts:
            raise UserError(f"model.family={model.family} needs experts\n{fix}")
        return
    if moe.top_k > moe.experts:
        raise UserError(
            f"model.moe.top_k={moe.top_k} is more than model.moe.experts={moe.experts}\nLower it."
        )
    if problem := group_problem(moe):
        raise UserError(f"{problem}\nChange model.moe.groups or model.moe.top_groups.")
    _check_layer_numbers("model.moe.also_dense", moe.also_dense or [], model)
    if model.mlp or model.mlp_bias:
        key = "mlp" if model.mlp else "mlp_bias"
        raise UserError(f"model.{key} is not for experts\nRemove it, or set model.moe.experts=0.")


def _complete_balance(config: Config, model: Model, origin: Origin) -> Config:
    """Fill in the unset balancing keys.

    They keep a checkpoint's values, and are off for a pretrained model.
    """
    router = next((part for part in model.specs.parts if isinstance(part, Router)), None)
    if router is None:
        if model.moe.experts:
            log.info("model.moe.experts has no effect: all layers are dense.")
        return config
    given = {name: getattr(config.model.moe, name) for name in Balance._fields}
    usual = _FRESH[router.scoring]._asdict()
    names = [
        name.removesuffix(f".{BIAS}") for name in model_parameters(model) if name.endswith(BIAS)
    ]
    is_frozen = not any(moves_bias(model.tuning, name) for name in names)
    if is_frozen and given["bias_rate"] and "model.moe.bias_rate" in config.typed:
        log.info("model.moe.bias_rate has no effect: the routers are frozen.")
    if origin.state:
        usual = origin.state.config["model"]["moe"]
    elif origin.kind == "pretrained":
        usual = Balance()._asdict()
    filled = {name: usual[name] if value is None else value for name, value in given.items()}
    return with_keys(config, {f"model.moe.{name}": value for name, value in filled.items()})
