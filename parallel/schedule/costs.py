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
    # The parts of the two passes that wait for an all-to-all, which other compute could hide.
    forward_wait: float = 0.0
    backward_wait: float = 0.0


Costs = Sequence[StageCost]


def durations(costs: Costs) -> dict[Op, list[float]]:
    """For each kind of compute, its time on each stage."""
    return {
        Op.FORWARD: [cost.forward for cost in costs],
        Op.BACKWARD: [cost.backward_input + cost.backward_weight for cost in costs],
        Op.BACKWARD_INPUT: [cost.backward_input for cost in costs],
        Op.BACKWARD_WEIGHT: [cost.backward_weight for cost in costs],
    }


def pair_duration(back: StageCost, forth: StageCost) -> float:
    """The time of a backward and a forward that overlap each other's all-to-alls."""
    backward = back.backward_input + back.backward_weight
    if not (back.forward_wait and forth.forward_wait):
        return backward + forth.forward
    # The pass with more layers runs its extra layers without overlap.
    layers = min(back.forward_wait, forth.forward_wait)
    of_back, of_forth = layers / back.forward_wait, layers / forth.forward_wait
    hidden = min(of_back * back.backward_wait, of_forth * (forth.forward - forth.forward_wait))
    hidden += min(of_forth * forth.forward_wait, of_back * (backward - back.backward_wait))
    return backward + forth.forward - hidden


def link_times(stage_ranks: Sequence[int], costs: Costs) -> list[float]:
    """The transfer time after each stage; none where the next stage is on the same rank."""
    following = [*stage_ranks[1:], stage_ranks[-1]]
    return [
        cost.link if rank != next_rank else 0.0
        for cost, rank, next_rank in zip(costs, stage_ranks, following, strict=True)
    ]
