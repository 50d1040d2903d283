"""DeepSeek-V3's experts and multi-token layers, which GLM-4.5 has too."""

from dataclasses import replace
from typing import Any

from model.architecture import Architecture
from model.families.llama import Llama
from model.families.moe_settings import expert_width, group_problem, read_experts
from model.families.settings import Settings, Unsupported


class SigmoidRouted(Llama):
    stand_ins = ()
    scoring = "sigmoid"
    biases = ("attention_bias",)
    heads_divide_hidden = False
    needs_experts = publishes_router_bias = publishes_mtp = True

    def with_experts(self, model: Architecture, config: Settings) -> Architecture:
        config.require("hidden_act", "silu", "swish")
        config.require("scoring_func", "sigmoid")
        config.require("topk_method", "noaux_tc")
        config.require("moe_layer_freq", 1)
        moe = read_experts(config, "n_routed_experts", "moe_intermediate_size")
        moe.shared_ffn_size = config.count("n_shared_experts", minimum=0) * (moe.ffn_size or 0)
        moe.dense_layers = config.count("first_k_dense_replace", minimum=0)
        moe.normalize = config.flag("norm_topk_prob", True)
        moe.scale = config.number("routed_scaling_factor")
        moe.groups, moe.top_groups = config.count("n_group"), config.count("topk_group")
        if problem := group_problem(moe):
            raise Unsupported(f"by n_group and topk_group, {problem}")
        depths = config.count("num_nextn_predict_layers", 1, minimum=0)
        return replace(model, moe=moe, mtp_layers=depths)

    def write(self, model: Architecture) -> dict[str, Any]:
        moe, width = model.moe, expert_width(model)
        if moe.shared_ffn_size % width:
            raise Unsupported("needs a shared expert whose width is a multiple of the others'")
        if moe.experts < 2:
            raise Unsupported("needs two experts or more")
        if model.mtp_layers and moe.dense_layers >= model.num_layers:
            raise Unsupported("needs experts in its multi-token layers")
        # transformers rates a group by two experts. Groups of one are all chosen, so they can go.
        groups = (moe.groups, moe.top_groups) if moe.groups < moe.experts else (1, 1)
        return super().write(model) | {
            "n_routed_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": width,
            "n_shared_experts": moe.shared_ffn_size // width,
            "first_k_dense_replace": moe.dense_layers,
            "norm_topk_prob": moe.normalize,
            "routed_scaling_factor": moe.scale,
            "n_group": groups[0],
            "topk_group": groups[1],
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_nextn_predict_layers": model.mtp_layers,
        }
