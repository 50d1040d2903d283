"""Qwen3.5, dense and with experts, and Qwen3-Next before it.

Three layers in four are Gated DeltaNets, and the fourth has attention with a gated output. Norms
scale by 1 + weight, and the experts are Qwen2-MoE's.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

from model.architecture import Architecture
from model.blocks.attention import Attention
from model.blocks.decoder import DecoderLayer
from model.blocks.delta_net import DeltaNet
from model.blocks.experts import Mixture
from model.blocks.norm import Norm
from model.families.family import Wrapper
from model.families.llama import FULL, Llama
from model.families.qwen import moe_settings, read_moe
from model.families.settings import Settings, Unsupported, read_rope, rope_group, rotary_share
from model.families.tensors import MTP, Shapes, TensorMap
from support.errors import UserError

_LINEAR, _SHARE, _INTERVAL = "linear_attention", "partial_rotary_factor", "full_attention_interval"
# In the order of DeltaNet's fields, with their defaults in transformers.
_LINEAR_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MOST_TAPS = 64
_MTP_PARTS = {
    "embedding_norm": "pre_fc_norm_embedding",
    "hidden_norm": "pre_fc_norm_hidden",
    "proj": "fc",
    "output_norm": "norm",
    "layer": "layers.0",
}


class Qwen35(Llama):
    name = "qwen3_5"
    classes: ClassVar = {"qwen3_5_text": "Qwen3_5ForCausalLM"}
    wrappers: ClassVar = {
        "qwen3_5": Wrapper(
            "qwen3_5_text", ("Qwen3_5ForConditionalGeneration",), ties_embeddings=False
        )
    }
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        _SHARE: 0.25,
        **_LINEAR_SIZES,
    }
    # Unset sizes have the published proportions to `model.num_heads` and `model.head_dim`.
    options: ClassVar = {
        **dict.fromkeys(_LINEAR_SIZES),
        _SHARE: 0.25,
        _INTERVAL: 4,
        "layer_types": None,  # for layers that follow no interval
    }
    stand_ins: ClassVar[tuple[str, ...]] = ("qwen3_5_moe",)
    biases = ("attention_bias",)
    heads_divide_hidden = False
    mtp_capacity = 1
    fuses_inputs: ClassVar = False

    def layer(self, model: Architecture, number: int) -> DecoderLayer:
        if model.sliding_window:
            raise UserError(f"model.family={self.name} has no window\nRemove model.sliding_window.")
        layer, linear = super().layer(model, number), self.delta_net(model)
        if self.layer_types(model)[number : number + 1] != [_LINEAR]:
            return layer
        return replace(layer, attention=linear, attention_name="linear_attn")

    def mtp_layer_number(self, model: Architecture) -> int:
        """Past the last, which has attention."""
        return model.num_layers

    def attention(self, model: Architecture, number: int) -> Attention:
        attention = super().attention(model, number)
        share = rotary_share(Settings(model.options), model.head_dim)
        return replace(
            attention,
            rotary=replace(attention.rotary, share=share),
            head_norm=replace(self.norm(model), width=model.head_dim),
            gated=True,
        )

    def delta_net(self, model: Architecture) -> DeltaNet:
        options = Settings(self.options | model.options)
        key_heads = options.count("linear_num_key_heads", model.num_heads)
        value_heads = options.count("linear_num_value_heads", 2 * key_heads)
        if value_heads % key_heads:
            raise Unsupported("linear_num_key_heads does not divide linear_num_value_heads")
        if (taps := options.count("linear_conv_kernel_dim", 4)) > _MOST_TAPS:
            raise Unsupported(f"linear_conv_kernel_dim is over the limit of {_MOST_TAPS}")
        return DeltaNet(
            model.hidden_size,
            key_heads,
            value_heads,
            key_dim=options.count("linear_key_head_dim", model.head_dim // 2),
            value_dim=options.count("linear_value_head_dim", model.head_dim // 2),
            taps=taps,
            eps=model.norm_eps,
            fused=self.fuses_inputs,
        )

    def mixture(self, model: Architecture) -> Mixture:
        return replace(super().mixture(model), gates_shared=bool(model.moe.shared_ffn_size))

    def norm(self, model: Architecture) -> Norm:
        return replace(super().norm(model), zero_centered=True)

    def layer_types(self, model: Architecture) -> list[str]:
        options = Settings(self.options | model.options)
        if (kinds := options["layer_types"]) is None:
            return _by_interval(options.count(_INTERVAL), model.num_layers)
        if not (isinstance(kinds, list) and all(kind in (_LINEAR, FULL) for kind in kinds)):
            raise Unsupported(f"layer_types may hold only {_LINEAR} and {FULL}")
        if len(kinds) != model.num_layers:
            raise Unsupported("layer_types does not have one entry for each layer")
        return kinds

    def read(self, config: Settings) -> Architecture:
        config.require("hidden_act", "silu", "swish")
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "silu", "swish")
        config.require("mtp_use_dedicated_embeddings", False)
        config.require("mtp_num_hidden_layers", 0, 1)
        rope = read_rope(config, config.count("max_position_embeddings"), partial=True)
        model = self.read_shape(Settings(config, layer_types=None), rope)
        options = {name: config.get(name, default) for name, default in self.options.items()}
        options[_SHARE] = rotary_share(rope_group(config), model.head_dim)
        depths = config.count("mtp_num_hidden_layers", 1, minimum=0)
        model = replace(model, options=options, mtp_layers=depths)
        self.delta_net(model)  # so that a wrong size is reported as the config's
        kinds = self.layer_types(model)
        interval = kinds.index(FULL) + 1 if FULL in kinds else len(kinds) + 1
        if kinds == _by_interval(interval, len(kinds)):
            return replace(model, options=options | {_INTERVAL: interval, "layer_types": None})
        return model

    def write(self, model: Architecture) -> dict[str, Any]:
        config, linear = super().write(model), self.delta_net(model)
        sizes = linear.key_heads, linear.value_heads, linear.key_dim, linear.value_dim, linear.taps
        config["rope_parameters"][_SHARE] = share = (self.options | model.options)[_SHARE]
        return config | {
            **dict(zip(_LINEAR_SIZES, sizes, strict=True)),
            _SHARE: share,
            "layer_types": self.layer_types(model),
            "mtp_num_hidden_layers": model.mtp_layers,
        }

    def published_name(self, name: str) -> str:
        return super().published_name(name).replace(".shared_experts.", ".shared_expert.")

    def published_mtp_name(self, name: str, model: Architecture) -> str:
        _, _, part, rest = name.split(".", 3)
        return self.published_name(f"{MTP}{_MTP_PARTS[part]}.{rest}").removeprefix("model.")

    def map_tensors(
        self, model: Architecture, shapes: Shapes, stored: Collection[str]
    ) -> TensorMap:
        """These files have all queries, then all keys, then all values. We go head by head."""
        tensors, linear = super().map_tensors(model, shapes, stored), self.delta_net(model)
        widths = linear.qkv_widths
        starts = list(accumulate((linear.key_heads * width for width in widths), initial=0))
        rows = [
            start + head * width + row
            for head in range(linear.key_heads)
            for start, width in zip(starts, widths, strict=False)
            for row in range(width)
        ]
        return tensors | {
            name: place._replace(rows=rows)
            for name, place in tensors.items()
            if name.endswith((".in_proj_qkv.weight", ".conv1d.weight"))
        }


class Qwen35Moe(Qwen35):
    name = "qwen3_5_moe"
    classes: ClassVar = {"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}
    wrappers: ClassVar = {
        "qwen3_5_moe": Wrapper(
            "qwen3_5_moe_text", ("Qwen3_5MoeForConditionalGeneration",), ties_embeddings=False
        )
    }
    defaults: ClassVar = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "intermediate_size": 5632,  # of Qwen3-Next's dense layers
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    }
    stand_ins = ()
    needs_experts = True
    publishes_fused_experts: ClassVar = True
    # These override config.json, as transformers reads them for Qwen3-Next alone.
    fixed: ClassVar[dict[str, Any]] = {
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }

    def read(self, config: Settings) -> Architecture:
        model = super().read(config)
        moe = read_moe(Settings(config | self.fixed), model.num_layers)
        moe.shared_ffn_size = config.count("shared_expert_intermediate_size")
        return replace(model, moe=moe)

    def write(self, model: Architecture) -> dict[str, Any]:
        if not model.moe.shared_ffn_size:
            raise Unsupported("needs model.moe.shared_ffn_size")
        shared = {"shared_expert_intermediate_size": model.moe.shared_ffn_size}
        return super().write(model) | moe_settings(model) | shared


class Qwen3Next(Qwen35Moe):
    name = "qwen3_next"
    classes: ClassVar = {"qwen3_next": "Qwen3NextForCausalLM"}
    wrappers: ClassVar = {}
    defaults: ClassVar = {**Qwen35Moe.defaults, "num_experts": 512, "num_experts_per_tok": 10}
    fuses_inputs = True
    publishes_fused_experts = False
    fixed: ClassVar = {}


def _by_interval(interval: int, layers: int) -> list[str]:
    return [_LINEAR if (number + 1) % interval else FULL for number in range(layers)]
