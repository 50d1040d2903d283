"""The work that parts report to the planner."""

import pytest

from conf.schema import MoeShape
from model.blocks.costs import Workload
from tests.one_process import tiny


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_shared_expert_adds_products_but_no_sum_over_tp(sequence_parallel):
    """Each tp rank has all of it, and runs it on its own tokens."""
    work = Workload(2, 16, tp=2, sequence_parallel=sequence_parallel)
    models = (tiny(moe=MoeShape(4, 2, 8, shared_ffn_size=width)) for width in (0, 8))
    without, shared = (model.specs.layers[0].mlp.effort(work) for model in models)
    assert shared.forward.products > without.forward.products
    assert shared.forward.tp_sums == without.forward.tp_sums
    assert shared.backward_input.tp_sums == without.backward_input.tp_sums
