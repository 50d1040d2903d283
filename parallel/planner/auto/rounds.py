"""Three rounds, each closer and on fewer set-ups: a formula, a short search, a whole plan.

Work is counted and never timed, so that every node comes to the same answer.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from conf.errors import UserError
from model.layout import Layout
from parallel.planner.auto.rough import Rough, rough
from parallel.planner.auto.space import DEGREES, Space
from parallel.planner.costs import CostModel
from parallel.planner.estimate import Plan, sketch
from parallel.planner.inventory import Inventory
from parallel.planner.plan import best_plan, priced
from parallel.planner.search import UNKNOWN, Score, choose, survey
from parallel.schedule import Schedule
from parallel.schedule.schedules import find_schedule
from parallel.setup import Setup

# Work, in computes placed; a million take about three seconds.
_ALL_SURVEYS, _SHORT_SURVEY, _LONG_SURVEY = 4_000_000, 40_000, 250_000
_FINALISTS, _CLOSE = 4, 1.05  # so many get a long survey, if they are this close to the best
_RUNNERS_UP = 3
_WORTH_GOING_ON = 1.05  # a micro-batch size that is slower by more ends the larger ones


class Entry(NamedTuple):
    setup: Setup
    plan: Plan


class _Surveyed(NamedTuple):
    score: Score
    setup: Setup
    layout: Layout
    schedule: Schedule


def search_everything(space: Space) -> list[Entry]:
    """The winner, which may not fit, then the runners-up. Empty if the space has no set-up."""
    return _Search(space).run()


class _Search:
    def __init__(self, space: Space) -> None:
        self.space, self.inventory = space, Inventory(space.base.architecture)
        self.work = 0
        self._limits: dict[object, int | None] = {}

    def run(self) -> list[Entry]:
        surveyed = self._short_surveys(sorted(self._rough_scores(), key=lambda pair: pair[0].score))
        if not surveyed:
            return []
        best = surveyed[0].score
        for place, each in enumerate(surveyed[:_FINALISTS]):
            if each.score <= (best.excess, best.seconds * _CLOSE):
                longer = self._survey(each.setup, each.score, _LONG_SURVEY) or each
                surveyed[place] = min(each, longer, key=_score_of)
        surveyed.sort(key=_score_of)

        winner, *others = _best_of_each_split(surveyed)[: 1 + _RUNNERS_UP]
        entries = [self._plan(winner), *(self._plan(each, as_it_is=True) for each in others)]
        for each in surveyed[1:_FINALISTS]:  # a survey that just fits may hide a plan that does not
            if _excess(entries[0]) and not each.score.excess and each not in others:
                entries.insert(0, self._plan(each))
        entries.sort(key=lambda entry: (_excess(entry), entry.plan.step_seconds))
        return entries + self._with_less_recompute(entries[0])

    def _rough_scores(self) -> Iterator[tuple[Rough, Setup]]:
        for split in self.space.splits():
            best = UNKNOWN
            for size in self.space.micro_batch_sizes(split["dp"]):
                setups = (self.space.setup(split, size, each) for each in self.space.recomputes())
                scores = []
                for setup in filter(None, setups):
                    model = CostModel(setup, self.inventory)
                    found = rough(model, self.space.shapes(setup), _or_inf(self._limit(setup)))
                    yield found, setup
                    scores.append(found.score)
                    if found.has_room or not found.state_fits:  # more recompute cannot help
                        break
                best = min([best, *scores])
                if scores and (best.excess or min(scores) > (0, best.seconds * _WORTH_GOING_ON)):
                    break

    def _short_surveys(self, ranked: list[tuple[Rough, Setup]]) -> list[_Surveyed]:
        """In the formula's order, until the work is used up. The best come back first."""
        surveyed: list[_Surveyed] = []
        for found, setup in ranked:
            places = _best_of_each_split(surveyed)
            fits = bool(places) and not places[0].score.excess
            if self.work > _ALL_SURVEYS * (1 if fits else 1.5):
                break
            goal = places[_RUNNERS_UP].score if len(places) > _RUNNERS_UP else UNKNOWN
            goal = min([goal, *(each.score for each in places if _alike(each.setup, setup))])
            if (goal.excess or found.at_best < goal.seconds) and (found.state_fits or not places):
                surveyed += filter(None, [self._survey(setup, goal, _SHORT_SURVEY)])
                surveyed.sort(key=_score_of)
        return surveyed

    def _survey(self, setup: Setup, goal: Score, budget: int) -> _Surveyed | None:
        space, model = self.space, CostModel(setup, self.inventory)
        limit, shapes = _or_inf(self._limit(setup)), space.shapes(setup)
        try:
            if space.layout == "auto":
                trials, work = survey(model, shapes, limit, goal, budget)
            else:
                sketches = [
                    (sketch(each, limit), each) for each in priced(model, space.layout, shapes)
                ]
                trials = [(Score.of(sketched, limit), each) for sketched, each in sketches]
                work = sum(sketched.work for sketched, _ in sketches)
        except UserError as error:  # such as a schedule that cannot place these stages
            space.refusals.append(error)
            return None
        self.work += work
        if not trials:
            return None
        score, pipeline = min(trials, key=lambda trial: trial[0])
        return _Surveyed(score, setup, pipeline.layout, pipeline.schedule)

    def _plan(self, surveyed: _Surveyed, as_it_is: bool = False) -> Entry:
        _, setup, layout, schedule = surveyed
        model, limit = CostModel(setup, self.inventory), self._limit(setup)
        plans = [best_plan(model, layout, [(schedule, len(layout.stages))], limit)]
        if not as_it_is:  # a whole search also looks for an equally fast layout in less memory
            plans.append(best_plan(model, self.space.layout, self.space.shapes(setup), limit))
        return Entry(setup, choose(plans, _or_inf(limit)))

    def _with_less_recompute(self, winner: Entry) -> list[Entry]:
        """To show what the winner's recompute is for."""
        options, (setup, plan) = self.space.recomputes(), winner
        if _excess(winner) or not (place := options.index(setup.recompute)):
            return []
        schedule = find_schedule(plan.schedule, self.space.known)
        less = replace(setup, recompute=options[place - 1])
        return [self._plan(_Surveyed(UNKNOWN, less, plan.layout, schedule), as_it_is=True)]

    def _limit(self, setup: Setup) -> int | None:
        key = setup.shard == "full" and (setup.tp, setup.ep)
        if key not in self._limits:
            self._limits[key] = self.space.memory_limit(setup)
        return self._limits[key]


def _or_inf(limit: int | None) -> float:
    return math.inf if limit is None else limit


def _score_of(surveyed: _Surveyed) -> Score:
    return surveyed.score


def _excess(entry: Entry) -> float:
    return max(0, entry.plan.peak_bytes - _or_inf(entry.plan.memory_limit))


def _alike(first: Setup, second: Setup) -> bool:
    return all(getattr(first, name) == getattr(second, name) for name in DEGREES)


def _best_of_each_split(surveyed: list[_Surveyed]) -> list[_Surveyed]:
    """Runners-up that differ only in a small setting would tell nothing."""
    places: dict[object, _Surveyed] = {}
    for each in surveyed:
        places.setdefault(tuple(getattr(each.setup, name) for name in DEGREES), each)
    return list(places.values())
