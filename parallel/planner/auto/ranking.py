"""Ranks the set-ups by the formula, and leaves out those that cannot win."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parallel.planner.auto.rough import Rough, rough
from parallel.planner.auto.space import Space, or_inf
from parallel.planner.costs import CostModel
from parallel.planner.inventory import Inventory
from parallel.planner.search import UNKNOWN
from parallel.setup import Setup

_OUT_OF_THE_RACE = 1.2  # times the best step so far
_WORTH_GOING_ON = 1.05  # a micro-batch size that is slower by more ends the larger ones
_WORTH_SAVING = 0.005  # of a step, by a larger micro-batch
_HUGE = 720 * 1024  # samples, beside which a micro-batch's fixed costs vanish


def ranked(space: Space, inventory: Inventory) -> list[tuple[Rough, Setup]]:
    floors: dict[object, float] = {}

    def floor(split: dict[str, Any]) -> float:
        """Neither pp nor dp changes the work, and sharding only adds to it."""
        key = tuple(split[name] for name in ("cp", "tp", "ep", "sequence_parallel"))
        if key not in floors:
            floors[key] = _least_seconds(space, inventory, split)
        return floors[key]

    cutoff, found = math.inf, []
    for split in sorted(space.splits(), key=floor):
        if floor(split) > cutoff:
            break
        for each, setup in _variants(space, inventory, split, cutoff):
            found.append((each, setup))
            if not each.score.excess:
                cutoff = min(cutoff, each.score.seconds * _OUT_OF_THE_RACE)
    return sorted(found, key=lambda pair: pair[0].score)


def _least_seconds(space: Space, inventory: Inventory, split: dict[str, Any]) -> float:
    """Of a step with no bubble, no update, no fixed costs and hidden all-to-alls."""
    ideal = {"shard": "none", "recompute": space.recomputes()[0], "micro_batch_size": _HUGE}
    setup = replace(space.base, **split | ideal)
    if not space.allows(setup):
        return 0.0  # its variants tell why, or find a way
    blocks = CostModel(setup, inventory).distinct
    work = sum(inventory.counts[block] * sum(cost.passes) for block, cost in blocks.items())
    waits = sum(inventory.counts[block] * sum(cost.waits) for block, cost in blocks.items())
    return max(work - waits, waits) * space.global_batch_size / (_HUGE * setup.dp * setup.pp)


def _variants(
    space: Space, inventory: Inventory, split: dict[str, Any], cutoff: float
) -> Iterator[tuple[Rough, Setup]]:
    """With ever larger micro-batches and more recompute, while those may be of use."""
    best, smaller = UNKNOWN, None
    for size in space.micro_batch_sizes(split["dp"]):
        tried = []
        for setup in filter(None, (space.setup(split, size, way) for way in space.recomputes())):
            model = CostModel(setup, inventory)
            tried.append(found := rough(model, space.shapes(setup), or_inf(space.limit(setup))))
            yield found, setup
            if found.has_room or not found.state_fits or found.at_best > cutoff:
                break
        if not tried:
            continue
        score, seconds = min(each.score for each in tried), tried[0].at_best
        best = min(best, score)
        if best.excess or score > (0, best.seconds * _WORTH_GOING_ON):
            return
        if smaller:  # a larger size saves only fixed costs, which fall with 1 / size
            fixed = (smaller[1] - seconds) * smaller[0] / (size - smaller[0])
            if fixed < _WORTH_SAVING * seconds or seconds - fixed > cutoff:
                return
        smaller = size, seconds
