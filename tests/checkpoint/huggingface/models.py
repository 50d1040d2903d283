"""Tiny models, each described twice and separately: for transformers, and as an Model."""

import json
import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import transformers

from conf.schema import MoeShape, RopeConfig
from model.assembled import Model
from model.parameters import Box
from tests.one_process import random_samples

ORIGINAL = "original_max_position_embeddings"
POSITIONS = 256  # four times the context that the scaled models start from
SHAPE = {
    "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2,
    "intermediate_size": 24, "vocab_size": 261, "max_position_embeddings": POSITIONS,
}  # fmt: skip
BASE = Model(2, 32, 4, 2, 8, 24, 261, norm_eps=1e-6)


def _scaled(theirs, **ours):
    kind = theirs["rope_type"]
    rope = RopeConfig(kind, theta=500.0, factor=4.0, **ours)
    settings = {"rope_theta": 500.0, "factor": 4.0, **theirs}
    return "llama", {"rope_parameters": settings}, {"rope": rope}


def _gemma(scalar, local_theta=1e4, cap=None):
    return {
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": local_theta,
        "final_logit_softcapping": cap,
    }


FULL, SLIDING = "full_attention", "sliding_attention"
BIASES = {"attention_bias": True, "mlp_bias": True}
# Without a padding token, whose row transformers' look-up would give no gradient.
GEMMA = {"head_dim": 12, "sliding_window": 20, "pad_token_id": None}
OUR_GEMMA = {"family": "gemma3", "head_dim": 12, "sliding_window": 20, "tie_embeddings": True}
QWEN_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 7}
SIGMOID = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 7,
    "n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2,
    "routed_scaling_factor": 2.5, "rms_norm_eps": 1e-3,
}  # fmt: skip
OUR_SIGMOID = {"moe": MoeShape(8, 3, 7, 14, 1, scale=2.5, groups=4, top_groups=2), "norm_eps": 1e-3}
LATENT = {
    "q_lora_rank": 10, "kv_lora_rank": 12, "qk_rope_head_dim": 4, "v_head_dim": 6,
    "rope_interleave": True,
}  # fmt: skip
DEEPSEEK = {**SIGMOID, **LATENT, "qk_nope_head_dim": 8, "num_key_value_heads": 4}
OUR_DEEPSEEK = {**OUR_SIGMOID, "num_kv_heads": 4}
MOONLIGHT = {"q_lora_rank": None, "v_head_dim": 16, "rope_interleave": False}
LINEAR = "linear_attention"
DELTA = {
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5,
    "linear_value_head_dim": 7, "linear_conv_kernel_dim": 4,
}  # fmt: skip
HYBRID = {**DELTA, "head_dim": 16, "layer_types": [LINEAR, FULL]}
HYBRID_MOE = {**HYBRID, **QWEN_MOE, "shared_expert_intermediate_size": 9}
GEMMA4 = {**GEMMA, "hidden_size_per_layer_input": 0, "global_head_dim": 16}
OUR_GEMMA4 = {**OUR_GEMMA, "family": "gemma4", "rope": RopeConfig(theta=1e6)}


def _hybrid(family, **options):
    usual = {"partial_rotary_factor": 0.25, "full_attention_interval": 2, "layer_types": None}
    return {"family": family, "head_dim": 16, "options": DELTA | usual | options}


def _gemma4(**options):
    usual = {
        "final_logit_softcapping": None, "rope_local_base_freq": 1e4, "partial_rotary_factor": 0.25,
        "global_head_dim": 16, "num_global_key_value_heads": 2, "attention_k_eq_v": False,
    }  # fmt: skip
    return {**OUR_GEMMA4, "options": usual | options}


