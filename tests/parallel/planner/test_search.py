"""`layout=auto` and `schedule=auto`."""

import math
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import pytest

from model.assembled import Model
from model.layout import Layout, parse_layout
from parallel.planner import NothingFits, make_plan, model_flops
from parallel.planner.costs import CostModel
from parallel.planner.estimate import estimate
from parallel.setup import Setup, Speeds
from support.errors import UserError
from tests.parallel.schedule import SCHEDULES

MIB = 2**20


def setup_of(layers=8, vocab=8192, mtp=0, tied=False, **settings):
    architecture = Model(layers, 256, 8, 4, 32, 768, vocab, mtp, tied)
    usual = {"seq_len": 256, "micro_batch_size": 2, "microbatches": 4, "pp": 2}
    return Setup(architecture, **usual | settings)


def every_layout(architecture, stages):
    blocks = architecture.blocks
    for cuts in combinations_with_replacement(range(1, len(blocks)), stages - 1):
        yield Layout(tuple(blocks[a:b] for a, b in pairwise((0, *cuts, len(blocks)))))


def shortest_step(setup, schedules, depths, limit):
    model, best = CostModel(setup), math.inf
    for depth in depths:
        for layout in every_layout(setup.architecture, depth * setup.pp):
            for schedule in schedules:
                pipeline = model.price(layout, schedule)
                if max(pipeline.loads) * setup.microbatches < best:  # else one rank alone is slower
                    # Where transfers block, an order in less memory can be the faster one.
                    for frugal in {False, not setup.overlap_p2p}:
                        plan = estimate(pipeline, limit, frugal)
                        best = min(best, plan.step_seconds) if plan.peak_bytes <= limit else best
    return best


@pytest.mark.parametrize(
    ("setup", "schedule", "depths", "limit"),
    [
        (setup_of(layers=4), "auto", (1, 2, 3), None),
        (setup_of(microbatches=8), "1f1b", (2,), 160 * MIB),
        (setup_of(microbatches=6), "zbv", (2,), 170 * MIB),
        (setup_of(layers=6, mtp=1, tied=True, pp=4, vocab=32000), "auto", (1,), None),
        (
            setup_of(layers=5, speeds=Speeds(link_gbps=0.5), overlap_p2p=False),
            "zero_bubble",
            (2,),
            None,
        ),
        (setup_of(layers=5, mtp=2, recompute="full"), "auto", (2,), 110 * MIB),
        # Too many splits for the search to list them all.
        (setup_of(layers=7, pp=3, seq_len=64), "1f1b", (2,), None),
        (setup_of(layers=14, pp=4, vocab=16000), "zero_bubble", (1,), None),
    ],
)
def test_auto_is_within_one_percent_of_trying_everything(setup, schedule, depths, limit):
    plan = make_plan(setup, "auto", schedule, depths[0] if len(depths) == 1 else None, limit)
    schedules = SCHEDULES if schedule == "auto" else [schedule]
    best = shortest_step(setup, schedules, depths, limit or math.inf)
    if plan.layout.cuts_layers:  # which the others never do
        assert plan.step_seconds < 0.99 * best
    else:
        assert plan.step_seconds == pytest.approx(best, rel=0.01)
    assert plan.peak_bytes <= (limit or math.inf)


def test_auto_gives_the_rank_with_the_head_fewer_layers():
    setup = setup_of(microbatches=8)
    plan, even = (make_plan(setup, layout, "1f1b", 1, None) for layout in ("auto", "even"))
    assert (str(plan.layout), str(even.layout)) == ("Et*5|t*3L", "Et*4|t*4L")
    assert plan.step_seconds < 0.93 * even.step_seconds


@pytest.mark.parametrize("limit", [None, 170 * MIB])
def test_naming_autos_answer_gives_the_same_program(limit):
    setup = setup_of(layers=6)
    found = make_plan(setup, "auto", "auto", None, limit)
    layout = parse_layout(str(found.layout), setup.pp)
    assert make_plan(setup, layout, found.schedule, None, limit) == found


def test_a_split_schedule_trades_speed_for_memory_down_to_the_limit():
    setup, layout = setup_of(microbatches=8), parse_layout("Et*3|t*3|tt|L", 2)
    free = make_plan(setup, layout, "zbv", None, None)
    tight = make_plan(setup, layout, "zbv", None, limit := int(0.85 * free.peak_bytes))
    assert tight.peak_bytes <= limit and tight.overflow is None
    assert tight.step_seconds > free.step_seconds


def test_when_nothing_fits_the_fullest_rank_and_its_excess_are_named():
    setup, layout = setup_of(), parse_layout("Et|t*7L", 2)
    free = make_plan(setup, layout, "1f1b", None, None)
    limit = free.memory[1].peak - 20 * MIB
    plan = make_plan(setup, layout, "1f1b", None, limit)
    assert "rank 1 needs" in plan.overflow and "20.0 MiB over" in plan.overflow
    with pytest.raises(
        NothingFits, match=r"(?s)rank \d needs .* over .*still needs.*raise parallel\.pp"
    ):
        make_plan(setup, "auto", "auto", 1, MIB)


def test_fully_sharded_weights_rule_out_the_split_schedules():
    setup = setup_of(dp=2, shard="full")
    assert make_plan(setup, "even", "auto", None, None).schedule == "1f1b"
    with pytest.raises(UserError, match=r"zbv cannot run with parallel\.shard=full"):
        make_plan(setup, "even", "zbv", None, None)


def test_an_absurd_program_is_refused_before_it_is_built():
    with pytest.raises(UserError, match="1,000,000,000 micro-batches"):
        make_plan(setup_of(microbatches=10**9), "auto", "auto", None, None)


def test_model_flops_are_six_for_each_weight_and_token_plus_attention():
    setup = setup_of(dp=3)
    matrices = 8 * 256 * (256 + 128 + 128 + 256 + 3 * 768) + 256 * 8192
    attention = 8 * 6 * 256 * 256  # for each layer 12 × width × context, of which half is masked
    assert model_flops(setup) == (6 * matrices + attention) * (3 * 4 * 2 * 256)
    assert model_flops(replace(setup, recompute="full", tp=2)) == model_flops(setup)


@pytest.mark.parametrize(("seq_len", "layers"), [(64, 3), (32768, 6)])
def test_a_hybrid_is_split_by_what_each_kind_of_layer_costs(seq_len, layers):
    """Attention is the cheaper kind on short samples, and by far the dearer on long ones."""
    kinds = ["linear_attention"] * 4 + ["full_attention"] * 4
    options = {"layer_types": kinds, "linear_num_value_heads": 8}
    hybrid = Model(8, 256, 8, 4, 32, 768, 256, family="qwen3_5", options=options)
    plan = make_plan(Setup(hybrid, seq_len, 1, 16, pp=2), "auto", "1f1b", 1, None)
    assert plan.layout.stages[0].count("t") == layers
