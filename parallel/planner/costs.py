"""Puts a price in time and memory on each block, stage and rank of a layout."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from model.blocks.costs import Footprint, in_sequence
from model.layout import Block, Layout
from model.tiles import matrices_at_once
from parallel.optimizers.optimizer import MatrixOptimizer
from parallel.planner.state import BlockSize, Inventory, State, StateSizes, Transforms, total
from parallel.planner.times import Passes, Spent, Times, summed
from parallel.schedule import Schedule, StageCost
from parallel.schedule.build import fixed_orders
from parallel.schedule.orders import Orders
from parallel.schedule.schedules import find_schedule
from parallel.schedule.zero_bubble import most_saved
from parallel.setup import Setup


@dataclass(frozen=True, eq=False)
class BlockCost:
    """The cost of a block. Blocks with equal specs and the same frozen parts share one."""

    passes: Passes
    spent: Spent  # the same seconds, by their cause
    footprint: Footprint
    size: BlockSize
    has_backward: bool = True
    waits: tuple[float, float] = (0.0, 0.0)  # all-to-all waits in forward and backward
    transforms: Transforms = Transforms()


Blocks = tuple[BlockCost, ...]


class Teaching(NamedTuple):
    """What a teacher's pass, which comes before each step, costs one rank."""

    seconds: float = 0.0
    weights: int = 0  # these three in bytes
    lessons: int = 0  # the last hidden states, which the whole step keeps
    scratch: int = 0


class CostModel:
    def __init__(self, setup: Setup, inventory: Inventory | None = None) -> None:
        self.setup, self.work = setup, setup.workload
        self.inventory = inventory or Inventory(setup.architecture)
        self.hidden = self.work.between(setup.architecture.hidden_size)  # bytes of a hidden state
        self.sizes, self.times = StateSizes(setup, self.inventory), Times(setup)
        self._costs = cache(self._block)
        self.cost_of = cache(lambda block: self._costs(self.inventory.like(block)))
        self.distinct = {block: self._costs(block) for block in self.inventory.counts}
        # A search meets the same few stages again and again.
        self.stage, self.state = cache(self._stage), cache(self._state)
        self.orders, self.in_flight = cache(self._orders), cache(self._in_flight)
        self.teaching, self.transforming = cache(self._teaching), cache(self._transforming)

    def price(self, layout: Layout, schedule: Schedule | str) -> "Pipeline":
        schedule = find_schedule(schedule)
        ranks = schedule.place(len(layout.stages), self.setup.pp)
        blocks = [tuple(map(self.cost_of, stage)) for stage in layout.blocks]
        states = list(accumulate((kinds.count("m") for kinds in layout.stages), initial=1))
        states[0] = states[-1] = 0
        links = [0, *(a != b and self.times.bandwidths.pp(a, b) for a, b in pairwise(ranks)), 0]
        stages = [
            self.stage(own, states[index], states[index + 1], links[index] > 0, links[index + 1])
            for index, own in enumerate(blocks)
        ]
        costs, footprints, on_host = zip(*stages, strict=True)
        boundaries = [count * self.hidden for count in states[1:]]
        per_stage = blocks, costs, footprints, on_host, boundaries
        return Pipeline(self, layout, schedule, ranks, *per_stage)

    def _block(self, block: Block) -> BlockCost:
        effort, footprint = self.inventory.costs(block, self.work)
        size = self.sizes.of_block(block)
        has_backward = block not in self.inventory.without_backward
        passes, spent = self.times.block(effort, size.used, footprint.saved, has_backward)
        waits = self.times.hideable(effort)
        transforms = self.inventory.transforms(block, self.setup.optimizer)
        return BlockCost(passes, spent, footprint, size, has_backward, waits, transforms)

    def _stage(
        self, blocks: Blocks, incoming: int, outgoing: int, receives: bool, sends_at: float
    ) -> tuple[StageCost, Footprint, int]:
        """A stage's cost, its footprint, and the bytes that offload would copy to the host.

        `incoming` and `outgoing` count hidden states. `sends_at` is the bandwidth to the next
        stage's rank, or 0 if both share a rank.
        """
        remote = incoming * receives + outgoing * bool(sends_at)
        passes = self.times.stage((block.passes for block in blocks), remote)
        own = in_sequence([each.footprint for each in blocks if each.has_backward], self.hidden)
        if frozen := [each.footprint.forward_scratch for each in blocks if not each.has_backward]:
            incoming = int(len(frozen) < len(blocks))  # the last frozen block's output
            own = own._replace(forward_scratch=max(own.forward_scratch, max(frozen) - own.saved))
        frees = self.setup.offload and self.setup.device != "cpu"  # a CPU is its own host
        saved = incoming * self.hidden + own.saved
        on_host = saved if frozen else own.saved  # a stage's own inputs stay on the device
        footprint = own._replace(saved=saved, offloadable=on_host * frees)
        link = self.times.link(outgoing, sends_at) if sends_at else 0.0
        waits = (sum(block.waits[way] for block in blocks) for way in (0, 1))
        cost = StageCost(*passes, link, footprint.resident, footprint.deferred, *waits)
        return cost, footprint, on_host

    @cached_property
    def _of_teacher(self) -> "CostModel":
        theirs = self.setup.of_teacher
        assert theirs
        return CostModel(theirs, self.inventory.of(theirs.architecture))

    def _teaching(self, stage_ranks: tuple[int, ...]) -> list[Teaching]:
        if not self.setup.of_teacher:
            return [Teaching()] * self.setup.pp
        model, setup = self._of_teacher, self.setup.of_teacher
        held: list[list[Block]] = [[] for _ in range(setup.pp)]
        for rank, stage in zip(
            stage_ranks, setup.even_layout(len(stage_ranks)).blocks, strict=True
        ):
            held[rank] += stage
        costs = [list(map(model.cost_of, own)) for own in held]
        # The student's head computes the teacher's logits, and has them in its own cost.
        loads = [
            sum(cost.passes.forward for cost, block in zip(*own, strict=True) if block.kind != "L")
            for own in zip(costs, held, strict=True)
        ]
        seconds = (setup.microbatches - 1) * max(loads) + sum(loads)
        ranks = []
        for rank, (own, blocks) in enumerate(zip(costs, held, strict=True)):
            weights, has_head = model.state(tuple(own)).bytes, rank == stage_ranks[-1]
            layers = [cost for cost, block in zip(own, blocks, strict=True) if block.kind != "L"]
            scratch = max((cost.footprint.forward_scratch for cost in layers), default=0)
            if setup.shard == "full" and own:
                scratch += 2 * self.work.element * max(cost.size.used.held for cost in own)
                weights += has_head * self.work.element * own[-1].size.used.held  # a whole copy
            lessons = has_head * setup.microbatches * model.hidden
            ranks.append(Teaching(seconds, weights, lessons, scratch + 4 * model.hidden))
        return ranks

    def _transforming(self, blocks: Blocks) -> tuple[Spent, int]:
        """The seconds and the buffers in which a stage's ranks transform their blocks' matrices."""
        setup, own = self.setup, [block.transforms for block in blocks if block.transforms.flops]
        if not own:
            return Spent(), 0
        ranks, shapes = setup.world_size // setup.pp, Counter[tuple[int, ...]]()
        for each in own:
            shapes.update(dict(each.shapes))
        copies = setup.degrees["dp_cp"] if setup.shard == "none" else 1  # that get each result
        flops = max(sum(each.flops for each in own) / ranks, *(each.costliest for each in own))
        moved = (1 + copies) * self.work.element * sum(each.elements for each in own) / ranks
        scratch = 0
        for shape, count in shapes.items():
            size = math.prod(shape)
            batch = min(matrices_at_once(size), math.ceil(count / ranks))
            # The batch, two iterates and two Gram matrices, and the rounds before and after it.
            beside = (1 + copies) * (2 if ranks > 1 else 1) * size
            scratch = max(scratch, batch * (3 * size + 2 * min(shape) ** 2 + beside))
        return self.times.transforms(flops, moved * (ranks > 1)), self.work.element * scratch

    def _state(self, blocks: Blocks) -> State:
        return self.sizes.state([block.size for block in blocks])

    def _orders(self, schedule: Schedule, num_stages: int) -> Orders:
        return fixed_orders(schedule, num_stages, self.setup.pp, self.setup.microbatches)

    def _in_flight(self, schedule: Schedule, num_stages: int) -> list[float] | None:
        """About how many micro-batches each rank holds at once; None if the schedule adapts."""
        if schedule.orders is None:
            return None
        held = Counter(schedule.place(num_stages, self.setup.pp))
        equal = [StageCost(deferred=0)] * num_stages
        orders = self.orders(schedule, num_stages)
        return [most_saved(order, equal) / held[rank] for rank, order in enumerate(orders)]