CASES = {
    "qwen3_5": ("qwen3_5_text", HYBRID, _hybrid("qwen3_5")),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**HYBRID_MOE, "layer_types": [FULL, LINEAR], "linear_conv_kernel_dim": 2},
        {
            **_hybrid(
                "qwen3_5_moe", full_attention_interval=4, layer_types=[FULL, LINEAR],
                linear_conv_kernel_dim=2,
            ),
            "moe": MoeShape(5, 2, 7, 9),
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        {**HYBRID_MOE, "mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
        {
            **_hybrid("qwen3_next"), "attention_bias": True,
            "moe": MoeShape(5, 2, 7, 9, also_dense=[1], normalize=False),
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 12, "sliding_window": 20},
        {
            "moe": MoeShape(5, 2, 24), "head_dim": 12, "sliding_window": 20, "norm_eps": 1e-5,
            "attention_bias": True,
            "rope": RopeConfig("yarn", 150000.0, 32.0, 4096, truncate=False),
        },
    ),
    "gemma4": (
        "gemma4_text",
        {**GEMMA4, "final_logit_softcapping": 2.0},
        _gemma4(final_logit_softcapping=2.0),
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
            "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2,
            "moe_intermediate_size": 7, "num_hidden_layers": 3,
            "layer_types": [FULL, SLIDING, FULL],
            "rope_parameters": {
                FULL: {
                    "rope_type": "proportional", "rope_theta": 900.0, "factor": 2.0,
                    "partial_rotary_factor": 0.5,
                },
                SLIDING: {"rope_type": "default", "rope_theta": 50.0},
            },
        },
        {
            **_gemma4(
                attention_k_eq_v=True, num_global_key_value_heads=1, rope_local_base_freq=50,
                partial_rotary_factor=0.5,
            ),
            "moe": MoeShape(5, 2, 7), "num_layers": 3, "sliding_layers": [1],
            "rope": RopeConfig("linear", 900.0, 2.0),
        },
    ),
    "mixtral": (
        "mixtral",
        {"num_local_experts": 4, "sliding_window": 20},
        {
            "moe": MoeShape(4, 2, 24), "sliding_window": 20, "norm_eps": 1e-5,
            "rope": RopeConfig(theta=1e6),
        },
    ),
    "qwen2_moe": (
        "qwen2_moe",
        {**QWEN_MOE, "shared_expert_intermediate_size": 9, "decoder_sparse_step": 2},
        {"moe": MoeShape(5, 2, 7, 9, 1, normalize=False), "options": {"qkv_bias": True}},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {**QWEN_MOE, "norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 12},
        {"moe": MoeShape(5, 2, 7, also_dense=[1]), "head_dim": 12},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **DEEPSEEK,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, ORIGINAL: 64,
                "mscale": 1.0, "mscale_all_dim": 1.0,
            },
        },
        {
            **OUR_DEEPSEEK, "options": {**LATENT, "rope_mscale_all_dim": 1.0},
            "rope": RopeConfig("yarn", 500.0, 4.0, 64, attention_factor=1.0),
        },
    ),
    "moonlight": (
        "deepseek_v3",
        {**DEEPSEEK, **MOONLIGHT, "attention_bias": True, "n_group": 1, "topk_group": 1},
        {
            **OUR_DEEPSEEK, "options": {**LATENT, **MOONLIGHT, "rope_mscale_all_dim": None},
            "attention_bias": True, "moe": MoeShape(8, 3, 7, 14, 1, scale=2.5),
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {**SIGMOID, "head_dim": 12, "use_qk_norm": True, "attention_bias": True},
        {
            **OUR_SIGMOID, "head_dim": 12, "attention_bias": True,
            "options": {"partial_rotary_factor": 0.5, "use_qk_norm": True},
        },
    ),
    "llama": ("llama", {"rms_norm_eps": 1e-2}, {"norm_eps": 1e-2}),
    "tied": ("llama", {"tie_word_embeddings": True}, {"tie_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 6}, {"head_dim": 6}),
    "qwen2": ("qwen2", {}, {}),
    "qwen3": ("qwen3", {"head_dim": 12}, {"head_dim": 12}),
    "biases": ("llama", BIASES, BIASES),
    "qwen3-bias": (
        "qwen3", {"head_dim": 8, "attention_bias": True}, {"attention_bias": True},
    ),
    "mistral-window": ("mistral", {"sliding_window": 20}, {"sliding_window": 20}),
    "ministral": (
        "ministral",
        {"sliding_window": 20, "head_dim": 8, "layer_types": [SLIDING, FULL]},
        {"family": "mistral", "sliding_window": 20, "sliding_layers": [0]},
    ),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1},
        {"sliding_window": 150, "sliding_layers": [1]},
    ),
    "qwen3-window": (
        "qwen3",
        {"head_dim": 8, "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 0},
        {"sliding_window": 2},
    ),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "num_hidden_layers": 7, "query_pre_attn_scalar": 12},
        {**OUR_GEMMA, "num_layers": 7, "rope": RopeConfig(theta=1e6), "options": _gemma(12)},
    ),
    "gemma3-tuned": (
        "gemma3_text",
        {
            **GEMMA, "query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0,
            "layer_types": [FULL, SLIDING], "attention_bias": True,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
                SLIDING: {"rope_type": "default", "rope_theta": 50.0},
            },
        },
        {
            **OUR_GEMMA, "sliding_layers": [1], "attention_bias": True,
            "rope": RopeConfig("linear", theta=900.0, factor=8.0), "options": _gemma(5, 50, 2),
        },
    ),
    "linear": _scaled({"rope_type": "linear"}),
    "llama3": _scaled(
        {"rope_type": "llama3", ORIGINAL: 64, "low_freq_factor": 1.5, "high_freq_factor": 3.0},
        original_positions=64, low_freq_factor=1.5, high_freq_factor=3.0,
    ),
    "yarn": _scaled({"rope_type": "yarn", ORIGINAL: 64}, original_positions=64),
    "yarn-tuned": _scaled(
        {
            "rope_type": "yarn", ORIGINAL: 64, "beta_fast": 4.0, "beta_slow": 0.5,
            "truncate": False, "attention_factor": 1.5,
        },
        original_positions=64, beta_fast=4.0, beta_slow=0.5, truncate=False, attention_factor=1.5,
    ),
}  # fmt: skip


