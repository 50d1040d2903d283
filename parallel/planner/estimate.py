"""The program of one layout and schedule, and what it costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from model.layout import Layout
from parallel.planner.costs import Pipeline
from parallel.planner.hardware import SLOWED
from parallel.planner.memory import Memory, host_peak, overhead, peak_memory
from parallel.planner.times import Spent, summed
from parallel.schedule import Action, Program, Timeline, simulate
from parallel.schedule.lowering import lower
from parallel.schedule.orders import Orders
from parallel.schedule.simulator import Span, time_orders
from parallel.schedule.zero_bubble import (
    POLICIES,
    Ordering,
    budget_of_1f1b,
    excess,
    fastest_ordering,
    most_saved,
    orderings,
)

# Among the orders of one layout, times this close count as equal, and less memory wins.
_TOLERANCE = 1.004
_MARGIN = 0.003  # a share of the limit, kept free so that another order's buffers still fit
# How many passes to schedule for one budget. Work is counted, never timed, to stay deterministic.
_EFFORT = 25_000
# The work of adding transfers and simulating, in units of one ordering, keyed by overlap_p2p.
_RUN_WORK = {True: 3, False: 7}


@dataclass(frozen=True)
class Plan:
    layout: Layout
    schedule: str
    program: Program
    timeline: Timeline  # in seconds
    step_seconds: float  # with the update of the weights
    busy: tuple[float, ...]  # each of these three has an entry for each pipeline rank
    parameters: tuple[int, ...]
    memory: tuple[Memory, ...]
    overflow: str | None = None  # if a rank is over the memory limit: which, and what would help
    offloaded: tuple[int, ...] = ()  # each pipeline rank's peak bytes in host memory
    spent: Spent = Spent()  # a step's seconds, as the mean over ranks
    computing: tuple[float, ...] = ()  # like `busy`, without communication inside a stage
    memory_limit: int | None = None
    slowed: float = 0.0  # the seconds that waiting transfers add to the products beside them

    def is_over(self, rank: int) -> bool:
        return self.memory_limit is not None and self.memory[rank].peak > self.memory_limit

    @property
    def bubble(self) -> float:
        """The idle share of a step."""
        return max(0.0, 1 - sum(self.busy) / len(self.busy))

    @property
    def peak_bytes(self) -> int:
        return max(memory.peak for memory in self.memory)


def or_inf(limit: int | None) -> float:
    return math.inf if limit is None else limit


def estimate(pipeline: Pipeline, limit: float, frugal: bool = True, quick: bool = False) -> Plan:
    """The fastest order within `limit` bytes; if `frugal`, the leanest that is as fast.

    `quick` does not look for the best moments for a GPU's transfers.
    """
    if pipeline.schedule.orders:
        return _run(pipeline, pipeline.model.orders(pipeline.schedule, len(pipeline.costs)), quick)

    search, cap = _OrderSearch(pipeline), limit
    for _ in range(3):
        ordering = search.fastest(cap)
        fits = not excess(ordering, search.budget(cap))
        if frugal and fits:
            ordering = search.leanest(ordering)
        plan = _run(pipeline, ordering.orders, quick)
        if plan.peak_bytes <= limit or not fits:
            break
        # Transfer buffers are known only now, and took more than was set aside.
        cap = search.peak(ordering) - (plan.peak_bytes - limit) - _MARGIN * limit
    return plan


def with_time_spent(pipeline: Pipeline, plan: Plan) -> Plan:
    """Fill in `spent`. Idle time that instant transfers would remove counts as pp."""
    setup, step, ranks = pipeline.model.setup, plan.step_seconds, []
    slowed = Spent(pp=plan.slowed)
    each = zip(pipeline.rank_stages, pipeline.spent_in_updates, plan.busy, strict=True)
    for rank, (stages, update, busy) in enumerate(each):
        blocks = (block.spent for stage in stages for block in pipeline.blocks[stage])
        waits = summed([summed(blocks, setup.microbatches), update, slowed])._replace(compute=0.0)
        if plan.program.paired and (exchanging := waits.ep + waits.cp):
            hidden = setup.microbatches * pipeline.loads[rank] - plan.timeline.busy[rank]
            left = 1 - hidden / exchanging
            waits = waits._replace(ep=waits.ep * left, cp=waits.cp * left)
        ranks.append(waits._replace(compute=busy * step - sum(waits)))
    instant = [cost._replace(link=0.0) for cost in pipeline.costs]
    waiting = plan.timeline.length - simulate(plan.program, instant, setup.overlap_p2p).length
    idle = Spent(bubble=plan.bubble * step - waiting, pp=waiting)
    # Causes that are found by subtraction can come out a rounding error below zero.
    spent = Spent(*(max(0.0, part) for part in summed([summed(ranks, 1 / setup.pp), idle])))
    return replace(plan, spent=spent, computing=tuple(rank.compute / step for rank in ranks))


class Sketch(NamedTuple):
    seconds: float
    peaks: list[float]
    work: int  # the effort of making the sketch, in passes scheduled


def sketch(pipeline: Pipeline, limit: float) -> Sketch:
    """The fastest order's cost, for a search.

    Long programs are judged without their transfers, unless those block.
    """
    setup, costs, passes = pipeline.model.setup, pipeline.costs, _pass_count(pipeline)
    tries = _tries(pipeline)
    if passes * POLICIES <= _EFFORT / 2:
        plan = estimate(pipeline, limit, frugal=False)
        peaks = [float(memory.peak) for memory in plan.memory]
        return Sketch(plan.step_seconds, peaks, passes * (_RUN_WORK[setup.overlap_p2p] + tries))
    shape, work = (pipeline.stage_ranks, setup.microbatches), max(1, tries)
    paired = pipeline.schedule.pairs_passes
    if tries:
        orders, length, held = _OrderSearch(pipeline).fastest(limit)
    else:
        orders = pipeline.model.orders(pipeline.schedule, len(costs))
        held = [most_saved(order, costs) for order in orders]
        length = time_orders(orders, *shape, costs, paired).length
    if not setup.overlap_p2p:
        program = lower(orders, *shape, costs, overlap=False, quick=True, paired=paired)
        length, work = simulate(program, costs, overlap=False).length, work + 2
    seconds = max(length, setup.microbatches * pipeline.busiest_link) + max(pipeline.updates)
    peaks = [overhead(pipeline, rank) + size for rank, size in enumerate(held)]
    return Sketch(seconds, peaks, passes * work)


def estimate_work(pipeline: Pipeline) -> int:
    """About how many passes a frugal `estimate` schedules."""
    running = _RUN_WORK[pipeline.model.setup.overlap_p2p]
    return _pass_count(pipeline) * (1 + running + 5 * _tries(pipeline))


def _pass_count(pipeline: Pipeline) -> int:
    return 3 * len(pipeline.costs) * pipeline.model.setup.microbatches


def _tries(pipeline: Pipeline) -> int:
    """How many policies to try for one memory budget. Fixed orders need none."""
    if pipeline.schedule.orders:
        return 0
    return min(POLICIES, max(1, _EFFORT // _pass_count(pipeline)))


def _run(pipeline: Pipeline, orders: Orders, quick: bool) -> Plan:
    setup, costs = pipeline.model.setup, pipeline.costs
    postpone = pipeline.model.times.hardware.asynchronous and not quick
    shape, paired = (pipeline.stage_ranks, setup.microbatches), pipeline.schedule.pairs_passes
    program = lower(orders, *shape, costs, setup.overlap_p2p, postpone=postpone, paired=paired)
    program = program.without_backward(pipeline.frozen_stages)
    timeline = simulate(program, costs, setup.overlap_p2p)
    slowed = 0.0
    if postpone and setup.overlap_p2p:
        slowed = SLOWED * fmean(map(_beside_transfers, program.ranks, timeline.spans))
    # The gradient norm makes all ranks wait for the last, and the next step waits for them all.
    step = timeline.length + max(pipeline.updates) + slowed
    working = zip(timeline.busy, pipeline.updates, strict=True)
    return Plan(
        pipeline.layout,
        pipeline.schedule.name,
        program,
        timeline,
        step,
        busy=tuple((compute + update + slowed) / step for compute, update in working),
        parameters=tuple(state.parameters for state in pipeline.states),
        memory=tuple(peak_memory(pipeline, program, timeline, rank) for rank in range(setup.pp)),
        offloaded=tuple(host_peak(pipeline, program, rank) for rank in range(setup.pp)),
        slowed=slowed,
    )


def _beside_transfers(actions: Sequence[Action], spans: Sequence[Span]) -> float:
    """How long a rank computes while a transfer of its own is posted and has not ended."""
    total = now = until = 0.0
    for action, (start, end) in zip(actions, spans, strict=True):
        if action.peer is not None:
            until = max(until, end)
        elif end > now:  # a pair shares its span
            total, now = total + max(0.0, min(end, until) - start), end
    return total


class _OrderSearch:
    """Orders the passes of a split backward under a cap on each rank's total memory."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.setup = pipeline, pipeline.model.setup
        self.overheads = [overhead(pipeline, rank) for rank in range(self.setup.pp)]
        usual = budget_of_1f1b(pipeline.stage_ranks, pipeline.costs)[0]
        # Twice 1F1B's activations fill the wait for the first gradient; slow links lengthen it.
        links = sum(cost.link for cost in pipeline.costs)
        deferred = sum(cost.deferred for cost in pipeline.costs)
        self.plenty = 3 * max(usual, deferred) * (1 + 3 * links / sum(pipeline.loads))

    def budget(self, cap: float) -> list[float]:
        # Stay just under the cap, because an ordering may exceed its budget by a rounding error.
        return [min(cap * (1 - 1e-8) - fixed, self.plenty) for fixed in self.overheads]

    def peak(self, ordering: Ordering) -> float:
        return max(map(sum, zip(self.overheads, ordering.peaks, strict=True)))

    def fastest(self, cap: float) -> Ordering:
        pipeline = self.pipeline
        shape = pipeline.stage_ranks, self.setup.microbatches, pipeline.costs
        return fastest_ordering(*shape, self.budget(cap), _tries(pipeline))

    def leanest(self, fastest: Ordering) -> Ordering:
        """Bisect for the lowest memory cap under which the step is about as fast as `fastest`."""
        pairs = zip(self.overheads, self.pipeline.saved, strict=True)
        low = max(fixed + saved * max(1, self.setup.pp / 3) for fixed, saved in pairs)
        best = fastest
        is_long = _pass_count(self.pipeline) > 2 * _EFFORT
        for _ in range(8 if _tries(self.pipeline) == POLICIES else 2 if is_long else 4):
            high = self.peak(best)
            if high <= low * _TOLERANCE:
                break
            cap = math.sqrt(low * high)
            budget = self.budget(cap)
            for ordering in self._place(budget):
                if ordering.length <= fastest.length * _TOLERANCE and not excess(ordering, budget):
                    best = ordering
                    break
            else:
                low = cap
        return best

    def _place(self, budget: list[float]) -> Iterator[Ordering]:
        pipeline = self.pipeline
        found = orderings(pipeline.stage_ranks, self.setup.microbatches, pipeline.costs, budget)
        return islice(found, _tries(pipeline))
