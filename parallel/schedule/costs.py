"""What a schedule needs to know about a stage."""

from collections.abc import Sequence
from typing import NamedTuple

from parallel.schedule.program import Op


class StageCost(NamedTuple):
    """The price of one micro-batch on one stage, in any one unit of time and one of memory."""

    forward: float = 1.0
    backward_input: float = 1.0
    backward_weight: float = 1.0
    link: float = 0.0  # a transfer, either way, over the boundary after this stage
    saved: float = 1.0  # memory held from the forward until the input gradient
    deferred: float = 1.0  # memory held from the input gradient until the weight gradient


Costs = Sequence[StageCost]


def durations(costs: Costs) -> dict[Op, list[float]]:
    """For each kind of compute, its time on each stage."""
    return {
        Op.FORWARD: [cost.forward for cost in costs],
        Op.BACKWARD: [cost.backward_input + cost.backward_weight for cost in costs],
        Op.BACKWARD_INPUT: [cost.backward_input for cost in costs],
        Op.BACKWARD_WEIGHT: [cost.backward_weight for cost in costs],
    }


def link_times(stage_ranks: Sequence[int], costs: Costs) -> list[float]:
    """The transfer time after each stage; none where the next stage is on the same rank."""
    following = [*stage_ranks[1:], stage_ranks[-1]]
    return [
        cost.link if rank != next_rank else 0.0
        for cost, rank, next_rank in zip(costs, stage_ranks, following, strict=True)
    ]
