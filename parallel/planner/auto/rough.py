"""A set-up's step time by formula, without a layout or an order, to rank many thousands."""

import math
from typing import NamedTuple

from parallel.planner.costs import CostModel
from parallel.planner.search import Score, Shapes
from parallel.planner.state import BlockSize, Count


class Rough(NamedTuple):
    score: Score
    at_best: float  # a lower bound on the step's seconds, for any layout and order
    state_fits: bool
    has_room: bool  # whether memory holds all the activations that any schedule could use


def rough(model: CostModel, shapes: Shapes, limit: float) -> Rough:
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
    room = limit - share * (state.bytes + casts) - passing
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
