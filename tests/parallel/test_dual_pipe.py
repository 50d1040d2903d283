"""DualPipeV: its gradients, its pairs, and what a pair hides."""

import threading

import pytest
import torch

from model.layout import parse_layout
from parallel import all_to_all
from parallel.paired_passes import PairedPasses, Pass
from parallel.planner import make_plan
from parallel.schedule import BrokenProgram, Op, Program, StageCost, build_program, check, simulate
from parallel.setup import Setup, Speeds
from pipeloom.printing.timeline import svg_timeline, text_timeline
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case, compute_gradients
from tests.parallel.planner.test_auto import ON_GPUS, ROUTED
from tests.parallel.test_experts import LATENT, PLAIN, SHARED

EP = {"dp": 2, "ep": 2}


@pytest.mark.parametrize(
    ("layout", "model", "settings"),
    [
        ("Ett|t|tm|L", LATENT, {"pp": 2, **EP, "mask_documents": True, "shard": "optimizer"}),
        slow("Et||ttt|t|t|L", SHARED, {"pp": 2, **EP, "overlap_p2p": False}),
        slow("Et|tL", PLAIN, {"pp": 2, **EP, "microbatches": 4, "offload": True}),
        ("Ett|tmL", LATENT, {"tp": 2, "ep": 2, "sequence_parallel": True, "recompute": "full"}),
        ("Et|tL", PLAIN, {"cp": 2, "ep": 2, "recompute": "selective"}),
        ("Et|t|t|L", {"tie_embeddings": True}, {"pp": 2}),
        slow("Et|t|t|tL", {**PLAIN, "freeze": ["embedding", "layers.0"]}, {"pp": 2, **EP}),
        ("Et|t|t|L", PLAIN, {"pp": 2, **EP, "microbatches": 1}),
        slow("Et|t|t|t|t|t|m|L", LATENT, {"pp": 4, **EP, "microbatches": 9}),
    ],
)
def test_gradients_equal_one_process(ranks, layout, model, settings):
    settings = {"microbatches": 5, **settings}
    assert_equals_one_process(ranks, case(layout, "dualpipev", model, **settings))


def hidden_transfers(case):
    """For each transfer of rows, whether the other pass multiplied while it was under way."""
    engine, products, hidden = case.engine(), [], []
    kernels, transfer = engine._context.kernels, all_to_all._Transfer
    start, wait = transfer.start, transfer.wait

    def noting(product):
        return lambda *factors: (products.append(threading.get_ident()), product(*factors))[1]

    def starting(self, rows, back):
        self.since = len(products) if rows.shape[1] == case.setup.boundary_shape[1] else None
        return start(self, rows, back)

    def waiting(self):
        arrived = wait(self)
        if self.since is not None:
            hidden.append(bool(set(products[self.since :]) - {threading.get_ident()}))
        return arrived

    with pytest.MonkeyPatch.context() as patch:
        for name in ("project", "project_groups"):
            patch.setattr(kernels, name, noting(getattr(kernels, name)))
        patch.setattr(transfer, "start", starting)
        patch.setattr(transfer, "wait", waiting)
        compute_gradients(engine, case.own_samples(engine))
    return hidden


@pytest.mark.parametrize(("schedule", "pairs"), [("dualpipev", 6), ("zbv", 0)])
def test_each_transfer_of_a_pair_travels_behind_the_other_pass(ranks, schedule, pairs):
    paired = case("Ett|ttL", schedule, PLAIN, microbatches=4, **EP)
    for hidden in ranks.run(2, hidden_transfers, paired):
        assert (len(hidden), sum(hidden)) == (4 * 4 * 4, pairs * 2 * 4)


@pytest.mark.parametrize(("pp", "microbatches"), [(2, 8), (4, 9), (8, 20)])
def test_the_bubble_is_within_a_weight_gradient_of_the_published_one(pp, microbatches):
    """(pp − 1)(F&B + B − 3W), where B includes W."""
    program = build_program("dualpipev", 2 * pp, pp, microbatches)
    idle = simulate(program, [StageCost()] * 2 * pp).length - 6 * microbatches
    assert idle == pytest.approx((pp - 1) * (3 + 2 - 3), abs=1)
    assert len(program.pairs(0)) == 2 * microbatches - 3 * pp + 1


def test_the_checker_refuses_a_backward_without_a_partner():
    plain = build_program("1f1b", 2, 2, 3)
    with pytest.raises(BrokenProgram, match="no forward to pair with"):
        check(Program(plain.ranks, plain.stage_ranks, 3, paired=True))


def test_auto_takes_it_where_the_all_to_all_is_slow_and_draws_its_pairs():
    def planned(schedule, **links):
        setup = Setup(ROUTED, 4096, 1, 16, pp=2, dp=8, ep=8, shard="optimizer", **ON_GPUS, **links)
        return make_plan(setup, parse_layout("Et|t|t|tL", 2), schedule, None, None)

    slow_link, fast_link = Speeds(ep_gbps=300), Speeds(ep_gbps=1e6)
    slowed, plain = planned("auto", speeds=slow_link), planned("zbv", speeds=slow_link)
    assert (slowed.schedule, planned("auto", speeds=fast_link).schedule) == ("dualpipev", "zbv")
    assert 0 < slowed.spent.ep < 0.6 * plain.spent.ep
    assert slowed.spent.compute == pytest.approx(plain.spent.compute, rel=0.01)
    assert "XXX" in text_timeline(slowed, 100).plain and "pairs are" in svg_timeline(slowed)
    assert all(partner.op is Op.FORWARD for partner in slowed.program.pairs(0).values())


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_in_either_pass_ends_both(failing):
    pair, reached = PairedPasses(torch.device("cpu")), []

    def steps(own):
        for step in range(3):
            reached.append((own, step))
            if (own, step) == (failing, 1):
                raise ValueError("broken")
            pair.pause()

    with pytest.raises(ValueError, match="broken"):
        pair.run(Pass(lambda: steps(0)), Pass(lambda: steps(1)))
    assert reached == [(0, 0), (1, 0), (0, 1), (1, 1)][: 3 + failing]
    pair.run(Pass(lambda: reached.append("again")), Pass(pair.pause))
    assert reached[-1] == "again"
