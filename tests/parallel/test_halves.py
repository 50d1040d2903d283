"""A stage may end between a layer's attention and its feed-forward network."""

from dataclasses import dataclass, replace

import pytest

from conf.schema import LoraConfig, MoeShape
from model.assembled import Model
from model.blocks.decoder import DecoderLayer
from model.layout import megatron_refusal, parse_layout
from parallel.planner import make_plan, model_flops
from parallel.planner.costs import CostModel
from parallel.planner.plan import shapes_of
from parallel.planner.search import search_whole_layers
from parallel.planner.splits import halved_splits
from parallel.schedule.schedules import BUILT_IN, find_schedule
from parallel.setup import Setup
from support.errors import UserError
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case
from tests.parallel.test_hybrids import MODELS

EXPERTS = {"moe": MoeShape(4, 2, 10, 7)}


@pytest.mark.parametrize(
    ("layout", "schedule", "model", "settings"),
    [
        ("Ea|fta|f|mL", "zbv", {"tie_embeddings": True}, {"recompute": "selective"}),
        ("Ea|fa|f|L", "1f1b", MODELS["gemma4"], {"dp": 2, "ep": 2, "shard": "full"}),
        # The first stage trains nothing, although its layer does.
        ("Ea|ftL", "zero_bubble", {"freeze": ["embedding", "self_attn", "input_layernorm"]}, {}),
        slow("E|a||fa|f|L", "zero_bubble", EXPERTS, {"offload": True, "recompute": "full"}),
        slow("Eta|ftL", "1f1b", {"lora": LoraConfig(2)}, {"tp": 2, "sequence_parallel": True}),
        slow("Ea|fa|fa|fL", "dualpipev", MODELS["qwen3_next"], {"cp": 2, "ep": 2}),
        slow("Ea|fa|fa|fL", "gpipe", MODELS["gpt_oss"], {"dp": 2, "shard": "optimizer"}),
    ],
)
def test_cut_layers_give_one_process_s_gradients(ranks, layout, schedule, model, settings):
    assert_equals_one_process(ranks, case(layout, schedule, model, pp=2, **settings), 5e-5)


def test_halves_on_one_stage_are_a_whole_layer():
    layout = parse_layout("E(af)*2 A|F a|f L", 3, num_layers=4)
    assert str(layout) == "Etta|fa|fL" and layout.num_layers == 4
    assert [block.number for block in layout.blocks[1]] == [2, 3]
    assert "cannot cut" in megatron_refusal(layout, 3)


@pytest.mark.parametrize("text", ["Ea|tL", "Et|fL", "Eta|L", "Ef|aL", "Eaa|ffL", "Ea|mfL"])
def test_a_half_needs_its_other_half(text):
    with pytest.raises(UserError, match="decoder layer"):
        parse_layout(text, 2)


def test_the_halves_cost_what_the_layer_does():
    setup = case("EttL", model=EXPERTS).setup
    model, whole, cut = CostModel(setup), parse_layout("Et|tL", 2), parse_layout("Ea|ftL", 2)
    layer, halves = whole.blocks[0][1], [cut.blocks[0][1], cut.blocks[1][0]]
    assert model_flops(setup, halves) == model_flops(setup, [layer])
    assert sum(model.cost_of(half).size.own.held for half in halves) == (
        model.cost_of(layer).size.own.held
    )


def five_layers_on_two_ranks():
    shape = Model(5, 4096, 32, 8, 128, 14336, 256)
    return Setup(shape, 4096, 1, 16, pp=2, device="cuda", precision="bf16")


def test_auto_cuts_a_layer_only_where_that_is_faster():
    odd = five_layers_on_two_ranks()
    plan, shapes = (
        make_plan(odd, "auto", "zero_bubble", 1, None),
        shapes_of(odd, "auto", "zero_bubble", 1, BUILT_IN),
    )
    whole = search_whole_layers(CostModel(odd), shapes, float("inf"))
    assert str(plan.layout) == "Etta|fttL" and plan.step_seconds < 0.95 * whole.step_seconds
    even = replace(odd, architecture=replace(odd.architecture, num_layers=6))
    assert str(make_plan(even, "auto", "zero_bubble", 1, None).layout) == "Et*3|t*3L"


def test_the_cuts_of_a_very_deep_model_stop_shifting():
    """With one micro-batch they would drift by thousands of halves, two at a time."""
    setup = five_layers_on_two_ranks()
    deep = replace(setup, architecture=replace(setup.architecture, num_layers=4096), microbatches=1)
    for first, second in halved_splits(CostModel(deep), find_schedule("1f1b"), 2):
        assert first + second == 8192 and abs(first - 4096) < 300


def test_a_plug_in_s_own_class_of_layer_stays_whole():
    @dataclass(frozen=True)
    class SideBySide(DecoderLayer):
        pass

    setup = five_layers_on_two_ranks()
    specs = setup.architecture.specs
    own = SideBySide(specs.layers[0].attention, specs.layers[0].mlp, specs.layers[0].norm)
    vars(setup.architecture)["specs"] = replace(specs, layers=(own,) * 5)
    assert not make_plan(setup, "auto", "zero_bubble", 1, None).layout.cuts_layers
    with pytest.raises(UserError, match="Write t in place of a and f"):
        make_plan(setup, parse_layout("Etta|fttL", 2), "zero_bubble", None, None)
