"""Orders with a split backward, made from each stage's own costs."""

import heapq
from collections import deque
from collections.abc import Sequence

from parallel.schedule.costs import Costs, link_times
from parallel.schedule.orders import Orders
from parallel.schedule.program import Action, Op


def split_orders(
    stage_ranks: Sequence[int], microbatches: int, costs: Costs, room: Sequence[float]
) -> Orders:
    pp, count = max(stage_ranks) + 1, len(stage_ranks)
    link = link_times(stage_ranks, costs)
    stages = [[s for s in reversed(range(count)) if stage_ranks[s] == r] for r in range(pp)]
    inputs = [deque([] if s else [0.0] * microbatches) for s in range(count)]
    gradients: list[deque[float]] = [deque() for _ in range(count)]
    forwards, backwards = [0] * count, [0] * count
    weights: list[deque[Action]] = [deque() for _ in range(pp)]
    orders: Orders = [[] for _ in range(pp)]
    free = [0.0] * pp
    wakes = [(0.0, 0)]
    while wakes:
        now, rank = heapq.heappop(wakes)
        if now < free[rank]:
            continue
        back = [s for s in stages[rank] if gradients[s] and gradients[s][0] <= now]
        on = [
            s
            for s in stages[rank]
            if inputs[s] and inputs[s][0] <= now and forwards[s] - backwards[s] < count - s
        ]
        if len(weights[rank]) > rank + 1 or (weights[rank] and not back and not on):
            action = weights[rank].popleft()
            end = now + costs[action.stage].backward_weight
        elif back:
            s = back[-1]
            action = Action(Op.BACKWARD_INPUT, s, backwards[s])
            weights[rank].append(action._replace(op=Op.BACKWARD_WEIGHT))
            backwards[s] += 1
            gradients[s].popleft()
            end = now + costs[s].backward_input
            if s:
                gradients[s - 1].append(end + link[s - 1])
                heapq.heappush(wakes, (end + link[s - 1], stage_ranks[s - 1]))
        elif on:
            s = on[0]
            action = Action(Op.FORWARD, s, forwards[s])
            forwards[s] += 1
            inputs[s].popleft()
            end = now + costs[s].forward
            if s + 1 < count:
                inputs[s + 1].append(end + link[s])
                heapq.heappush(wakes, (end + link[s], stage_ranks[s + 1]))
            else:
                gradients[s].append(end)
        else:
            continue
        orders[rank].append(action)
        free[rank] = end
        heapq.heappush(wakes, (end, rank))
    return orders
