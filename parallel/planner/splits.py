"""Layouts worth trying, as splits: how many of the layers, or of their halves, each stage takes."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations_with_replacement, pairwise, product

import numpy as np

from model.assembled import Model
from model.layout import Layout
from parallel.planner.costs import CostModel, Pipeline
from parallel.planner.memory import overhead
from parallel.schedule import Schedule

Split = tuple[int, ...]

_FEW_SPLITS = 500
_FEW_STAGES = 12
_TICKS = 10**7  # in a micro-batch's whole trip; few enough that sums of squares fit in 64 bits
_MOST_SHIFTS = 128  # a model takes about one for every two layers, and each is slow on many stages


def pieces_of(architecture: Model, layer: str = "t") -> str:
    """The letters that a split deals out. With `layer="af"`, a stage may end inside a layer."""
    return layer * architecture.num_layers + "m" * architecture.mtp_layers


def layout_of(split: Split, pieces: str) -> Layout:
    cuts = pairwise(accumulate(split, initial=0))
    return Layout.with_ends(pieces[start:end] for start, end in cuts)


def all_splits(blocks: int, num_stages: int) -> Iterator[Split]:
    """Every split, if there are few; else none."""
    if math.comb(blocks + num_stages - 1, num_stages - 1) <= _FEW_SPLITS:
        for cuts in combinations_with_replacement(range(blocks + 1), num_stages - 1):
            yield tuple(end - start for start, end in pairwise((0, *cuts, blocks)))


def balanced_splits(
    model: CostModel, schedule: Schedule, num_stages: int, limit: float
) -> Iterator[Split]:
    """For each likely place of the `m` blocks, give each layer to the least loaded rank."""
    extra = model.setup.architecture.mtp_layers
    tails = [[extra], [extra, 0], [1] * extra, [1] * extra + [0]] if extra else [[0], [0, 0]]
    for tail in tails:
        if len(tail) <= num_stages:
            for ties_go_last in (True, False):
                yield _balance(model, schedule, num_stages, limit, tail, ties_go_last)


def _balance(
    model: CostModel,
    schedule: Schedule,
    num_stages: int,
    limit: float,
    tail: list[int],
    ties_go_last: bool,
) -> Split:
    """`tail` counts the `m` blocks of the last stages, which take no layer after them."""
    setup = model.setup
    split = [0] * (num_stages - len(tail)) + tail
    bare = model.price(Layout.with_ends("m" * count for count in split), schedule)
    layer_time, state, saved = _mean_layer(model)
    in_flight = bare.in_flight or [setup.pp] * setup.pp
    growth = [state + saved * held for held in in_flight]
    memory = [overhead(bare, r) + bare.saved[r] * held for r, held in enumerate(in_flight)]
    loads, times = list(bare.loads), [sum(cost[:3]) for cost in bare.costs]

    last_open = num_stages - len(tail)
    open_stages = [[stage for stage in own if stage <= last_open] for own in bare.rank_stages]

    def by_time(time: float, index: int) -> tuple[int, int]:
        # Rounded, so that near-equal times tie.
        return round(4 * time / layer_time), -index if ties_go_last else index

    def rating(rank: int) -> tuple[float, ...]:
        return max(0.0, memory[rank] + growth[rank] - limit), *by_time(loads[rank], rank)

    ratings = {rank: rating(rank) for rank in range(setup.pp) if open_stages[rank]}
    for _ in range(setup.architecture.num_layers):
        rank = min(ratings, key=ratings.__getitem__)
        stage = min(open_stages[rank], key=lambda stage: by_time(times[stage], stage))
        split[stage] += 1
        times[stage] += layer_time
        loads[rank] += layer_time
        memory[rank] += growth[rank]
        ratings[rank] = rating(rank)
    return tuple(split)


def _mean_layer(model: CostModel) -> list[float]:
    """The mean layer's seconds, state and saved bytes. A stage's own layers are not yet known."""
    rows = []
    blocks = model.setup.architecture.whole_blocks
    for layer in map(model.cost_of, [b for b in blocks if b.kind == "t"] or blocks[-1:]):
        cost = model.stage((layer,), 1, 1, False, 0)[0]
        rows.append((sum(cost[:3]), model.state((layer,)).bytes, cost.saved))
    return [statistics.fmean(column) for column in zip(*rows, strict=True)]


def halved_splits(model: CostModel, schedule: Schedule, num_stages: int) -> Iterator[Split]:
    """Splits of half layers with near-equal ranks and stages, whatever memory they take.

    Halves differ in cost, so no greedy rule finds them. Each comes from equal stages, by shifting
    the run of cuts that helps most until none does. Times are integers, which all machines add
    alike.
    """
    setup = model.setup
    blocks = setup.architecture.halved_blocks
    seconds = list(accumulate((sum(model.cost_of(b).passes) for b in blocks), initial=0.0))
    before = np.array([round(_TICKS * each / seconds[-1]) for each in seconds])  # ticks, by cut
    ranks = np.array(schedule.place(num_stages, setup.pp))
    stages_of = [np.flatnonzero(ranks == rank) for rank in range(setup.pp)]

    places, end = np.arange(num_stages + 1), len(blocks)
    equal = np.searchsorted(before, places * _TICKS // num_stages).clip(1, end - 1)
    equal[0], equal[-1] = 0, end
    runs = combinations_with_replacement(range(1, num_stages), 2)
    moved = np.array([(first <= places) & (places <= last) for first, last in runs])
    shifts = np.concatenate([0 * moved[:1], *(step * moved for step in (-2, -1, 1, 2))])
    # A rank starts after the forwards before it. With an unsplit backward it also ends early.
    idle_share = setup.microbatches * (3 if schedule.splits_backward else 1)

    # No one aim is always the best. `weight` is how much more equal ranks count than equal stages.
    for weight, counts_idle in product((8, 2), (False, True)):
        cuts = equal
        for _ in range(_MOST_SHIFTS):
            tried = cuts + shifts
            tried = tried[(np.diff(tried) >= 0).all(1) & (tried[:, 1] > 0) & (tried[:, -2] < end)]
            times, unevenness = np.diff(before[tried]), 0
            for own in stages_of:
                idle = counts_idle * before[tried[:, own[0]]] // idle_share
                unevenness += weight * (times[:, own].sum(1) + idle) ** 2
            if not (best := (unevenness + (times**2).sum(1)).argmin()):
                break  # the first row shifts nothing
            cuts = tried[best]
        yield tuple(np.diff(cuts.clip(1, end - 1)).tolist())


def neighbours(split: Split, pipeline: Pipeline, pressures: Sequence[float]) -> Iterator[Split]:
    """Splits with one block moved. Among many stages: only at the ends, or to relieve a rank."""
    sources = targets = list(range(len(split)))
    if len(split) > _FEW_STAGES:
        ends = [0, 1, len(split) - 2, len(split) - 1]
        sources = pipeline.rank_stages[pressures.index(max(pressures))] + ends
        targets = pipeline.rank_stages[pressures.index(min(pressures))] + ends
    for source in sources:
        for target in targets:
            if split[source] and source != target:
                moved = list(split)
                moved[source] -= 1
                moved[target] += 1
                yield tuple(moved)
