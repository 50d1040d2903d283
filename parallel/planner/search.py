"""Looks for the layout and schedule with the shortest step that fits.

Each schedule with each number of stages is a hill climb. It starts from balanced splits, moves one
block at a time, and skips a split whose bound shows that it cannot win. The climbs share a fixed
amount of work, and the better ones get more of it. A second round then lowers the memory limit for
as long as some plan stays as fast. A third tries stages that end in the middle of a layer.
"""

import math
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from parallel.planner.costs import CostModel, Pipeline
from parallel.planner.estimate import Plan, Sketch, estimate, estimate_work, sketch
from parallel.planner.splits import (
    Split,
    all_splits,
    balanced_splits,
    halved_splits,
    layout_of,
    neighbours,
    pieces_of,
)
from parallel.schedule import Schedule

Shapes = list[tuple[Schedule, int]]  # the schedules and numbers of stages to consider

_BUDGET = 400_000  # the work of a round, in passes scheduled: a second or two
# Steps this close count as equally fast, and less memory wins. With the tolerance in estimate.py,
# the total stays under 1%.
_TOLERANCE = 1.0055
_WORTH_SAVING = 0.98  # a leaner plan must need at most this share of the peak memory
_WORTH_CUTTING = 0.98  # a plan that cuts layers must take at most this share of the time
_MOST_CUT_STAGES = 32  # the work of `halved_splits` grows with the cube of the stages


class Score(NamedTuple):
    excess: float  # bytes over the limit
    seconds: float

    @classmethod
    def of(cls, sketched: Sketch, limit: float) -> "Score":
        return cls(max(0.0, max(sketched.peaks) - limit), sketched.seconds)

    def close_to(self, best: "Score") -> bool:
        return self <= (best.excess, best.seconds * _TOLERANCE)


UNKNOWN = Score(math.inf, math.inf)


def choose(plans: Iterable[Plan], limit: float) -> Plan:
    """Of the plans that are about as fast as the fastest, the one with the least memory."""
    scored = [(_score(plan, limit), plan) for plan in plans]
    best = min(score for score, _ in scored)
    close = (plan for score, plan in scored if score.close_to(best))
    return min(close, key=lambda plan: (plan.peak_bytes, plan.step_seconds))


