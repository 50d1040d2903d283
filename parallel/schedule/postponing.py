"""Delays each transfer to a moment when its sender and receiver post it almost together.

On a GPU, a posted send or receive is a kernel that holds SMs until the other half comes, and slows
the compute beside it. A transfer that is not needed yet can wait for a better moment.
"""

from bisect import bisect_right
from collections.abc import Sequence

from parallel.schedule.costs import Costs
from parallel.schedule.orders import Orders
from parallel.schedule.program import Op
from parallel.schedule.simulator import Span, Timeline

Departures = dict[tuple[int, int, bool], float]  # by producing stage, micro-batch, is a gradient

_MOST_PASSES = 3  # a transfer is delayed by at most this many passes, on either rank


def late_departures(
    orders: Orders, stage_ranks: Sequence[int], timeline: Timeline, costs: Costs
) -> Departures:
    """For each transfer, the moment with the least waiting at which it still delays no compute."""
    spans = {
        (action.stage, action.microbatch, action.op is not Op.FORWARD): span
        for order, own in zip(orders, timeline.spans, strict=True)
        for action, span in zip(order, own, strict=True)
        if action.op is not Op.BACKWARD_WEIGHT
    }
    ranks = [_Computes(own) for own in timeline.spans]
    departures = {}
    for (stage, microbatch, gradient), (_, ready) in spans.items():
        consumer = stage - 1 if gradient else stage + 1
        if 0 <= consumer < len(stage_ranks):
            pair = ranks[stage_ranks[stage]], ranks[stage_ranks[consumer]]
            latest = spans[consumer, microbatch, gradient][0] - costs[stage - gradient].link
            later = [end for rank in pair for end in rank.ends_after(ready) if end <= latest]
            if later:
                waits = ((_waiting(*pair, moment), moment) for moment in (ready, *later))
                departures[stage, microbatch, gradient] = min(waits)[1]
    return departures


class _Computes:
    """One rank's passes. A transfer is posted after the last pass that ends by its moment."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans, self.ends = spans, [end for _, end in spans]

    def ends_after(self, moment: float) -> list[float]:
        first = bisect_right(self.ends, moment)
        return self.ends[first : first + _MOST_PASSES]

    def next_start(self, moment: float) -> float:
        """The start of the first pass that overlaps a transfer posted for this moment."""
        index = bisect_right(self.ends, moment)
        return self.spans[index][0] if index < len(self.spans) else moment


def _waiting(sender: _Computes, receiver: _Computes, moment: float) -> float:
    """The compute time that overlaps one half of the transfer while it waits for the other."""
    return sum(max(0.0, moment - rank.next_start(moment)) for rank in (sender, receiver))
