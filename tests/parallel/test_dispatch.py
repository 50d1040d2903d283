"""A token goes once to each rank and each node that has any of its experts."""

import numpy as np
import pytest
import torch

from conf.schema import MoeShape
from model.blocks.router import Router
from model.ops.kernels.routing import Rule, choose_experts, count_choices
from parallel.all_to_all import AllToAllGroup
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case, compute_gradients
from tests.parallel.test_experts import LATENT

WIDE = {"moe": MoeShape(12, 5, 6)}


@pytest.mark.parametrize(
    ("schedule", "model", "settings"),
    [
        ("1f1b", WIDE, {"dp": 4, "ep": 4}),
        slow("1f1b", WIDE, {"dp": 6, "ep": 6, "recompute": "full"}),
        slow("1f1b", WIDE, {"dp": 3, "tp": 2, "ep": 6, "gpus_per_node": 3, "shard": "full"}),
        slow("1f1b", {"moe": MoeShape(4, 1, 6)}, {"dp": 4, "ep": 4, "seq_len": 2}),
        slow("dualpipev", LATENT, {"pp": 2, "dp": 4, "ep": 4, "microbatches": 4}),
    ],
)
def test_gradients_across_nodes_equal_one_process(ranks, schedule, model, settings):
    split = case(
        "Et|t|t|L" if "pp" in settings else "EttL",
        schedule,
        model,
        **{"gpus_per_node": 2} | settings,
    )
    assert split.setup.ep_on_node > 1
    assert_equals_one_process(ranks, split)


def choices_and_first_sizes(split):
    engine, seen, sizes = split.engine(), [], []
    (router,) = engine.stages[0].routers.values()
    router.register_forward_hook(lambda _, inputs, output: seen.append(output[1].numpy()))
    start = AllToAllGroup.start_exchange

    def noting(group, rows, sent, received):
        sizes.append(sent)
        return start(group, rows, sent, received)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AllToAllGroup, "start_exchange", noting)
        compute_gradients(engine, split.own_samples(engine))
    return seen[0], sizes


@pytest.mark.parametrize("on_node", [2, 4])
def test_no_token_crosses_to_a_rank_or_node_twice(ranks, on_node):
    split = case("EtL", model=WIDE, dp=4, ep=4, microbatches=1, gpus_per_node=on_node)
    span = 6 if on_node == 2 else 3
    for rank, (choices, sizes) in enumerate(ranks.run(4, choices_and_first_sizes, split)):
        expected = np.zeros(4, int)
        for stop in (stop for own in choices // span for stop in set(own)):
            expected[stop * 2 + rank % 2 if on_node == 2 else stop] += 1
        assert sizes[0] == sizes[1] == expected.tolist()
        if on_node == 2:  # what it passes on stays in its node
            assert sum(sizes[2]) == sum(sizes[2][rank // 2 * 2 :][:2]) > 0


@pytest.mark.parametrize(
    ("rule", "hidden", "ranks_in_all", "on_node", "most"),
    [
        (Rule(128, 8), 2048, 8, 1, 0.7),  # Qwen3-30B-A3B, between ranks
        (Rule(256, 8, "sigmoid", groups=8, top_groups=4), 7168, 64, 8, 0.5),  # DeepSeek-V3, nodes
    ],
)
def test_the_share_of_bytes_that_is_left(rule, hidden, ranks_in_all, on_node, most):
    logits = torch.randn(4096, rule.experts, generator=torch.Generator().manual_seed(0))
    choices = choose_experts(logits, torch.zeros(rule.experts), rule)[1][0]
    rows = count_choices(choices, None, rule.experts, ranks_in_all, on_node)[::on_node, -1].sum()
    rows = int(rows)
    share = rows * (2 * hidden + 8 * rule.top_k) / (choices.numel() * (2 * hidden + 4))
    print(f"{share:.3f} of the bytes of one row for each expert")
    assert share <= most
    planned = Router(hidden, *rule).reached(ranks_in_all // on_node)
    assert planned == pytest.approx(rows / len(choices), rel=0.02)