def architecture_of(case):
    family, _, changes = CASES[case]
    return replace(BASE, **{"family": family, **changes})


def random_model(family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, **deepcopy({**SHAPE, **settings}))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    randomize(model.state_dict(), family)
    return model


def randomize(weights, family, scale=0.2):
    """No parameter is at its usual start: a norm of ones or a bias of zeros would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    is_zero_centered = family.startswith(("gemma3", "qwen3_5", "qwen3_next"))
    for name, weight in weights.items():
        scales = "linear_attn.norm" in name or "scal" in name
        mean = float(scales or ("norm" in name and not is_zero_centered))
        mean = -4.0 if "A_log" in name else mean  # so that a state outlasts several chunks
        is_clamped = re.search(r"experts.*(gate|up)_proj.bias", name)  # gpt-oss's, beyond ±7
        weight.detach().normal_(mean, 5 if is_clamped else scale, generator=generator)


def edit_json(path, **changes):
    """`...` as a value removes the key."""
    document = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))


def assert_same_function(ours, theirs):
    """Logits at every position, the loss and every raw gradient."""
    tokens, _ = random_samples(2, POSITIONS, ours.architecture.vocab_size)
    ids = torch.as_tensor(tokens)
    logits = theirs(ids[:, :-1]).logits
    torch.testing.assert_close(ours.logits(tokens), logits, rtol=1e-4, atol=1e-4)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    assert abs(ours.backward(tokens, mtp_loss_weight=0)[0] - loss.item()) < 1e-5
    assert_same_gradients(ours, theirs)


def assert_same_on_packed_documents(ours, theirs):
    """Masked, packed documents count as if transformers had each alone."""
    tokens, _ = random_samples(1, 199, ours.architecture.vocab_size)
    lengths = [3, 160, 1, 36]
    theirs.zero_grad()
    losses = [
        torch.nn.functional.cross_entropy(
            theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none"
        )
        for ids in torch.as_tensor(tokens[0]).split(lengths)
        if len(ids) > 1
    ]
    (loss := torch.cat(losses).mean()).backward()
    documents = np.arange(len(lengths), dtype=np.int32).repeat(lengths)[None]
    assert abs(ours.backward(tokens, documents, mtp_loss_weight=0)[0] - loss.item()) < 1e-5
    assert_same_gradients(ours, theirs)


def by_our_names(gradients):
    """In memory, transformers stacks the experts."""
    ours = {}
    for name, grad in gradients.items():
        name = name.removeprefix("model.").replace("embed_tokens", "embedding")
        name = name.replace(".shared_expert.", ".shared_experts.")
        stack, _, stacked = name.rpartition(".")
        if not stack.endswith(".experts"):
            ours[name] = grad
            continue
        kinds = stacked.split("_")[:-1]
        for number, expert in enumerate(grad):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                ours[f"{stack}.{number}.{kind}_proj.weight"] = matrix
    return ours


def assert_same_gradients(ours, theirs):
    """Gradients are cut out of transformers' tensors by the map that the logits have proved."""
    model = ours.architecture
    family = model.catalog.by_model_type().get(theirs.config.model_type)
    gradients = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    places, expected = model.map_tensors(gradients, family), {}
    found = {name: grad for name, grad in ours.gradients.items() if not name.startswith("mtp.")}
    for name, grad in found.items():
        region, keep = places[name].locate(Box((0,) * grad.dim(), grad.shape))
        own = gradients[places[name].tensor][region]
        expected[name] = (own.T if places[name].transposed else own)[keep or slice(None)]
    assert sum(map(torch.numel, found.values())) == sum(map(torch.numel, gradients.values()))
    for name, grad in expected.items():
        rounding = 1e-6 + 1e-5 * grad.abs().max().item()
        torch.testing.assert_close({name: found[name]}, {name: grad}, rtol=1e-4, atol=rounding)
