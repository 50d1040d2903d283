"""Ranks the set-ups by the formula, and leaves out those that cannot win."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from parallel.planner.auto.space import Space
from parallel.planner.costs import CostModel
from parallel.planner.estimate import or_inf
from parallel.planner.search import UNKNOWN, Score, Shapes
from parallel.planner.state import BlockSize, Count, Inventory
from parallel.setup import Setup

_CUTOFF = 1.2  # set-ups slower than this multiple of the best step are skipped
_WORTH_GOING_ON = 1.05  # larger micro-batches are not tried once one is this much slower
_WORTH_SAVING = 0.005  # the share of a step that a larger micro-batch must be able to save
_HUGE = 720 * 1024  # a micro-batch size so large that fixed costs vanish


class Rough(NamedTuple):
    score: Score
    at_best: float  # a lower bound on the step's seconds, for any layout and order
    state_fits: bool
    has_room: bool  # whether memory holds all the activations that any schedule could use


def rough(model: CostModel, shapes: Shapes, limit: float) -> Rough:
    """A set-up's step time by formula, without a layout or an order."""
    setup, counts = model.setup, model.inventory.counts
    blocks = [(cost, counts[block]) for block, cost in model.distinct.items()]
    work = sum(count * sum(cost.passes) for cost, count in blocks)
    forwards = sum(count * cost.passes.forward for cost, count in blocks) / work
    load, share = _fullest_rank(model, work)

    state = model.sizes.state([_repeated(cost.size, count) for cost, count in blocks])
    update = sum(model.times.update(state.elements, Count())) / setup.pp
    saved = sum(count * (cost.footprint.saved + model.hidden) for cost, count in blocks)
    passing: float = max(max(cost.footprint[2:4]) for cost, _ in blocks) + 4 * model.hidden
    if setup.offload and setup.device != "cpu":
        passing, saved = passing + share * saved, setup.pp * model.hidden
    casts = 2 * state.parameters * (setup.precision == "fp8" and setup.shard != "full")
    teaching = model.teaching(tuple(range(setup.pp)))
    update += teaching[0].seconds
    room = limit - share * (state.bytes + casts) - passing - max(own.weights for own in teaching)
    in_flight, wanted = room / (share * saved), min(setup.microbatches, setup.pp)

    link = model.times.link(1, model.times.bandwidths.pp(0, setup.pp - 1)) * (setup.pp > 1)
    times, can_pair = [], any(each.pairs_passes for each, _ in shapes)
    hideable = sum(count * sum(cost.waits) for cost, count in blocks) * can_pair
    hidden = min(hideable, work - hideable) / work  # the share of the work that pairs overlap
    kinds = {(each.splits_backward, each.pairs_passes, n // setup.pp) for each, n in shapes}
    for splits, pairs, virtual in kinds:
        filling = (setup.pp - 1) * (load / virtual * (forwards if splits else 1) + 2 * link)
        trip = work * ((1 + forwards) / 2 if splits else 1) + 2 * link * virtual * setup.pp
        steady = setup.microbatches * max(load, virtual * link)
        steady -= pairs * hidden * load * max(0, setup.microbatches - 1.5 * setup.pp)
        filling *= 1 + pairs
        times.append(max(steady + filling, trip + (setup.microbatches - 1) * load / virtual))
    seconds = min(times) * max(1, wanted / max(in_flight, 1)) + update
    return Rough(
        Score(max(0.0, share * saved - room), seconds),
        at_best=setup.microbatches * work * (1 - hidden) / setup.pp + update,
        state_fits=state.bytes / setup.pp <= limit,
        has_room=in_flight >= 3 * wanted,
    )


def _fullest_rank(model: CostModel, work: float) -> tuple[float, float]:
    """The busiest rank's seconds per micro-batch and share of the layers, with no layer split."""
    ranks, architecture = model.setup.pp, model.setup.architecture
    layers = architecture.num_layers + architecture.mtp_layers
    if ranks == 1 or not layers:
        return work, 1.0
    ends = [sum(cost.passes) for block, cost in model.distinct.items() if block.kind in "EL"]
    layer = (work - sum(ends)) / layers

    def holds_all(load: float) -> bool:
        beside_ends = sum((load * (1 + 1e-9) - end) // layer for end in ends)
        return beside_ends + (ranks - 2) * (load * (1 + 1e-9) // layer) >= layers

    least = max(work / ranks, *ends)
    starts = [start + layer * math.ceil((least - start) / layer - 1e-9) for start in (0, *ends)]
    load = min(filter(holds_all, (start + more * layer for start in starts for more in range(3))))
    return load, min(math.ceil(layers / ranks), max(1, load * (1 + 1e-9) // layer)) / layers


def _repeated(size: BlockSize, count: int) -> BlockSize:
    return BlockSize(Count._make(count * each for each in size.own), size.shared)


def ranked(space: Space, inventory: Inventory) -> list[tuple[Rough, Setup]]:
    floors: dict[object, float] = {}

    def floor(split: dict[str, Any]) -> float:
        """A lower bound on the step time. pp and dp don't change the work; sharding only adds."""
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
            if not (each.score.excess or space.is_long(setup)):
                cutoff = min(cutoff, each.score.seconds * _CUTOFF)

    def order(pair: tuple[Rough, Setup]) -> tuple[bool, int, Score]:
        """Those that fit come first, and of those the long programs last, by their length."""
        each, setup = pair
        length = setup.pp * setup.microbatches if space.is_long(setup) else 0
        return each.score.excess > 0, length, each.score

    return sorted(found, key=order)


def _least_seconds(space: Space, inventory: Inventory, split: dict[str, Any]) -> float:
    """The time of an ideal step: no bubble, update or fixed costs, and overlapped all-to-alls."""
    least = space.recomputes()[0]
    ideal: dict[str, Any] = {"shard": "none", "recompute": least, "micro_batch_size": _HUGE}
    setup = replace(space.base, **split | ideal)
    if not space.allows(setup):
        return 0.0  # no bound: its variants may still run, or will record the error
    blocks = CostModel(setup, inventory).distinct
    work = sum(inventory.counts[block] * sum(cost.passes) for block, cost in blocks.items())
    waits = sum(inventory.counts[block] * sum(cost.waits) for block, cost in blocks.items())
    return max(work - waits, waits) * space.global_batch_size / (_HUGE * setup.dp * setup.pp)


def _variants(
    space: Space, inventory: Inventory, split: dict[str, Any], cutoff: float
) -> Iterator[tuple[Rough, Setup]]:
    """Yield the split with ever larger micro-batches and more recompute, while those may help."""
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