@dataclass(frozen=True)
class Pipeline:
    """A layout on its ranks, with all that is known before the work is put in order."""

    model: CostModel
    layout: Layout
    schedule: Schedule
    stage_ranks: tuple[int, ...]
    blocks: Sequence[Blocks]  # this field and the next four have one entry per stage
    costs: Sequence[StageCost]
    footprints: Sequence[Footprint]
    host_bytes: Sequence[int]  # of one micro-batch, if it is offloaded
    boundary_bytes: Sequence[int]  # bytes of the hidden states that leave the stage

    @cached_property
    def rank_stages(self) -> list[list[int]]:
        stages: list[list[int]] = [[] for _ in range(self.model.setup.pp)]
        for stage, rank in enumerate(self.stage_ranks):
            stages[rank].append(stage)
        return stages

    @cached_property
    def frozen_stages(self) -> int:
        trains = [any(block.has_backward for block in own) for own in self.blocks]
        return trains.index(True)

    @cached_property
    def held(self) -> list[Blocks]:
        return [sum((self.blocks[stage] for stage in own), ()) for own in self.rank_stages]

    @cached_property
    def states(self) -> list[State]:
        states = list(map(self.model.state, self.held))
        if not self.model.setup.of_teacher:
            return states
        pairs = zip(states, self.teaching, strict=True)
        return [state._replace(weights=state.weights + own.weights) for state, own in pairs]

    @property
    def teaching(self) -> list[Teaching]:
        return self.model.teaching(self.stage_ranks)

    @property
    def in_flight(self) -> list[float] | None:
        return self.model.in_flight(self.schedule, len(self.costs))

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
        """Each rank's seconds outside the program: after the last backward, and for a teacher."""
        return list(map(sum, self.spent_in_updates))

    @cached_property
    def spent_in_updates(self) -> list[Spent]:
        holders = Counter(name for state in self.states for name in state.shared)
        times = []
        for state, teaching, held in zip(self.states, self.teaching, self.held, strict=True):
            shared = total(size for name, size in state.shared.items() if holders[name] > 1)
            spent = self.model.times.update(state.elements, shared)
            if teaching.seconds or isinstance(self.model.setup.optimizer, MatrixOptimizer):
                spent = summed([spent, Spent(teaching.seconds), self.model.transforming(held)[0]])
            times.append(spent)
        return times
