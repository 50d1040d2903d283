"""Where stages live, and the orders that do not depend on costs."""

import itertools

from parallel.schedule.program import Action, Op

Orders = list[list[Action]]  # for each rank, its passes in order


def looped_ranks(num_stages: int, pp: int) -> tuple[int, ...]:
    return tuple(stage % pp for stage in range(num_stages))


def folded_ranks(num_stages: int, pp: int) -> tuple[int, ...]:
    there_and_back = [*range(pp), *reversed(range(pp))]
    return tuple(there_and_back[stage % (2 * pp)] for stage in range(num_stages))


def gpipe(num_stages: int, pp: int, microbatches: int) -> Orders:
    """All forwards, then all backwards."""
    everything = num_stages * microbatches
    return one_f_one_b(num_stages, pp, microbatches, extra=[everything] * pp)


def one_f_one_b(
    num_stages: int, pp: int, microbatches: int, extra: list[int] | None = None
) -> Orders:
    """Megatron's 1F1B, interleaved if a rank has several stages.

    `extra` adds warm-up forwards to each rank.
    """
    groups = _groups(microbatches, pp)
    orders = []
    for rank in range(pp):
        stages = range(rank, num_stages, pp)
        forwards = _sweep(Op.FORWARD, stages, groups)
        backwards = _sweep(Op.BACKWARD, stages[::-1], groups)
        warmup = pp - rank - 1
        if len(stages) > 1:
            warmup = 2 * warmup + (len(stages) - 1) * len(groups[0])
        warmup += extra[rank] if extra else 0

        steady = [
            action for pair in zip(forwards[warmup:], backwards, strict=False) for action in pair
        ]
        orders.append([*forwards[:warmup], *steady, *backwards[len(steady) // 2 :]])
    return orders


def v_shape(pp: int, microbatches: int) -> Orders:
    """The forwards and backwards of ZB-V (Qi et al., 2024), on two folded stages per rank."""
    orders = []
    for rank in range(pp):
        down, up, below = rank, 2 * pp - 1 - rank, pp - rank
        forward_down, forward_up = (Op.FORWARD, down), (Op.FORWARD, up)
        backward_down, backward_up = (Op.BACKWARD, down), (Op.BACKWARD, up)
        pattern = [
            *[forward_down] * (2 * below - 1),  # until the first micro-batch comes back up
            *[forward_up, forward_down] * rank,  # until its gradient comes down
            *[forward_up, backward_up] * below,  # until that comes back up
            *[forward_down, backward_down, forward_up, backward_up] * microbatches,
        ]
        counters = {work: itertools.count() for work in set(pattern)}
        numbered = (Action(*work, next(counters[work])) for work in pattern)
        orders.append([action for action in numbered if action.microbatch < microbatches])
    return orders


def _groups(microbatches: int, pp: int) -> list[range]:
    """Near-equal groups of at least pp micro-batches, the largest first.

    With a smaller group, a rank would idle until the group came back for its next stage.
    """
    count = max(1, microbatches // pp)
    size, larger = divmod(microbatches, count)
    starts = [group * size + min(group, larger) for group in range(count + 1)]
    return [range(starts[group], starts[group + 1]) for group in range(count)]


def _sweep(op: Op, stages: range, groups: list[range]) -> list[Action]:
    return [
        Action(op, stage, microbatch)
        for group in groups
        for stage in stages
        for microbatch in group
    ]
