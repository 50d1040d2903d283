"""The search over all settings, and the links that it prices."""

import math
from dataclasses import replace
from itertools import product

import pytest

from conf.schema import MoeConfig
from model.assembled import Model
from parallel.planner import make_plan
from parallel.planner.auto import SETTINGS, Space, search_everything
from parallel.planner.hardware import Bandwidths
from parallel.setup import Setup, Speeds, check_degrees
from support.errors import UserError

SMALL = Model(4, 256, 4, 2, 64, 768, 8192, 0, False)
WIDE = Model(4, 4096, 32, 8, 128, 14336, 32000, 0, False)
ROUTED = replace(WIDE, moe=MoeConfig(experts=8, top_k=2, ffn_size=4096))
ON_GPUS = {"device": "cuda", "precision": "bf16", "gpu": "H100"}
GIB = 2**30


def space_of(model, ranks, batch, limit=None, fixed=(), seq_len=256, **settings):
    base = Setup(model, seq_len, 1, 1, **settings)
    return Space(base, frozenset(SETTINGS).difference(fixed), ranks, batch, lambda setup: limit)


def every_setup(space):
    """Listed apart from the search's own space, with what that leaves out as never faster."""
    counts = [n for n in range(1, space.ranks + 1) if space.ranks % n == 0]
    sizes = range(1, space.global_batch_size + 1)
    others = (False, True), ("none", "optimizer", "full"), ("none", "selective", "full"), sizes
    for values in product(*[counts] * 5, *others):
        own = dict(zip(SETTINGS, values, strict=True))
        count, rest = divmod(space.global_batch_size, own["dp"] * own["micro_batch_size"])
        units = space.base.fsdp_units if own["shard"] == "full" else frozenset()
        setup = replace(space.base, **own, microbatches=count, fsdp_units=units)
        has_copies = setup.dp * setup.cp > 1 or setup.shard == "none"
        if setup.world_size == space.ranks and not rest and has_copies:
            yield setup


def shortest_step(space, limit):
    best = math.inf
    for setup in every_setup(space):
        try:
            check_degrees(setup)
            best = min(best, make_plan(setup, "auto", "auto", None, limit).step_seconds)
        except UserError:
            continue
    return best


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "ranks", "batch", "limit", "settings"),
    [
        (SMALL, 2, 2, None, {}),
        (WIDE, 2, 2, 15 * GIB, {**ON_GPUS, "seq_len": 8192}),
        (SMALL, 4, 4, 45 * 2**20, {}),
        (WIDE, 4, 4, None, {**ON_GPUS, "seq_len": 2048, "gpus_per_node": 2}),
        (ROUTED, 4, 4, 14 * GIB, {**ON_GPUS, "seq_len": 4096}),
    ],
)
def test_the_pick_is_within_two_percent_of_trying_everything(model, ranks, batch, limit, settings):
    space = space_of(model, ranks, batch, limit, **settings)
    (setup, plan), *_ = search_everything(space)
    assert setup.world_size == ranks and plan.peak_bytes <= (limit or math.inf)
    assert plan.step_seconds == pytest.approx(shortest_step(space, limit), rel=0.02)


@pytest.mark.system
def test_a_long_program_is_planned_only_where_no_shorter_one_fits(monkeypatch):
    def passes(entries):
        return [len(plan.layout.stages) * setup.microbatches for setup, plan in entries]

    def search(**fixed):
        space = space_of(WIDE, 4, 16, None, [*fixed, "micro_batch_size"], **fixed, **ON_GPUS)
        return passes(search_everything(space))

    assert max(search()) > 16
    monkeypatch.setattr("parallel.planner.auto.space._LONG_PROGRAM", 16)
    assert max(search()) <= 16
    assert search(pp=4) == [4 * 16]
    monkeypatch.setattr("parallel.planner.auto.space._LONGEST_PROGRAM", 63)
    assert search(pp=4) == []


def test_fixed_settings_stay_in_the_winner_and_the_runners_up():
    fixed = {"tp": 2, "recompute": "full"}
    entries = search_everything(space_of(SMALL, 4, 4, fixed=fixed, **fixed))
    assert len(entries) > 1
    assert {(setup.tp, setup.recompute) for setup, _ in entries} == {(2, "full")}


def test_a_limit_of_zero_is_a_limit():
    (_, plan), *_ = search_everything(space_of(SMALL, 2, 2, limit=0))
    assert plan.is_over(0)


def test_each_group_is_priced_by_the_links_that_it_crosses():
    def rates(**degrees):
        return Bandwidths(Setup(ROUTED, 256, 1, 1, **ON_GPUS, **degrees))

    nvlink, adapter = 0.78 * 450e9, 0.9 * 50e9
    one_node, four_nodes = rates(pp=2, dp=2, tp=2), rates(pp=2, dp=2, tp=8, ep=16)
    assert (one_node.tp, one_node.dp) == pytest.approx([nvlink] * 2)
    assert one_node.pp(0, 1) == 50e9  # its two thread blocks cannot fill NVLink
    assert (four_nodes.dp, four_nodes.pp(0, 1)) == pytest.approx([adapter] * 2)
    assert four_nodes.tp == pytest.approx(nvlink)
    assert four_nodes.ep == pytest.approx(adapter * 15 / 8)  # 7 of its 15 peers are near
    assert rates(dp=16, gpus_per_node=2).dp == pytest.approx(2 * adapter)
    assert rates(dp=2, tp=8, speeds=Speeds(network_gbps=100)).dp == pytest.approx(adapter / 4)
    assert rates(dp=2, tp=8, speeds=Speeds(dp_gbps=80)).dp == pytest.approx(10e9)