def search(model: CostModel, shapes: Shapes, limit: float) -> Plan:
    whole = search_whole_layers(model, shapes, limit)
    can_cut = model.setup.pp > 1 and model.setup.architecture.specs.can_cut_layers
    is_balanced = fmean(whole.timeline.busy) > _WORTH_CUTTING * max(whole.timeline.busy)
    if not can_cut or is_balanced or whole.peak_bytes > limit:
        return whole
    goal = Score(0, whole.step_seconds * _WORTH_CUTTING)
    # Halves balance the ranks as well as more stages would, so two stages a rank are enough.
    most = min(max(2 * model.setup.pp, min(count for _, count in shapes)), _MOST_CUT_STAGES)
    shapes = [shape for shape in shapes if shape[1] <= most]
    trials = _Round(model, shapes, limit, goal, _BUDGET // 2, layer="af").trials()
    score, fastest = min(trials, key=lambda trial: trial[0], default=(UNKNOWN, None))
    if fastest and score < goal and _score(plan := estimate(fastest, limit), limit) < goal:
        return plan
    return whole


def search_whole_layers(model: CostModel, shapes: Shapes, limit: float) -> Plan:
    trials, _ = survey(model, shapes, limit, UNKNOWN, _BUDGET)
    trials.sort(key=lambda trial: trial[0])
    plans = []
    for score, fastest in trials[:3]:  # the full plan may not fit although its sketch did
        plans.append(estimate(fastest, limit))
        if score.excess or plans[-1].peak_bytes <= limit:
            break
    best = choose(plans, limit)
    if best.peak_bytes > limit:
        return best

    goal, budget = Score(0, best.step_seconds * _TOLERANCE), _BUDGET - estimate_work(fastest)
    lean = _Round(model, shapes, best.peak_bytes * _WORTH_SAVING, goal, budget)
    for score, pipeline in lean.trials(goal_stays=True):
        if score < goal:
            # Its order is made again under the real limit, as it is when a user names the layout.
            plans.append(estimate(pipeline, limit))
            best = choose(plans, limit)
            lean.budget -= estimate_work(pipeline)
            lean.limit = best.peak_bytes * _WORTH_SAVING
    return best


def survey(
    model: CostModel, shapes: Shapes, limit: float, goal: Score, budget: int
) -> tuple[list[tuple[Score, Pipeline]], int]:
    """The first round's trials and their work. It skips what cannot beat `goal`."""
    first = _Round(model, shapes, limit, goal, budget)
    trials = list(first.trials())
    return trials, first.setting_up + sum(climb.spent for climb in first.climbs)


def _score(plan: Plan, limit: float) -> Score:
    return Score(max(0.0, plan.peak_bytes - limit), plan.step_seconds)


class _Climb:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.best, self.spent = UNKNOWN, 0
        self.seen: set[Split] = set()
        # The splits still to try: by the score of the split that each came from, then by bound.
        self.waiting: list[tuple[Score, Score, Split]] = []

    def can_beat(self, goal: Score) -> bool:
        while self.waiting and self.waiting[0][1] >= goal:
            heappop(self.waiting)
        return bool(self.waiting)

    def priority(self, goal: Score) -> tuple[float, Score]:
        """Lowest first: each climb once, then by work done, weighted by how far it is behind."""
        behind = max(0.0, self.best.seconds / goal.seconds - 1) if self.spent else 0.0
        behind += 0.1 * (self.best.excess > goal.excess)
        return self.spent * (1 + 300 * behind), self.waiting[0][1]


class _Round:
    """Tries splits whose bound beats `goal`, which is the best score so far unless `goal_stays`."""

    def __init__(
        self,
        model: CostModel,
        shapes: Shapes,
        limit: float,
        goal: Score,
        budget: int,
        layer: str = "t",
    ) -> None:
        self.model, self.limit, self.goal, self.budget = model, limit, goal, budget
        self.pieces = pieces_of(model.setup.architecture, layer)
        blocks = len(self.pieces)
        self.climbs, self.setting_up = [_Climb(schedule) for schedule, _ in shapes], 0
        for climb, (schedule, num_stages) in zip(self.climbs, shapes, strict=True):
            balanced = list(
                balanced_splits(model, schedule, num_stages, limit)
                if layer == "t"
                else halved_splits(model, schedule, num_stages)
            )
            self.setting_up += len(balanced) * blocks * model.setup.pp // 2
            self.setting_up += num_stages * model.setup.microbatches * bool(schedule.orders)
            self.setting_up += 5 * self._add(climb, balanced, Score(0, 0))
            self.setting_up += 5 * self._add(climb, all_splits(blocks, num_stages), UNKNOWN)

    def trials(self, goal_stays: bool = False) -> Iterator[tuple[Score, Pipeline]]:
        while self.budget > 0 and (live := [c for c in self.climbs if c.can_beat(self.goal)]):
            trial = self._try_next(min(live, key=lambda climb: climb.priority(self.goal)))
            self.goal = self.goal if goal_stays else min(self.goal, trial[0])
            yield trial

    def _try_next(self, climb: _Climb) -> tuple[Score, Pipeline]:
        split = heappop(climb.waiting)[2]
        pipeline = self._price(climb, split)
        _, peaks, work = sketched = sketch(pipeline, self.limit)
        score = Score.of(sketched, self.limit)
        if score.close_to(climb.best):
            climb.best = min(climb.best, score)
            pressures = peaks if score.excess else pipeline.loads
            work += self._add(climb, neighbours(split, pipeline, pressures), score)
        # Discount a climb's first try, or long programs would spend the budget before all had one.
        self.budget -= work if climb.spent else work // 3
        climb.spent += work
        return score, pipeline

    def _add(self, climb: _Climb, splits: Iterable[Split], origin: Score) -> int:
        """Queue the splits that the climb has not seen, and return the work that this took."""
        work = 0
        for split in splits:
            if split not in climb.seen:
                climb.seen.add(split)
                bound = _bound(self._price(climb, split), self.limit)
                heappush(climb.waiting, (origin, bound, split))
                work += 3 * len(split)
        return work

    def _price(self, climb: _Climb, split: Split) -> Pipeline:
        return self.model.price(layout_of(split, self.pieces), climb.schedule)


def _bound(pipeline: Pipeline, limit: float) -> Score:
    """A lower bound on the score of any order of this pipeline's passes."""
    costs, microbatches = pipeline.costs, pipeline.model.setup.microbatches
    defers, in_flight = pipeline.schedule.splits_backward, pipeline.in_flight
    down = list(accumulate((cost.forward + cost.link for cost in costs), initial=0.0))
    backwards = (cost.backward_input + cost.backward_weight * (not defers) for cost in costs)
    up = list(accumulate((t + c.link for t, c in zip(backwards, costs, strict=True)), initial=0.0))
    seconds, memory = max(down[-1] + up[-1], microbatches * pipeline.busiest_link), 0.0
    for rank, (first, *others) in enumerate(pipeline.rank_stages):
        # A rank idles until its first input arrives. Unless deferred weight gradients fill the
        # time, it also idles while its last gradient travels back to the first stage.
        idle = down[first] + up[first] * (not defers)
        if not pipeline.model.setup.overlap_p2p:  # the first and last transfers are counted above
            own = (first, *others)
            idle += (microbatches - 1) * 2 * sum(costs[s].link + costs[s - 1].link for s in own)
        load = pipeline.loads[rank]
        if pipeline.schedule.pairs_passes:
            load -= sum(costs[s].forward_wait + costs[s].backward_wait for s in (first, *others))
        seconds = max(seconds, idle + microbatches * load)
        held = in_flight[rank] if in_flight else 1
        held = held if not others or held == microbatches else 1  # else its stages' sizes matter
        memory = max(memory, pipeline.states[rank].bytes + held * pipeline.saved[rank])
    return Score(max(0.0, memory - limit), seconds + max(pipeline.updates))
