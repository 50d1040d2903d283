"""Gemma 4, dense and with experts.

Unlike in Gemma 3, norms scale by their weight, scores are not scaled, and values are normed. The
layers without a window have wider heads, and RoPE turns only a share of their pairs.
"""

from dataclasses import replace
from typing import Any, ClassVar

from conf.schema import RopeConfig
from model.architecture import Architecture
from model.blocks.attention import Attention, Rotary
from model.blocks.decoder import DecoderLayer
from model.blocks.dense_and_experts import DenseAndExperts
from model.blocks.experts import Mixture
from model.blocks.norm import Norm
from model.families.family import Wrapper
from model.families.gemma3 import CAP, LOCAL_THETA, Gemma3, read_cap, read_ropes
from model.families.llama import FULL, SLIDING
from model.families.settings import Settings, Unsupported, expert_width, read_experts, rope_settings
from support.errors import UserError

_SHARE, _KEYS_ARE_VALUES = "partial_rotary_factor", "attention_k_eq_v"
_HEAD_DIM, _KV_HEADS = "global_head_dim", "num_global_key_value_heads"
_UNIFIED = "gemma4_unified_text"
_SMALL_MODELS = {
    "num_kv_shared_layers": "share keys across layers",
    "hidden_size_per_layer_input": "have an embedding for each layer",
}
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, _SHARE: 0.25},
}
# In a layer with experts: our names inside `mlp`, and the published ones inside the layer.
_BESIDE_EXPERTS = {
    "dense.": "mlp.",
    "dense_norm.": "pre_feedforward_layernorm.",
    "dense_output_norm.": "post_feedforward_layernorm_1.",
    "experts.": "experts.",
    "experts_norm.": "pre_feedforward_layernorm_2.",
    "experts_output_norm.": "post_feedforward_layernorm_2.",
    "gate.": "router.proj.",
    "router_norm.weight": "router.scale",
    "expert_scales": "router.per_expert_scale",
}


