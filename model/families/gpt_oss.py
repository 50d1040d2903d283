"""gpt-oss: attention with sinks, a window on every other layer, and experts with biases."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from model.architecture import Architecture
from model.blocks.attention import Attention
from model.blocks.experts import Mixture
from model.families.llama import Llama
from model.families.settings import Settings, expert_width, read_experts, read_rope
from model.families.tensors import Shapes, TensorMap, TensorSlice

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_ACTIVATION = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Llama):
    name = "gpt_oss"
    classes: ClassVar = {"gpt_oss": "GptOssForCausalLM"}
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    stand_ins = ()
    biases = ("attention_bias",)
    heads_divide_hidden = False
    needs_experts = True

    def attention(self, model: Architecture, number: int) -> Attention:
        return replace(super().attention(model, number), sinks=True)

    def mixture(self, model: Architecture) -> Mixture:
        mixture = super().mixture(model)
        experts = replace(mixture.experts, activation="clamped_swiglu", bias=True)
        return replace(mixture, router=replace(mixture.router, logit_bias=True), experts=experts)

    def usually_slides(self, number: int) -> bool:
        return number % 2 == 0

    def read(self, config: Settings) -> Architecture:
        for key, value in _ACTIVATION.items():
            config.require(key, value)
        config = Settings(config, rope_parameters=config["rope_parameters"] or _YARN)
        model = self.read_shape(config, read_rope(config, config.count("max_position_embeddings")))
        count_key = "num_experts" if "num_experts" in config else "num_local_experts"
        experts = Settings(config, num_local_experts=config[count_key])
        moe = read_experts(experts, count_key, "intermediate_size")
        return self.read_windows(replace(model, moe=moe), config, range(0, model.num_layers, 2))

    def write(self, model: Architecture) -> dict[str, Any]:
        return super().write(model) | {
            **_ACTIVATION,
            "intermediate_size": expert_width(model),
            "num_local_experts": model.moe.experts,
            "num_experts_per_tok": model.moe.top_k,
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": self.layer_types(model),
        }

    def published_name(self, name: str) -> str:
        return super().published_name(name).replace(".mlp.gate.", ".mlp.router.")

    def map_tensors(
        self, model: Architecture, shapes: Shapes, stored: Collection[str]
    ) -> TensorMap:
        """Experts are stacked as [experts, inputs, outputs], and gate and up take turns in them."""
        tensors = super().map_tensors(model, shapes, ())
        for name, apart in tensors.items():
            if match := _EXPERT.fullmatch(apart.tensor):
                module, expert, kind = match[1], int(match[2]), match[3]
                is_bias = match[4] == "bias"
                outputs, *inputs = apart.shape
                stack, rows = f"{module}.down_proj", None
                if kind != "down":
                    stack, outputs = f"{module}.gate_up_proj", 2 * outputs
                    rows = range(int(kind == "up"), outputs, 2)
                shape = model.moe.experts, *inputs, outputs
                stack = f"{stack}_bias" if is_bias else stack
                tensors[name] = TensorSlice(stack, shape, (expert,), rows, transposed=not is_bias)
        return tensors
