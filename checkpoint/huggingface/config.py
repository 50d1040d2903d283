"""Between a Hugging Face config.json and an Architecture."""

from dataclasses import dataclass
from typing import Any

from checkpoint.huggingface.repository import CONFIG, Repository
from model.architecture import Architecture
from model.families.rope import read_rope, rope_settings
from model.families.settings import Settings, Unsupported

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# What transformers assumes for keys that a file leaves out.
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}
_MAX_LAYERS = 100_000  # as many as a layout can hold


@dataclass(frozen=True)
class Pretrained:
    architecture: Architecture
    max_positions: int
    notices: tuple[str, ...] = ()


def read_pretrained(name_or_folder: str, seq_len: int | None = None) -> Pretrained:
    """Fetches config.json only. `seq_len`, or else the model's context, must fit any window."""
    repository = Repository(str(name_or_folder))
    document = repository.json(CONFIG)
    if document is None:
        raise repository.error(
            f"it has no {CONFIG}",
            "Give a Hugging Face model. To start from a Pipeloom checkpoint, set checkpoint.load.",
        )
    try:
        return _parse(document, seq_len)
    except Unsupported as error:
        raise repository.error(
            f"in its {CONFIG}, {error}",
            "Choose another model, or change that setting in a local copy of this one.",
        ) from error


def published_config(architecture: Architecture, max_positions: int) -> dict[str, Any]:
    family = architecture.family
    if family == "llama" and architecture.hidden_size % architecture.num_heads:
        family = "mistral"  # the same function, in a class that allows such heads
    return {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.ffn_size,
        "num_hidden_layers": architecture.num_layers,
        "num_attention_heads": architecture.num_heads,
        "num_key_value_heads": architecture.num_kv_heads,
        "head_dim": architecture.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": architecture.norm_eps,
        "tie_word_embeddings": architecture.tie_embeddings,
        "max_position_embeddings": max_positions,
        **({} if family == "llama" else {"sliding_window": None}),
        **rope_settings(architecture.rope),
    }


def _parse(document: dict[str, Any], seq_len: int | None) -> Pretrained:
    family = document.get("model_type")
    if family not in list(_CLASSES):
        raise Unsupported(f"model_type is {family!r}; supported are {', '.join(_CLASSES)}")
    config = Settings({**_DEFAULTS[family], **document})
    _refuse_other_functions(config, family)
    max_positions = config.count("max_position_embeddings")
    architecture = _architecture(config, family, max_positions)
    window = _sliding_window(config, architecture)
    if window is None:
        return Pretrained(architecture, max_positions)
    if window < (seq_len or max_positions):
        raise Unsupported(
            f"sliding_window is {window}, and Pipeloom has no sliding window: it computes the "
            f"same only up to train.seq_len={window}"
        )
    notice = (
        f"The model's sliding_window of {window} has no effect at this length. "
        f"An export will have no window, and a context of {window}."
    )
    notices = (notice,) if window < max_positions else ()
    return Pretrained(architecture, min(window, max_positions), notices)


def _refuse_other_functions(config: Settings, family: str) -> None:
    # The first Llama conversions spell the class in another letter case.
    if str(config.get("architectures")).lower() != str([_CLASSES[family]]).lower():
        config.require("architectures", [_CLASSES[family]])
    config.require("hidden_act", "silu", "swish")
    config.require("attention_dropout", 0)
    config.require("is_causal", True)
    if family in ("llama", "qwen3"):  # the other classes ignore these keys
        config.require("attention_bias", False)
    if family == "llama":
        config.require("mlp_bias", False)
    for key in ("quantization_config", "per_layer_config"):
        if config.get(key):
            raise Unsupported(f"{key} is set, which Pipeloom does not support")


def _architecture(config: Settings, family: str, max_positions: int) -> Architecture:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    architecture = Architecture(
        family=family,
        num_layers=config.count("num_hidden_layers", minimum=0),
        hidden_size=hidden,
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", heads),
        head_dim=config.count("head_dim", hidden // heads),
        ffn_size=config.count("intermediate_size"),
        vocab_size=config.count("vocab_size"),
        tie_embeddings=config.flag("tie_word_embeddings"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, max_positions),
    )
    if architecture.num_layers > _MAX_LAYERS:
        raise Unsupported(f"num_hidden_layers is over the limit of {_MAX_LAYERS:,}")
    if heads % architecture.num_kv_heads:
        raise Unsupported("num_key_value_heads does not divide num_attention_heads")
    if architecture.head_dim % 2:
        raise Unsupported("head_dim is odd, and RoPE turns pairs")
    return architecture


def _sliding_window(config: Settings, architecture: Architecture) -> int | None:
    """The window, if any layer has one."""
    kinds = config.get("layer_types")
    known = ("full_attention", "sliding_attention")
    if kinds is not None and not (isinstance(kinds, list) and all(kind in known for kind in kinds)):
        raise Unsupported(f"layer_types may hold only {' and '.join(known)}")
    if architecture.family == "llama" or config["sliding_window"] is None:
        return None
    if architecture.family != "mistral":
        if not config.flag("use_sliding_window"):
            return None
        first = config.count("max_window_layers", minimum=0)
        if not ("sliding_attention" in kinds if kinds else first < architecture.num_layers):
            return None
    return config.count("sliding_window")
