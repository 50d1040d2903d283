"""Gemma 3's text models: four norms per layer, GeGLU, and a window on five layers in six."""

from dataclasses import replace
from typing import Any, ClassVar

from conf.schema import RopeConfig
from model.architecture import Architecture
from model.blocks.attention import Attention, Rotary
from model.blocks.decoder import DecoderLayer
from model.blocks.mlp import GatedMlp
from model.blocks.norm import Norm
from model.blocks.vocabulary import Logits, Lookup
from model.families.family import Wrapper
from model.families.llama import FULL, SLIDING, Llama
from model.families.settings import Settings, Unsupported, read_rope, rope_settings

_SCALAR, LOCAL_THETA, CAP = (
    "query_pre_attn_scalar",  # scores are divided by its root; unset: head_dim
    "rope_local_base_freq",  # RoPE's theta in windowed layers; `model.rope` is for the others
    "final_logit_softcapping",
)


class Gemma3(Llama):
    name = "gemma3"
    classes: ClassVar = {"gemma3_text": "Gemma3ForCausalLM"}
    wrappers: ClassVar = {
        "gemma3": Wrapper(
            "gemma3_text",
            ("Gemma3ForConditionalGeneration",),
            prefix="language_model.model.",
            ignored=(CAP,),
        )
    }
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        _SCALAR: 256,
    }
    options: ClassVar[dict[str, Any]] = {_SCALAR: None, LOCAL_THETA: 10000.0, CAP: None}
    stand_ins = ()
    biases = ("attention_bias",)

    def embedding(self, model: Architecture) -> Lookup:
        return replace(super().embedding(model), scale=model.hidden_size**0.5)

    def layer(self, model: Architecture, number: int) -> DecoderLayer:
        return replace(super().layer(model, number), sandwich=True)

    def attention(self, model: Architecture, number: int) -> Attention:
        attention, options = super().attention(model, number), Settings(model.options)
        local = RopeConfig(theta=options.number(LOCAL_THETA, above=1))
        scalar = options.number(_SCALAR, model.head_dim)
        return replace(
            attention,
            rotary=Rotary(model.head_dim, local if attention.window else model.rope),
            scale=None if scalar == model.head_dim else scalar**-0.5,
            head_norm=replace(self.norm(model), width=model.head_dim),
        )

    def mlp(self, model: Architecture) -> GatedMlp:
        return replace(super().mlp(model), activation="gelu_tanh")

    def norm(self, model: Architecture) -> Norm:
        return replace(super().norm(model), zero_centered=True)

    def head(self, model: Architecture) -> Logits:
        return replace(super().head(model), cap=read_cap(Settings(model.options)))

    def usually_slides(self, number: int) -> bool:
        return number % 6 != 5

    def read(self, config: Settings) -> Architecture:
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("attn_logit_softcapping", None)
        config.require("use_bidirectional_attention", False)
        by_type = Settings(config.group("rope_parameters"))
        full = {"rope_theta": config.get("rope_theta", 1e6)}
        full |= by_type.group(FULL) | config.group("rope_scaling")
        local = {"rope_theta": config.get(LOCAL_THETA, 1e4)} | by_type.group(SLIDING)
        full_rope, local_theta = read_ropes(config, full, local)
        options = {_SCALAR: config.number(_SCALAR), LOCAL_THETA: local_theta, CAP: read_cap(config)}
        model = replace(self.read_shape(config, full_rope), options=options)
        period = config.count("sliding_window_pattern", 6)
        sliding = [number for number in range(model.num_layers) if (number + 1) % period]
        return self.read_windows(model, config, sliding)

    def write(self, model: Architecture) -> dict[str, Any]:
        options, rope = self.options | model.options, rope_settings(model.rope)
        scalar = options[_SCALAR] or model.head_dim
        if scalar % 1:
            raise Unsupported(f"needs a whole number as {_SCALAR}")
        local = {"rope_type": "default", "rope_theta": options[LOCAL_THETA]}
        return {
            **self.write_shape(model),
            "hidden_activation": "gelu_pytorch_tanh",
            "pad_token_id": None,  # transformers would assume 0, and not train that row
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": self.layer_types(model),
            **self._window_pattern(model),
            _SCALAR: int(scalar),
            CAP: read_cap(Settings(options)),
            LOCAL_THETA: options[LOCAL_THETA],
            **rope,
            "rope_parameters": {FULL: rope["rope_parameters"], SLIDING: local},
        }

    def _window_pattern(self, model: Architecture) -> dict[str, int]:
        """What readers that know no `layer_types` go by, if such a pattern gives the windows."""
        layers = range(model.num_layers)
        for period in (6, *range(1, model.num_layers + 2)):
            if all(bool(self.window(model, n)) == bool((n + 1) % period) for n in layers):
                return {"sliding_window_pattern": period}
        return {}


def read_ropes(
    config: Settings, full: dict[str, Any], local: dict[str, Any]
) -> tuple[RopeConfig, float]:
    """The RoPE of the layers without a window, and the theta of the others."""
    positions = config.count("max_position_embeddings")
    full_rope = read_rope(Settings(rope_parameters=full), positions)
    local_rope = read_rope(Settings(rope_parameters=local), positions)
    if local_rope.kind != "default":
        raise Unsupported(f"the RoPE of {SLIDING} is scaled")
    return full_rope, local_rope.theta


def read_cap(settings: Settings) -> float | None:
    return None if settings.get(CAP) is None else settings.number(CAP)
