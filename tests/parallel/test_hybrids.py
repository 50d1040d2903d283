"""Linear attention, sinks, Gemma 4's layers and repeated key heads equal one process."""

import pytest

from conf.schema import LoraConfig, MoeShape
from parallel.setup import check_degrees
from support.errors import UserError
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case

MOE = MoeShape(4, 2, 10)
QWEN = {
    "family": "qwen3_5",
    "head_dim": 8,
    "options": {"full_attention_interval": 2, "linear_value_head_dim": 3},
}
GEMMA = {"family": "gemma4", "sliding_window": 3, "tie_embeddings": True}
GLOBAL = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "partial_rotary_factor": 0.5}
MODELS = {
    "qwen3_5": QWEN,
    "qwen3_next": QWEN | {"family": "qwen3_next", "moe": MoeShape(4, 2, 10, 7)},
    "gpt_oss": {"family": "gpt_oss", "moe": MOE, "sliding_window": 3, "attention_bias": True},
    "gemma4": GEMMA | {"moe": MOE, "options": GLOBAL},
}
LORA = {"lora": LoraConfig(2)}
PACKED, BY_TOKENS = {"mask_documents": True}, {"sequence_parallel": True, "tp_chunks": 2}
# Each has a schedule, changes to the model, and settings. The first two have every axis.
SPLITS = {
    "pp-tp": ("zero_bubble", {}, {"pp": 2, "tp": 2, "recompute": "selective", **BY_TOKENS}),
    "dp-cp-ep": ("1f1b", {}, {"dp": 2, "cp": 2, "ep": 2, "shard": "full", **PACKED}),
    "tp4-lora": ("1f1b", LORA, {"tp": 4, "recompute": "full", **PACKED}),
    "zbv": ("zbv", {}, {"pp": 2, "dp": 2, "ep": 2, "shard": "optimizer", "offload": True}),
    "gpipe": ("gpipe", {}, {"pp": 4, **PACKED}),
    "dualpipev": ("dualpipev", {}, {"pp": 2, "cp": 2, "ep": 2, "microbatches": 4, **PACKED}),
    "tp-cp": ("1f1b", {}, {"tp": 2, "cp": 2, "ep": 4, "recompute": "full", **BY_TOKENS}),
    "cp4": ("zero_bubble", {}, {"cp": 4, "micro_batch_size": 1, "seq_len": 140}),
    "lora-fsdp": ("1f1b", LORA, {"dp": 2, "tp": 2, "shard": "full", "recompute": "full"}),
    "compiled": ("zbv", {}, {"compile": True, **PACKED}),
}


@pytest.mark.parametrize(
    "split", [slow(name, unless=name == next(iter(SPLITS))) for name in SPLITS]
)
@pytest.mark.parametrize("model", MODELS)
def test_each_family_under_each_kind_of_parallelism(ranks, model, split):
    schedule, changes, settings = SPLITS[split]
    settings = {"microbatches": 2} | settings | ({} if "moe" in MODELS[model] else {"ep": 1})
    each = case("Et|t|m|L", schedule, MODELS[model] | changes, **settings)
    assert_equals_one_process(ranks, each, tolerance=5e-5)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "settings"),
    [
        (4, 2, {"tp": 4, **BY_TOKENS}),
        (6, 1, {"tp": 3}),  # which does not divide a head's columns
        slow(4, 1, {"tp": 2, "cp": 2, "recompute": "selective"}),
    ],
)
def test_tp_beyond_the_key_heads(ranks, heads, kv_heads, settings):
    model = {"num_heads": heads, "num_kv_heads": kv_heads, "attention_bias": True}
    assert_equals_one_process(ranks, case("EttL", "zero_bubble", model, **settings))


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ({"num_heads": 12, "num_kv_heads": 4}, {"tp": 6}, "tp to one of 1, 2, 4, 12"),
        (QWEN | {"options": {"linear_num_key_heads": 2}}, {"tp": 4}, "linear_num_key_heads=2"),
        (QWEN | {"options": {"linear_num_key_heads": 2}}, {"tp": 2, "cp": 2}, "the 1 head"),
    ],
)
def test_a_split_that_cuts_a_group_of_heads_is_refused(model, settings, words):
    with pytest.raises(UserError, match=words):
        check_degrees(case("EttL", model=model, **settings).setup)
