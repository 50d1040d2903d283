"""DualPipeV (DeepSeek, 2025), for any number of stages and of micro-batches.

Time is cut into slots. In the steady phase a rank has one backward and one forward in each slot,
which form a pair. A backward outside that phase is split, so that its gradient leaves sooner.
"""

from collections import deque
from collections.abc import Iterable
from itertools import count, pairwise

from parallel.schedule.orders import Orders, folded_ranks, v_shape
from parallel.schedule.program import Action, Op

# A deferred weight gradient holds activations that recompute cannot drop. More of them gain little.
_LONGEST_LAG = 4


def dual_pipe(num_stages: int, pp: int, microbatches: int) -> Orders:
    ranks, period = folded_ranks(num_stages, pp), num_stages // pp
    down = _first_slots(ranks, period, 0)
    up = _first_slots(ranks[::-1], period, down[-1] + 1)[::-1]
    # With two stages per rank, the published warm-up lets forwards run ahead of their slots.
    published = v_shape(pp, microbatches) if period == 2 else None

    def slot(action: Action) -> int:
        firsts = down if action.op is Op.FORWARD else up
        return firsts[action.stage] + period * action.microbatch

    orders = []
    for rank in range(pp):
        stages = [stage for stage, holder in enumerate(ranks) if holder == rank]
        passes = [
            Action(op, stage, microbatch)
            for op in (Op.BACKWARD, Op.FORWARD)
            for stage in stages
            for microbatch in range(microbatches)
        ]
        order = published[rank] if published else sorted(passes, key=slot)
        paired = {
            first
            for first, second in pairwise(order)
            if first.op is Op.BACKWARD and slot(first) == slot(second)
        }
        orders.append(_split_unpaired(order, paired, lag=min(rank + 1, _LONGEST_LAG)))
    return orders


def _first_slots(ranks: Iterable[int], period: int, start: int) -> list[int]:
    """The first micro-batch's slot on each of these ranks. Later ones follow a period apart."""
    slots: list[int] = []
    taken: set[tuple[int, int]] = set()
    for rank in ranks:
        free = (slot for slot in count(start) if (rank, slot % period) not in taken)
        slots.append(next(free))
        taken.add((rank, slots[-1] % period))
        start = slots[-1] + 1
    return slots


def _split_unpaired(order: list[Action], paired: set[Action], lag: int) -> list[Action]:
    """After the last forward, weight gradients lag behind, to fill the waits at the step's end."""
    result: list[Action] = []
    weights: deque[Action] = deque()
    forwards = sum(action.op is Op.FORWARD for action in order)
    for action in order:
        forwards -= action.op is Op.FORWARD
        if action.op is Op.FORWARD or action in paired:
            result.append(action)
            continue
        result.append(action._replace(op=Op.BACKWARD_INPUT))
        weights.append(action._replace(op=Op.BACKWARD_WEIGHT))
        if forwards or len(weights) > lag:
            result.append(weights.popleft())
    return [*result, *weights]
