"""The promise: every layout, schedule and mix of parallelism equals one process."""

from dataclasses import replace

import pytest

from conf.schema import FsdpConfig
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case

TIED = {"tie_embeddings": True}
HELP_TEXT = "E|(t|)*3,m|m||L"
SHARDS = ["none", "optimizer", "full"]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("pp", [1, 2, 4, slow(8)])
def test_split_mtp_and_empty_stages(ranks, pp, tied):
    assert_equals_one_process(ranks, case(HELP_TEXT, pp=pp, model={"tie_embeddings": tied}))


@pytest.mark.parametrize("microbatches", [1, 6, *map(slow, (2, 3, 4, 5, 7, 8, 9))])
@pytest.mark.parametrize(
    ("layout", "schedule"),
    [
        ("Et|t|t|mL", "gpipe"),
        ("Et|t|t|mL", "1f1b"),
        ("Et|t|t|mL", "zero_bubble"),
        (HELP_TEXT, "1f1b"),
        (HELP_TEXT, "zero_bubble"),
        (HELP_TEXT, "zbv"),
    ],
)
def test_any_microbatch_count(ranks, layout, schedule, microbatches):
    settings = {"microbatches": microbatches, "overlap_p2p": microbatches % 4 != 3}
    assert_equals_one_process(ranks, case(layout, schedule, TIED, pp=4, **settings))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble", "zbv"])
def test_next_and_previous_are_one_peer(ranks, schedule, overlap):
    interleaved = case("Et|t|tm|L", schedule, pp=2, microbatches=4, overlap_p2p=overlap)
    assert_equals_one_process(ranks, interleaved)


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize(
    ("pp", "dp", "tp"),
    [(1, 2, 1), slow(1, 3, 1), (1, 1, 2), slow(2, 2, 1), slow(2, 1, 2), slow(1, 2, 2)],
)
def test_each_dimension_and_pair(ranks, pp, dp, tp, shard):
    assert_equals_one_process(ranks, case("Et|tmL", pp=pp, dp=dp, tp=tp, shard=shard))


@pytest.mark.parametrize("sequence_parallel", [slow(False), True])
@pytest.mark.parametrize("shard", [slow("none"), "optimizer", "full"])
def test_all_dimensions_with_tied_weights_and_mtp(ranks, shard, sequence_parallel):
    settings = {"shard": shard, "sequence_parallel": sequence_parallel, "mask_documents": True}
    assert_equals_one_process(ranks, case(HELP_TEXT, model=TIED, pp=2, dp=2, tp=2, **settings))


@pytest.mark.parametrize("shard", SHARDS)
def test_rank_without_parameters(ranks, shard):
    assert_equals_one_process(ranks, case("Et||tL", model=TIED, pp=3, dp=2, shard=shard))


WINDOW = {"sliding_window": 3, "sliding_layers": [1]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 2},
    "qwen2": WINDOW,
    "qwen3": {},
    "gemma3": {**WINDOW, **TIED, "options": {"final_logit_softcapping": 2.0}},
}


@pytest.mark.system
@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        ("zero_bubble", {"pp": 2, "recompute": "selective"}),
        ("zero_bubble", {"pp": 2, "sequence_parallel": True, "mask_documents": True}),
        ("1f1b", {"dp": 2, "shard": "full", "recompute": "full", "mask_documents": True}),
        ("zbv", {"dp": 2, "shard": "optimizer", "offload": True, "sequence_parallel": True}),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_under_tp(ranks, family, schedule, settings):
    model = {"family": family, "head_dim": 6, **FAMILIES[family]}
    assert_equals_one_process(ranks, case("Et|tmL", schedule, model, tp=2, seq_len=10, **settings))


def test_tp_of_three_divides_neither_vocabulary_nor_ffn(ranks):
    model = {"num_heads": 6, "num_kv_heads": 3, **TIED}
    assert_equals_one_process(ranks, case("EtmL", model=model, tp=3, sequence_parallel=True))


@pytest.mark.parametrize("dp", [1, 2, 4])
def test_uneven_loss_masks(ranks, dp):
    masked = case("Et|mmL", pp=2, dp=dp, microbatches=4 // dp, mask_documents=True)
    assert_equals_one_process(ranks, masked)


@pytest.mark.parametrize(
    ("recompute", "offload"),
    [
        ("none", True), ("selective", False), ("full", True),
        slow("none", False), slow("selective", True), slow("full", False),
    ],
)  # fmt: skip
@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        ("1f1b", {"dp": 2, "shard": "full"}),
        slow("zero_bubble", {"dp": 2, "shard": "optimizer"}),
        ("zbv", {"tp": 2, "sequence_parallel": True}),
    ],
)
def test_memory_levers(ranks, schedule, settings, recompute, offload):
    levers = {"recompute": recompute, "offload": offload, **settings}
    assert_equals_one_process(ranks, case("Et|t|m|L", schedule, TIED, pp=2, **levers))


@pytest.mark.parametrize("schedule", ["zero_bubble", "zbv"])
def test_split_backward_in_all_dimensions(ranks, schedule):
    everything = case(HELP_TEXT, schedule, TIED, pp=2, dp=2, tp=2, shard="optimizer")
    assert_equals_one_process(ranks, everything)


@pytest.mark.parametrize(
    "fsdp",
    [
        FsdpConfig(modules=["layers.*"]),
        FsdpConfig(modules=["layers.1", "*.mlp", "lm_head"]),
        FsdpConfig(min_params=500),
    ],
)
def test_fsdp_units(ranks, fsdp):
    settings = {"pp": 2, "dp": 2, "shard": "full", "recompute": "selective"}
    assert_equals_one_process(ranks, case("Et|tmL", "gpipe", TIED, fsdp, **settings))


@pytest.mark.parametrize("shard", [slow("none"), "optimizer", slow("full")])
def test_bf16(ranks, shard):
    settings = {"shard": shard, "precision": "bf16", "sequence_parallel": True}
    everything = case("Et|mL", model=TIED, pp=2, dp=2, tp=2, **settings)
    assert_equals_one_process(ranks, everything, tolerance=0.06)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 0.06)])
def test_long_sequences_under_the_memory_levers(ranks, precision, tolerance):
    settings = {"recompute": "full", "offload": True, "precision": precision, "microbatches": 1}
    assert_equals_one_process(ranks, case("Et|tL", "zbv", seq_len=140, **settings), tolerance)


@pytest.mark.system  # compiling takes a minute; tests/model/test_kernels.py checks the formulas
def test_compiled_with_split_backward(ranks):
    settings = {"compile": True, "recompute": "selective", "shard": "optimizer"}
    assert_equals_one_process(ranks, case("Et|t|m|L", "zbv", TIED, dp=2, **settings))


def test_z_loss_over_a_split_vocabulary(ranks):
    split = case("Et|mL", "zero_bubble", TIED, pp=2, tp=2, mask_documents=True)
    assert_equals_one_process(ranks, replace(split, z_loss=0.2))
