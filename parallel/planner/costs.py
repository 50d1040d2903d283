"""Puts a price in time and memory on each stage and rank of a layout."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise

from model.layout import Layout
from parallel.planner.activations import Activations, Footprint
from parallel.planner.state import State, StateSizes
from parallel.planner.times import Times
from parallel.schedule import StageCost
from parallel.schedule.build import place_stages
from parallel.setup import Setup


class CostModel:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.activations, self.weights = Activations(setup), StateSizes(setup)
        self.times = Times(setup, self.activations, self.weights)
        # A search meets the same few stages again and again.
        self.stage, self.state = cache(self._stage), cache(self.weights.state)

    def price(self, layout: Layout, schedule: str) -> "Pipeline":
        ranks = place_stages(schedule, len(layout.stages), self.setup.pp)
        states = list(accumulate((kinds.count("m") for kinds in layout.stages), initial=1))
        states[0] = states[-1] = 0
        remote = [False, *(a != b for a, b in pairwise(ranks)), False]
        stages = [
            self.stage(kinds, states[index], states[index + 1], remote[index], remote[index + 1])
            for index, kinds in enumerate(layout.stages)
        ]
        costs, footprints = zip(*stages, strict=True)
        boundaries = [count * self.activations.hidden for count in states[1:]]
        return Pipeline(self, layout, schedule, ranks, costs, footprints, boundaries)

    def _stage(
        self, kinds: str, incoming: int, outgoing: int, receives: bool, sends: bool
    ) -> tuple[StageCost, Footprint]:
        passes = self.times.stage(kinds, incoming * receives + outgoing * sends)
        footprint = self.activations.stage(kinds, incoming)
        link = self.times.link(outgoing) * sends
        return StageCost(*passes, link, footprint.resident, footprint.deferred), footprint


@dataclass(frozen=True)
class Pipeline:
    """A layout on its ranks, with all that is known before the work is put in order."""

    model: CostModel
    layout: Layout
    schedule: str
    stage_ranks: tuple[int, ...]
    costs: Sequence[StageCost]
    footprints: Sequence[Footprint]
    boundary_bytes: Sequence[int]  # after each stage

    @cached_property
    def rank_stages(self) -> list[list[int]]:
        stages: list[list[int]] = [[] for _ in range(self.model.setup.pp)]
        for stage, rank in enumerate(self.stage_ranks):
            stages[rank].append(stage)
        return stages

    @cached_property
    def rank_blocks(self) -> list[str]:
        return ["".join(self.layout.stages[stage] for stage in own) for own in self.rank_stages]

    @cached_property
    def states(self) -> list[State]:
        return [self.model.state(kinds) for kinds in self.rank_blocks]

    @cached_property
    def loads(self) -> list[float]:
        """Each rank's seconds of compute for one micro-batch."""
        return [sum(sum(self.costs[stage][:3]) for stage in own) for own in self.rank_stages]

    @cached_property
    def saved(self) -> list[int]:
        """Each rank's bytes for one micro-batch in flight."""
        return [sum(self.footprints[stage].resident for stage in own) for own in self.rank_stages]

    @cached_property
    def busiest_link(self) -> float:
        """Seconds that one micro-batch keeps the most used channel busy."""
        channels: defaultdict[frozenset[int], float] = defaultdict(float)
        for ranks, cost in zip(pairwise(self.stage_ranks), self.costs, strict=False):
            channels[frozenset(ranks)] += cost.link
        return max(channels.values(), default=0.0)

    @cached_property
    def updates(self) -> list[float]:
        """Each rank's seconds after the last backward."""
        users = self.model.weights.embedding_users
        holds = [any(kind in kinds for kind in users) for kinds in self.rank_blocks]
        shared = sum(holds) > 1
        return [
            self.model.times.update(state.parameters, shared and holder)
            for state, holder in zip(self.states, holds, strict=True)
        ]
