"""The program of one layout and schedule, and what it costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from model.layout import Layout
from parallel.planner.costs import Pipeline
from parallel.planner.memory import Memory, overhead, peak_memory
from parallel.schedule import Program, Timeline, simulate
from parallel.schedule.build import FIXED_ORDERS
from parallel.schedule.lowering import lower
from parallel.schedule.orders import Orders
from parallel.schedule.placer import Placement
from parallel.schedule.zero_bubble import POLICIES, excess, placements, room_of_1f1b

# Step times this close count as equal, and less memory wins. It applies once among a layout's
# orders and once among layouts, so at most 1% is given away.
TOLERANCE = 1.005
# How many computes to place for one room. Work is counted, never timed, to stay deterministic.
_EFFORT = 25_000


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


def effort(pipeline: Pipeline) -> int:
    """The work of one estimate that is not frugal, in computes placed."""
    computes = _computes(pipeline)
    return computes * (2 if pipeline.schedule in FIXED_ORDERS else 2 + _tries(pipeline))


def _computes(pipeline: Pipeline) -> int:
    return 3 * len(pipeline.costs) * pipeline.model.setup.microbatches


def _tries(pipeline: Pipeline) -> int:
    return min(POLICIES, max(1, _EFFORT // _computes(pipeline)))


def _run(pipeline: Pipeline, orders: Orders) -> Plan:
    setup, costs = pipeline.model.setup, pipeline.costs
    program = lower(orders, pipeline.stage_ranks, setup.microbatches, costs, setup.overlap_p2p)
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
        return [min(cap - fixed, self.plenty) for fixed in self.overheads]

    def peak(self, placement: Placement) -> float:
        return max(map(sum, zip(self.overheads, placement.peaks, strict=True)))

    def fastest(self, cap: float) -> Placement:
        room = self.room(cap)
        return min(self._place(room), key=lambda each: (excess(each, room), each.length))

    def leanest(self, fastest: Placement) -> Placement:
        """Bisect for the lowest cap under which the step is as good as that fast."""
        pairs = zip(self.overheads, self.pipeline.saved, strict=True)
        low = max(fixed + saved * max(1, self.setup.pp / 3) for fixed, saved in pairs)
        best = fastest
        for _ in range(8 if _tries(self.pipeline) == POLICIES else 4):
            high = self.peak(best)
            if high <= low * TOLERANCE:
                break
            cap = math.sqrt(low * high)
            room = self.room(cap)
            for placement in self._place(room):
                if placement.length <= fastest.length * TOLERANCE and not excess(placement, room):
                    best = placement
                    break
            else:
                low = cap
        return best

    def _place(self, room: list[float]) -> Iterator[Placement]:
        pipeline = self.pipeline
        found = placements(pipeline.stage_ranks, self.setup.microbatches, pipeline.costs, room)
        return islice(found, _tries(pipeline))
