"""Find torch's fastest schedule and split for a workload by trying them."""

import statistics
from contextlib import ExitStack
from itertools import product

from benchmarks.peers import torch_pipelining
from benchmarks.peers.torch_pipelining import V_SHAPED, Choice, stage_ranks
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from model.layout import Layout, even_layout

# Every training schedule that torch has, and the numbers of stages a rank to try it with.
SCHEDULES = {
    "1F1B": [1],
    "GPipe": [1],
    "LoopedBFS": [2],
    "Interleaved1F1B": [2, 4],
    "InterleavedZeroBubble": [2, 4],
    **{name: [2] for name in V_SHAPED},
}
_HEAT = 4  # challengers that are alive at once
_SPLITS = 3  # balanced splits to try for each schedule and guess at the head's cost
_HEAD_COSTS = (1.0, 1.5)  # over that of its matrix product: the softmax is not free


def even_choices(setup):
    layers = setup.architecture.num_layers
    return [
        Choice(schedule, str(even_layout(layers, 0, stages)))
        for schedule, stages in _schedules(setup)
    ]


def tuned_choices(setup):
    """GPipe and LoopedBFS have the bubbles of the two 1F1B schedules, and need more memory."""
    choices = [
        Choice(schedule, str(layout), tuned=True)
        for schedule, stages in _schedules(setup)
        if schedule not in ("GPipe", "LoopedBFS") and stages <= 2 * setup.pp
        for head_cost in _HEAD_COSTS
        for layout in balanced_layouts(setup, schedule, stages, head_cost)[:_SPLITS]
    ]
    return list(dict.fromkeys(choices))


def balanced_layouts(setup, schedule, stages, head_cost=1.0):
    """The splits that a person would try, likeliest first: by the arithmetic on the fullest rank,
    and then by how unequal the stages are. Only the last may have no decoder layer."""
    shape, ranks = setup.architecture, stage_ranks(schedule, stages, setup.pp)
    heads = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
    attention = setup.seq_len * shape.num_heads * shape.head_dim
    layer = shape.hidden_size * (heads + 3 * shape.ffn_size) + attention
    head = head_cost * shape.hidden_size * shape.vocab_size / layer

    def loads(counts):
        work = [*counts[:-1], counts[-1] + head]
        by_rank = [0] * setup.pp
        for rank, amount in zip(ranks, work, strict=True):
            by_rank[rank] += amount
        return round(max(by_rank), 6), sum(amount**2 for amount in work)

    mean = int((shape.num_layers + head) / stages)
    near = range(max(1, mean - 1), mean + 3) if stages <= 8 else range(max(1, mean), mean + 2)
    splits = [
        (*counts, shape.num_layers - sum(counts))
        for counts in product(near, repeat=stages - 1)
        if sum(counts) <= shape.num_layers
    ]
    return [_layout(counts) for counts in sorted(splits, key=loads)]


def fastest(workload, choices, rounds):
    """Run the choices in heats. Each heat's winner runs again in the next."""
    best, *waiting = choices
    while waiting:
        heat, waiting = [best, *waiting[:_HEAT]], waiting[_HEAT:]
        with ExitStack() as alive:
            size, device = workload.setup.pp, workload.setup.device
            ranks = {
                choice: alive.enter_context(
                    Ranks(size, device, torch_pipelining.build, workload, choice)
                )
                for choice in heat
            }
            times = alternate({choice: ranks[choice].step for choice in heat}, rounds, warmup=1)
        speeds = {choice: paired_ratio(times[best], times[choice]) for choice in heat}
        for choice in heat:
            seconds = statistics.median(times[choice])
            print(f"  {choice!s:45} {seconds:7.3f} s  {speeds[choice]}", flush=True)
        best = max(heat, key=lambda choice: speeds[choice].median)
        print(f"fastest so far: {best}", flush=True)
    return best


def _schedules(setup):
    for schedule, counts in SCHEDULES.items():
        for stages in (setup.pp * count for count in counts):
            too_few = schedule in ("1F1B", "DualPipeV") and setup.microbatches < stages
            if stages <= setup.architecture.num_layers and not too_few:
                yield schedule, stages


def _layout(counts):
    return Layout(tuple(f"E{'|'.join('t' * count for count in counts)}L".split("|")))