class Gemma4(Gemma3):
    name = "gemma4"
    classes: ClassVar = {"gemma4_text": "Gemma4ForCausalLM", _UNIFIED: "Gemma4UnifiedForCausalLM"}
    wrappers: ClassVar = {
        "gemma4": Wrapper("gemma4_text", ("Gemma4ForConditionalGeneration",), needs_pad_id=True),
        "gemma4_unified": Wrapper(
            _UNIFIED, ("Gemma4UnifiedForConditionalGeneration",), needs_pad_id=True
        ),
    }
    defaults: ClassVar = {
        **Gemma3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    variants: ClassVar = {
        _UNIFIED: {
            "max_position_embeddings": 262144,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        }
    }
    # All but the first two are for the layers without a window. Unset, those have the key heads of
    # the others, at twice the width.
    options: ClassVar = {
        CAP: None,
        LOCAL_THETA: 10000.0,
        _SHARE: 0.25,
        _HEAD_DIM: None,
        _KV_HEADS: None,
        _KEYS_ARE_VALUES: False,
    }
    heads_divide_hidden = False
    publishes_fused_experts = True

    def layer(self, model: Architecture, number: int) -> DecoderLayer:
        layer = replace(super().layer(model, number), has_scalar=True)
        if not isinstance(layer.mlp, Mixture):
            return layer
        if model.moe.shared_ffn_size:
            raise UserError(
                "in Gemma 4, the dense MLP is the shared expert\n"
                "Remove model.moe.shared_ffn_size, and set its width with model.ffn_size."
            )
        router = replace(layer.mlp.router, logit_scale=model.hidden_size**-0.5)
        mixture = replace(layer.mlp, router=router)
        return replace(layer, mlp=DenseAndExperts(self.mlp(model), mixture, layer.norm))

    def attention(self, model: Architecture, number: int) -> Attention:
        local = replace(super().attention(model, number), scale=1.0, value_norm=True)
        local = replace(local, head_norm=self._head_norm(model, model.head_dim))
        return local if local.window else self._without_window(local, model)

    def _without_window(self, local: Attention, model: Architecture) -> Attention:
        options = Settings(self.options | model.options)
        width, kv_heads = self._global_heads(model)
        if width % 2 or model.num_heads % kv_heads:
            raise Unsupported(f"{_HEAD_DIM} is odd, or {_KV_HEADS} does not divide the heads")
        if (share := options.number(_SHARE)) > 1:
            raise Unsupported(f"{_SHARE} is more than 1")
        return replace(
            local,
            kv_heads=kv_heads,
            rotary=Rotary(width, model.rope, turning=share),
            head_norm=self._head_norm(model, width),
            keys_are_values=options.flag(_KEYS_ARE_VALUES),
            head_dim_key=f"options.{_HEAD_DIM}" if options[_HEAD_DIM] else "head_dim",
        )

    def _head_norm(self, model: Architecture, width: int) -> Norm:
        """Fresh ones do what the scores' scale does elsewhere, or the softmax would saturate."""
        return replace(self.norm(model), width=width, fresh_gain=width**-0.25)

    def _global_heads(self, model: Architecture) -> tuple[int, int]:
        options = Settings(model.options)
        width = options.count(_HEAD_DIM, 2 * model.head_dim)
        return width, options.count(_KV_HEADS, model.num_kv_heads)

    def norm(self, model: Architecture) -> Norm:
        return replace(super().norm(model), zero_centered=False)

    def window(self, model: Architecture, number: int) -> int | None:
        is_last = number == model.num_layers - 1 and model.sliding_layers is None
        return None if is_last else super().window(model, number)

    def read(self, config: Settings) -> Architecture:
        for key in filter(config.get, _SMALL_MODELS):
            raise Unsupported(
                f"{key} is set: Gemma 4's small models, E2B and E4B, {_SMALL_MODELS[key]}, which "
                "Pipeloom does not compute"
            )
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("use_bidirectional_attention", "vision")
        config.require("rope_scaling", None)
        full_rope, options = _read_rope(config)
        model = self.read_shape(Settings(config, per_layer_config=None), full_rope)
        # transformers takes the window from the last layer, whatever `layer_types` says.
        layers = range(model.num_layers)
        usual = [SLIDING if self.usually_slides(number) else FULL for number in layers]
        kinds = [*(config.get("layer_types") or usual)[:-1], FULL]
        if kinds == [*usual[:-1], FULL] and SLIDING in kinds:
            model = replace(model, sliding_window=config.count("sliding_window"))
        elif layers:
            model = self.read_windows(model, Settings(config, layer_types=kinds), layers)
        if config.flag("enable_moe_block") and config["model_type"] != _UNIFIED:
            moe = read_experts(config, "num_experts", "moe_intermediate_size", "top_k_experts")
            model = replace(model, moe=moe)
        options |= {CAP: read_cap(config), **_read_global_heads(config, model, kinds)}
        model = replace(model, options=options)
        self.attention(model, model.num_layers - 1)  # so a wrong size is reported as the config's
        return model

    def write(self, model: Architecture) -> dict[str, Any]:
        options, kinds = self.options | model.options, self.layer_types(model)
        if SLIDING in kinds[-1:]:
            raise Unsupported("needs a last layer without a window")
        full = rope_settings(model.rope)["rope_parameters"]
        if model.rope.kind in ("default", "linear"):
            full |= {"rope_type": "proportional", _SHARE: options[_SHARE]}
        elif options[_SHARE] != 1:
            raise Unsupported(f"has model.rope.kind={model.rope.kind} only with a {_SHARE} of 1")
        width, kv_heads = self._global_heads(model)
        heads = {"head_dim": width, "num_key_value_heads": kv_heads}
        config = self.write_shape(model) | {
            "hidden_activation": "gelu_pytorch_tanh",
            "pad_token_id": None,  # transformers would assume 0, and not train that row
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": kinds,
            "rope_parameters": {
                FULL: full,
                SLIDING: {"rope_type": "default", "rope_theta": options[LOCAL_THETA]},
            },
            CAP: read_cap(Settings(options)),
            _KEYS_ARE_VALUES: options[_KEYS_ARE_VALUES],
            _HEAD_DIM: width,
            _KV_HEADS: kv_heads,
            **dict.fromkeys(_SMALL_MODELS, 0),
            "enable_moe_block": bool(model.moe.experts),
        }
        if kv_heads != model.num_kv_heads and not options[_KEYS_ARE_VALUES]:  # else it is ignored
            config["per_layer_config"] = {str(n): heads for n, k in enumerate(kinds) if k == FULL}
        if model.moe.experts:
            config |= {"num_experts": model.moe.experts, "top_k_experts": model.moe.top_k}
            config["moe_intermediate_size"] = expert_width(model)
        return config

    def published_name(self, name: str) -> str:
        layer, _, inner = (published := super().published_name(name)).partition(".mlp.")
        for ours, theirs in _BESIDE_EXPERTS.items():
            if inner.startswith(ours):
                return f"{layer}.{theirs}{inner.removeprefix(ours)}"
        return published


def _read_rope(config: Settings) -> tuple[RopeConfig, dict[str, Any]]:
    """The RoPE of the layers without a window, and the options that say the rest."""
    by_type = Settings(config.group("rope_parameters") or _ROPE)
    full, share = by_type.group(FULL), 1.0
    if full.get("rope_type") == "proportional":
        share = Settings(full).number(_SHARE, 1.0)
        full = full | {"rope_type": "linear" if "factor" in full else "default", _SHARE: None}
    full_rope, local_theta = read_ropes(config, full, by_type.group(SLIDING))
    return full_rope, {LOCAL_THETA: local_theta, _SHARE: share}


def _read_global_heads(config: Settings, model: Architecture, kinds: list[str]) -> dict[str, Any]:
    """They are published under two keys of their own. transformers saves them layer by layer."""
    keys_are_values = config.flag(_KEYS_ARE_VALUES)
    own = Settings(head_dim=config.count(_HEAD_DIM, 512))
    if keys_are_values:
        own["num_key_value_heads"] = config.count(_KV_HEADS, model.num_kv_heads)
    if "per_layer_config" in config:
        by_layer = Settings(
            {n.lstrip("0") or "0": own for n, own in config.group("per_layer_config").items()}
        )
        own = Settings(by_layer.group(str(len(kinds) - 1)))
        expected = {str(number): own for number, kind in enumerate(kinds) if kind == FULL and own}
        if by_layer != expected or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise Unsupported(f"per_layer_config may only give all {FULL} layers the same heads")
    return {
        _HEAD_DIM: own.count("head_dim", model.head_dim),
        _KV_HEADS: own.count("num_key_value_heads", model.num_kv_heads),
        _KEYS_ARE_VALUES: keys_are_values,
    }
