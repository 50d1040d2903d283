"""With LoRA or frozen weights too, every mix of parallelism equals one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from conf.schema import LoraConfig, MoeShape
from model.assembled import model_parameters
from parallel.planner import make_plan
from parallel.schedule import Op
from support.errors import UserError
from tests.marks import slow
from tests.one_process import OneProcess, tiny
from tests.parallel.harness import (
    adamw,
    assert_equals_one_process,
    case,
    compute_gradients,
    report,
    train_step,
)
from tests.parallel.test_experts import LATENT, PLAIN, SHARED

LORA = {"lora": LoraConfig(3, 5.0)}
QUERIES_AND_VALUES = {"lora": LoraConfig(2, 7.0, ["q_proj", "v_proj", "down_proj"])}


@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        ("1f1b", {"tp": 2, "tp_chunks": 5}),
        ("zbv", {"tp": 2, "sequence_parallel": True, "tp_chunks": 4, "recompute": "selective"}),
        ("zero_bubble", {"dp": 2, "shard": "optimizer", "recompute": "full", "offload": True}),
        ("gpipe", {"dp": 2, "shard": "full", "recompute": "full"}),
        slow("1f1b", {"dp": 2, "tp": 2, "shard": "none", "mask_documents": True}),
        slow("1f1b", {"dp": 2, "tp": 2, "shard": "full", "sequence_parallel": True}),
    ],
)
@pytest.mark.parametrize("lora", [LORA, QUERIES_AND_VALUES], ids=["all", "some"])
def test_lora(ranks, schedule, settings, lora):
    model = {**lora, "family": "qwen2", "tie_embeddings": True}
    assert_equals_one_process(ranks, case("E|t|tm|L", schedule, model, pp=2, **settings))


@pytest.mark.parametrize(
    ("schedule", "tokens", "tied", "settings"),
    [
        ("zbv", [0, 3, 49, 50, 51, 100], True, {"tp": 2, "sequence_parallel": True}),
        ("1f1b", [7, 9], False, {"tp": 2}),  # one tp rank has none of them
        ("zero_bubble", [3, 60, 61], True, {"dp": 2, "shard": "optimizer"}),
        ("1f1b", [60], True, {"dp": 2, "shard": "full"}),  # one dp rank holds no row
        slow("gpipe", [3, 60, 61], False, {"dp": 2, "tp": 2, "shard": "full"}),
        slow("1f1b", [3, 60, 61], True, {"cp": 2, "recompute": "full"}),
    ],
)
def test_token_rows_and_a_whole_m_layer_beside_lora(ranks, schedule, tokens, tied, settings):
    model = {"lora": LoraConfig(3, 5.0, [], tokens, 1), "tie_embeddings": tied}
    split = case("E|tm|m|L", schedule, model, pp=2, seq_len=12, **settings)
    table = model_parameters(split.setup.architecture)
    whole = {name for name, spec in table.items() if spec.spread.trains and spec.role != "adapter"}
    assert whole == {name for name in table if name.startswith("mtp.1.")}
    assert table["embedding.token_delta"].shape == (len(tokens), 16)
    assert_equals_one_process(ranks, split)


@pytest.mark.parametrize("model", [LATENT, slow(SHARED)], ids=["latent", "shared"])
@pytest.mark.parametrize("settings", [{"tp": 2}, slow({"dp": 2, "shard": "full"})])
def test_lora_beside_frozen_experts(ranks, model, settings):
    assert_equals_one_process(ranks, case("Et|tmL", model=model | LORA, pp=2, ep=2, **settings))


@pytest.mark.parametrize(
    ("layout", "schedule", "model", "settings"),
    [
        ("EttmL", "1f1b", {}, {"tp": 2, "sequence_parallel": True, "tp_chunks": 2}),
        ("EttmL", "1f1b", LORA, {"cp": 2}),
        ("EttL", "1f1b", {"tie_embeddings": True}, {"dp": 2, "shard": "full", "recompute": "full"}),
        ("Et|t|t|tL", "dualpipev", PLAIN | LORA, {"pp": 2, "dp": 2, "ep": 2, "microbatches": 4}),
        slow("Et|tmL", "zero_bubble", LATENT, {"pp": 2, "tp": 2, "ep": 2}),
        slow("Et|t|t|tL", "zbv", {"freeze": ["embedding", "layers"]}, {"pp": 2, "offload": True}),
    ],
)
def test_a_loss_on_replies_alone(ranks, layout, schedule, model, settings):
    split = case(layout, schedule, model, mask_documents=True, **settings)
    assert_equals_one_process(ranks, replace(split, replies_only=True))


ON_EXPERTS = {"lora": LoraConfig(3, 5.0, ["experts", "o_proj"])}
ONE_A = {"lora": LoraConfig(2, 5.0, ["experts"], gate_up_rank=3)}
NF4 = {"quantize": "nf4", "hidden_size": 64, "head_dim": 32, "ffn_size": 128}
NF4_EXPERTS = NF4 | ON_EXPERTS | {"moe": MoeShape(4, 2, 64, 64)}


@pytest.mark.parametrize(
    ("schedule", "model", "settings"),
    [
        ("zero_bubble", PLAIN | ON_EXPERTS, {"pp": 2, "dp": 2, "ep": 2}),
        ("1f1b", SHARED | ONE_A, {"tp": 2, "ep": 2, "sequence_parallel": True}),
        ("1f1b", PLAIN | ONE_A, {"dp": 2, "shard": "full", "recompute": "full"}),
        slow("1f1b", LATENT | ON_EXPERTS, {"dp": 2, "tp": 2, "ep": 2, "shard": "optimizer"}),
        slow("1f1b", PLAIN | ON_EXPERTS, {"cp": 2, "dp": 2, "ep": 4, "shard": "full"}),
        slow("gpipe", PLAIN | ON_EXPERTS, {"pp": 2, "offload": True, "recompute": "selective"}),
        ("zero_bubble", NF4 | LORA, {"pp": 2, "tp": 2, "sequence_parallel": True, "tp_chunks": 2}),
        ("1f1b", NF4_EXPERTS, {"dp": 3, "shard": "optimizer"}),  # shards end inside blocks
        slow("1f1b", NF4_EXPERTS, {"dp": 2, "tp": 2, "ep": 2, "shard": "full"}),
        slow("1f1b", NF4_EXPERTS, {"pp": 2, "cp": 2, "ep": 2, "recompute": "full"}),
        slow("1f1b", NF4 | {"freeze": ["mlp", "k_proj"]}, {"tp": 2, "offload": True}),
    ],
)
def test_adapters_on_experts_and_a_4_bit_base(ranks, schedule, model, settings):
    layout = "Et|tmL" if "pp" in settings else "EttmL"
    assert_equals_one_process(ranks, case(layout, schedule, model, **settings), tolerance=1e-4)


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_nf4_in_bf16_keeps_its_codes(ranks, shard):
    model = NF4 | LORA | {"family": "qwen3"}
    low = case("EtL", model=model, dp=2, shard=shard, precision="bf16")
    assert_equals_one_process(ranks, low, tolerance=0.1)


def rows_of_logits(case):
    engine, rows = case.engine(), []
    head = engine.stages[0].lm_head
    logits = head.logits
    head.logits = lambda hidden, *more: rows.append(len(hidden)) or logits(hidden, *more)
    compute_gradients(engine, case.own_samples(engine))
    return sum(rows)


def test_the_head_computes_logits_only_for_tokens_that_carry_a_loss(ranks):
    chat = replace(case("EtL"), replies_only=True)
    scored = chat.scored(chat.samples()[0])[:, 1:]
    assert 0 < ranks.run(1, rows_of_logits, chat)[0] == scored.sum() < scored.size


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_lora_in_bf16(ranks, shard):
    model = {"lora": LoraConfig(3, 5.0, tokens=[3, 60])}
    low = case("EttL", model=model, dp=2, shard=shard, precision="bf16")
    assert_equals_one_process(ranks, low, tolerance=0.08)


@pytest.mark.parametrize(
    "freeze",
    [
        ["embedding", "layers.0", "layers.1.self_attn"],
        ["embedding", "layers", "norm", "lm_head"],
        ["k_proj", "up_proj", "*norm", "lm_head"],
        slow(["embedding", "layers", "mtp"]),
        slow(["layers.1", "mtp", "q_proj.bias"]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("schedule", "settings"),
    [("zbv", {"tp": 2, "overlap_p2p": False}), ("1f1b", {"dp": 2, "shard": "full"})],
)
def test_frozen_weights(ranks, freeze, schedule, settings):
    model = {"freeze": freeze, "attention_bias": True}
    assert_equals_one_process(ranks, case("Et|t|m|L", schedule, model, pp=2, **settings))


def test_frozen_experts_or_routers(ranks):
    for freeze in (["experts"], ["embedding", "layers.0", "gate"]):
        model = {**PLAIN, "freeze": freeze}
        assert_equals_one_process(ranks, case("Et|tL", model=model, pp=2, dp=2, ep=2))


def test_freezing_changes_no_other_gradient():
    shape = tiny(mtp_layers=1, attention_bias=True)
    whole, part = (
        OneProcess(shape),
        OneProcess(replace(shape, freeze=["layers.0", "v_proj", "norm"])),
    )
    for model in (whole, part):
        model.backward(case("EtL").samples()[0])
    assert 0 < len(part.gradients) < len(whole.gradients)
    torch.testing.assert_close(part.gradients, {n: whole.gradients[n] for n in part.gradients})


def test_a_part_of_the_experts_cannot_be_frozen():
    with pytest.raises(UserError, match=r"Freeze all of layers\.0\.mlp\.experts"):
        model_parameters(tiny(**PLAIN, freeze=["experts.1"]))


def three_steps(case):
    engine = case.engine()
    optimizer = adamw(engine)
    for step in range(3):
        train_step(engine, case.own_samples(engine, step), optimizer, 0.01)
    frozen = [shard for shard in engine.weights.shards if shard.is_frozen]
    held = {(shard.master.dtype, shard.grad.numel()) for shard in frozen}
    return (
        report(engine, "master"),
        held,
        sum(len(flat) for _, flat in optimizer.tensors["exp_avg"]),
    )


def test_copies_of_a_factor_stay_equal_and_frozen_weights_have_no_state(ranks):
    split = case("EtL", model=LORA, tp=2, sequence_parallel=True, precision="bf16")
    (first, held, moments), (second, *_) = ranks.run(2, three_steps, split)
    start = OneProcess(split.setup.architecture).weights
    copies = [(one, other) for one, other in zip(first, second, strict=True) if not other[3]]
    assert sum("lora" in one[0] for one, _ in copies) == 7
    for (name, _, values, _), other in copies:
        assert np.array_equal(values, other[2])
        assert np.array_equal(values, start[name].numpy()) != ("lora" in name)
    assert held == {(torch.bfloat16, 0)}
    assert moments < 1.2 * sum(values.size for name, _, values, _ in first if "lora" in name)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_stages_before_the_first_trained_weight_run_no_backward(schedule):
    frozen = case("Et|t|t|L", schedule, {"freeze": ["embedding", "layers.0", "layers.1"]}, pp=4)
    ranks = frozen.program().ranks
    assert {action.op for action in ranks[0] + ranks[1]} == {Op.FORWARD, Op.SEND, Op.RECV}
    assert [any(action.gradient for action in own) for own in ranks] == [False, False, True, True]


def test_the_search_gives_frozen_layers_to_fewer_ranks():
    def first_stage(freeze):
        shape = {"hidden_size": 512, "head_dim": 128, "ffn_size": 2048, "freeze": freeze}
        setup = case("Et*12L", model=shape, seq_len=256, microbatches=16).setup
        return make_plan(replace(setup, pp=2), "auto", "1f1b", 1, None).layout.stages[0]

    assert first_stage([]) == "E" + "t" * 6
    assert first_stage(["embedding", "layers.[0-5]"]) == "E" + "t" * 8
