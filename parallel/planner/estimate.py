"""The program of one layout and schedule, and what it costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from model.layout import Layout
from parallel.planner.costs import Pipeline
from parallel.planner.memory import Memory, host_peak, overhead, peak_memory
from parallel.schedule import Program, Timeline, simulate
from parallel.schedule.build import FIXED_ORDERS
from parallel.schedule.lowering import lower
from parallel.schedule.orders import Orders
from parallel.schedule.placer import Ordering
from parallel.schedule.simulator import time_orders
from parallel.schedule.zero_bubble import POLICIES, excess, most_saved, placements, room_of_1f1b

# Among the orders of one layout, times this close count as equal, and less memory wins.
_TOLERANCE = 1.004
# How many computes to place for one room. Work is counted, never timed, to stay deterministic.
_EFFORT = 25_000
# What adding the transfers and simulating costs, in placements, with and without overlap.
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

    @property
    def bubble(self) -> float:
        """The idle share of a step."""
        return max(0.0, 1 - sum(self.busy) / len(self.busy))

    @property
    def peak_bytes(self) -> int:
        return max(memory.peak for memory in self.memory)


def estimate(pipeline: Pipeline, limit: float, frugal: bool = True) -> Plan:
    """The fastest order within `limit` bytes. `frugal` then gives up memory that buys no time."""
    setup = pipeline.model.setup
    if pipeline.schedule in FIXED_ORDERS:
        order = FIXED_ORDERS[pipeline.schedule]
        return _run(pipeline, order(len(pipeline.costs), setup.pp, setup.microbatches))

    splitter, cap = _Splitter(pipeline), limit
    for _ in range(3):
        placement = splitter.fastest(cap)
        fits = not excess(placement, splitter.room(cap))
        if frugal and fits:
            placement = splitter.leanest(placement)
        plan = _run(pipeline, placement.orders)
        if plan.peak_bytes <= limit or not fits:
            break
        # Transfer buffers are known only now, and took more than was set aside.
        cap = splitter.peak(placement) - (plan.peak_bytes - limit)
    return plan


class Sketch(NamedTuple):
    seconds: float
    peaks: list[float]
    work: int  # that it took, in computes placed


def sketch(pipeline: Pipeline, limit: float) -> Sketch:
    """The fastest order's cost, for a search.

    Long programs are judged without their transfers, unless those block.
    """
    setup, costs, computes = pipeline.model.setup, pipeline.costs, _computes(pipeline)
    tries = 0 if pipeline.schedule in FIXED_ORDERS else _tries(pipeline)
    if computes * POLICIES <= _EFFORT / 2:
        plan = estimate(pipeline, limit, frugal=False)
        peaks = [float(memory.peak) for memory in plan.memory]
        return Sketch(plan.step_seconds, peaks, computes * (_RUN_WORK[setup.overlap_p2p] + tries))
    shape, work = (pipeline.stage_ranks, setup.microbatches), max(1, tries)
    if tries:
        orders, length, held = _Splitter(pipeline).fastest(limit)
    else:
        orders = FIXED_ORDERS[pipeline.schedule](len(costs), setup.pp, setup.microbatches)
        held = [most_saved(order, costs) for order in orders]
        length = time_orders(orders, *shape, costs).length
    if not setup.overlap_p2p:
        program = lower(orders, *shape, costs, overlap=False, quick=True)
        length, work = simulate(program, costs, overlap=False).length, work + 2
    seconds = max(length, setup.microbatches * pipeline.busiest_link) + max(pipeline.updates)
    peaks = [overhead(pipeline, rank) + size for rank, size in enumerate(held)]
    return Sketch(seconds, peaks, computes * work)


def estimate_work(pipeline: Pipeline) -> int:
    """About how many computes a frugal `estimate` places."""
    tries = 0 if pipeline.schedule in FIXED_ORDERS else _tries(pipeline)
    return _computes(pipeline) * (1 + _RUN_WORK[pipeline.model.setup.overlap_p2p] + 5 * tries)


def _computes(pipeline: Pipeline) -> int:
    return 3 * len(pipeline.costs) * pipeline.model.setup.microbatches


def _tries(pipeline: Pipeline) -> int:
    return min(POLICIES, max(1, _EFFORT // _computes(pipeline)))


def _run(pipeline: Pipeline, orders: Orders) -> Plan:
    setup, costs = pipeline.model.setup, pipeline.costs
    late = pipeline.model.times.hardware.asynchronous
    shape = pipeline.stage_ranks, setup.microbatches
    program = lower(orders, *shape, costs, setup.overlap_p2p, late=late)
    timeline = simulate(program, costs, setup.overlap_p2p)
    # The gradient norm makes all ranks wait for the last, and the next step waits for them all.
    step = timeline.length + max(pipeline.updates)
    working = zip(timeline.busy, pipeline.updates, strict=True)
    return Plan(
        pipeline.layout,
        pipeline.schedule,
        program,
        timeline,
        step,
        busy=tuple((compute + update) / step for compute, update in working),
        parameters=tuple(state.parameters for state in pipeline.states),
        memory=tuple(peak_memory(pipeline, program, timeline, rank) for rank in range(setup.pp)),
        offloaded=tuple(host_peak(pipeline, program, rank) for rank in range(setup.pp)),
    )


class _Splitter:
    """Makes a split schedule's orders under a cap on each rank's total memory."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.setup = pipeline, pipeline.model.setup
        self.overheads = [overhead(pipeline, rank) for rank in range(self.setup.pp)]
        self.usual = room_of_1f1b(pipeline.stage_ranks, pipeline.costs)[0]
        # Twice 1F1B's activations fill the wait for the first gradient; slow links lengthen it.
        links = sum(cost.link for cost in pipeline.costs)
        deferred = sum(cost.deferred for cost in pipeline.costs)
        self.plenty = 3 * max(self.usual, deferred) * (1 + 3 * links / sum(pipeline.loads))

    def room(self, cap: float) -> list[float]:
        # A hair under the cap, as a placement forgives rounding errors.
        return [min(cap * (1 - 1e-8) - fixed, self.plenty) for fixed in self.overheads]

    def peak(self, placement: Ordering) -> float:
        return max(map(sum, zip(self.overheads, placement.peaks, strict=True)))

    def fastest(self, cap: float) -> Ordering:
        room = self.room(cap)
        return min(self._place(room), key=lambda each: (excess(each, room), each.length))

    def leanest(self, fastest: Ordering) -> Ordering:
        """Bisect for the lowest cap under which the step is as good as that fast."""
        pairs = zip(self.overheads, self.pipeline.saved, strict=True)
        low = max(fixed + saved * max(1, self.setup.pp / 3) for fixed, saved in pairs)
        best = fastest
        for _ in range(8 if _tries(self.pipeline) == POLICIES else 4):
            high = self.peak(best)
            if high <= low * _TOLERANCE:
                break
            cap = math.sqrt(low * high)
            room = self.room(cap)
            for placement in self._place(room):
                if placement.length <= fastest.length * _TOLERANCE and not excess(placement, room):
                    best = placement
                    break
            else:
                low = cap
        return best

    def _place(self, room: list[float]) -> Iterator[Ordering]:
        pipeline = self.pipeline
        found = placements(pipeline.stage_ranks, self.setup.microbatches, pipeline.costs, room)
        return islice(found, _tries(pipeline))
