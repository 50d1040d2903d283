"""The memory that a rank holds all through a run: weights, gradients and optimizer state."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from model.assembled import Model, block_parameters, frozen_blocks
from model.blocks.costs import Effort, Footprint, Load, Workload
from model.layout import Block
from model.parameters import ParameterSpec, Role, Spread, parameters_in
from model.tiles import nf4_band
from parallel.optimizers.optimizer import MatrixOptimizer, Optimizer
from parallel.setup import Setup

_EXPERTS = "experts"


class Inventory:
    """Caches the sizes and costs of a model's blocks, which a search needs for many set-ups.

    Sizes are those of the last tp rank, which has the largest share of an uneven split.
    """

    def __init__(self, architecture: Model) -> None:
        self.architecture, self.specs = architecture, architecture.specs
        self.parameters = cache(self._parameters)
        self.matrices = cache(self._matrices)
        self.transforms = cache(self._transforms)
        self.of = cache(Inventory)  # a teacher's
        self.elements, self.costs = cache(self._elements), cache(self._costs)
        self.without_backward = frozen_blocks(architecture)
        self._firsts: dict[object, Block] = {}
        self.like = cache(self._like)
        self.counts = Counter(map(self.like, architecture.whole_blocks))

    def _like(self, block: Block) -> Block:
        """One block for all that have an equal spec and the same frozen parts."""
        key = self.specs[block], self._frozen_modules(block), block in self.without_backward
        return self._firsts.setdefault(key, block)

    def held(self, block: Block, tp: int, ep: int) -> Iterator[tuple[ParameterSpec, int]]:
        for spec in self.parameters(block):
            if spec.is_held(0, ep):
                yield spec, spec.numel(tp - 1, tp)

    def _matrices(self, block: Block, tp: int, ep: int) -> Counter[str]:
        """The elements of each matrix that fp8 multiplies by. Stacked ones count as one."""
        sizes: Counter[str] = Counter()
        for spec, size in self.held(block, tp, ep):
            if spec.role == "matrix":
                sizes[f"{spec.path} {spec.expert}"] += size
        return sizes

    def _transforms(self, block: Block, optimizer: Optimizer) -> "Transforms":
        if not isinstance(optimizer, MatrixOptimizer):
            return Transforms()
        specs = (spec for spec in self.parameters(block) if spec.spread.trains)
        shapes = Counter(spec.shape for spec in specs if spec.role in optimizer.matrix_roles)
        return Transforms(
            sum(count * optimizer.flops(*shape) for shape, count in shapes.items()),
            max((optimizer.flops(*shape) for shape in shapes), default=0),
            sum(count * math.prod(shape) for shape, count in shapes.items()),
            tuple(shapes.items()),
        )

    def _parameters(self, block: Block) -> list[ParameterSpec]:
        return block_parameters(self.architecture, block)

    def _elements(self, block: Block, tp: int, ep: int) -> Counter[tuple[str, Spread, Role]]:
        """Count a block's elements by name if they are shared or else "", by spread and by role."""
        found: Counter[tuple[str, Spread, Role]] = Counter()
        for spec, size in self.held(block, tp, ep):
            found[spec.name if spec.spread.shared else "", spec.spread, spec.role] += size
        return found

    def _costs(self, block: Block, work: Workload) -> tuple[Effort, Footprint]:
        spec = self.specs[block]
        if frozen := self._frozen_modules(block, work.tp):
            work = replace(work, frozen=frozen)
        unpacking, unpacked = self._dequantizing(block, work)
        effort = spec.effort(work) + unpacking
        if block not in self.without_backward:
            saved, deferred, forward, backward, split, _ = spec.footprint(work)
            more = unpacked
            if unpacked and not self.specs.routes(block):
                # A dense layer's backward has its other scratch between the products.
                more -= min(more, spec.footprint(replace(work, recompute="none")).backward_scratch)
            return effort, Footprint(
                saved, deferred, forward + unpacked, backward + more, split + more
            )
        # A block without backward saves nothing, as under full recompute.
        passing = spec.footprint(replace(work, recompute="full"))
        scratch = passing.saved + passing.forward_scratch + unpacked
        return Effort(effort.forward), Footprint(forward_scratch=scratch)

    def _dequantizing(self, block: Block, work: Workload) -> tuple[Effort, int]:
        """The work of unpacking NF4 for each product, and the bytes of the largest matrix."""
        if not self.architecture.quantize:
            return Effort(), 0
        sizes: Counter[str] = Counter()
        for spec, size in self.held(block, work.tp, work.ep):
            if spec.role == "nf4":
                sizes[spec.path] += parameters_in(size, spec.role)
        # Uncompiled, each value also passes through an index and an fp32 level.
        moved = 2 * (work.element + 0.6) if work.compiled else work.element + 12
        once = Load(elementwise=work.tp_chunks * moved * sizes.total(), operations=len(sizes) / 2)
        largest = max(sizes.values(), default=0)
        temporary = 0 if work.compiled else 6 * min(largest, nf4_band(work.device))
        backward = once + once if work.recompute == "full" else once
        return Effort(once, backward), work.element * largest + temporary

    def _frozen_modules(self, block: Block, tp: int = 1) -> tuple[tuple[str, int], ...]:
        """The block's frozen modules, each with the size of its adapter."""
        if not self.architecture.tuning.frozen:
            return ()
        prefix, adapters, training = self.specs.path(block), Counter[str](), set()
        for spec, size in self.held(block, tp, 1):
            module = spec.path.removeprefix(prefix).rpartition(".")[0].lstrip(".")
            adapters[module] += size if spec.role == "adapter" else 0
            if spec.spread.trains and spec.role != "adapter":
                training.add(module)
        return tuple(each for each in adapters.items() if each[0] not in training)


class Transforms(NamedTuple):
    """An optimizer's work on a block's whole matrices, over all ranks."""

    flops: float = 0
    costliest: float = 0  # one matrix, which one rank transforms alone
    elements: int = 0
    shapes: tuple[tuple[tuple[int, ...], int], ...] = ()  # each with its count


class Count(NamedTuple):
    """Counts of parameter elements, and what they cost the optimizer."""

    held: int = 0
    trained: int = 0
    held_part: float = 0  # these two: this rank's share, if the replicas shard the parameters
    trained_part: float = 0
    experts_elsewhere: float = 0  # these two: the expert elements in other ranks' shares
    trained_experts_elsewhere: float = 0
    state_bytes: float = 0  # these two: of the optimizer, for the elements that this rank updates
    update_bytes: float = 0
    parameters: int = 0  # the others count quantized ones by their size in the compute dtype

    @property
    def held_elsewhere(self) -> tuple[float, float]:
        """The parts of the other dp ranks, and of the other ranks with the same experts."""
        return self.held - self.held_part - self.experts_elsewhere, self.experts_elsewhere

    @property
    def trained_elsewhere(self) -> tuple[float, float]:
        experts = self.trained_experts_elsewhere
        return self.trained - self.trained_part - experts, experts

    def updated(self, shard: str) -> int:
        """The number of elements that this rank's optimizer updates."""
        return self.trained if shard == "none" else math.ceil(self.trained_part)


class BlockSize(NamedTuple):
    own: Count
    shared: dict[str, Count]  # by name

    @property
    def used(self) -> Count:
        return total([self.own, *self.shared.values()]) if self.shared else self.own


class State(NamedTuple):
    elements: Count  # of one process; a shared parameter counts once
    weights: int  # these three in bytes
    gradients: int
    optimizer: int
    shared: dict[str, Count]

    @property
    def parameters(self) -> int:
        """The rank's number of parameters before dp shards them."""
        return self.elements.parameters

    @property
    def bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer


class StateSizes:
    def __init__(self, setup: Setup, inventory: Inventory | None = None) -> None:
        self.setup, self.element = setup, setup.workload.element
        self._inventory, self._degrees = inventory or Inventory(setup.architecture), setup.degrees
        self._units = cache(self._units_of)

    def of_block(self, block: Block) -> BlockSize:
        own, shared = [], {}
        elements = self._inventory.elements(block, self.setup.tp, self.setup.ep)
        optimizer, is_sharded = self.setup.optimizer, self.setup.shard != "none"
        for (name, spread, role), stored in elements.items():
            size = self._in_compute_dtype(stored, role)
            trained, copies = size * spread.trains, self._degrees[spread.data_axis]
            elsewhere = (1 - 1 / copies) * (spread.data_axis == "edp")
            updated = trained / copies if is_sharded else trained
            count = Count(
                size,
                trained,
                size / copies,
                trained / copies,
                size * elsewhere,
                trained * elsewhere,
                updated * 4 * len(optimizer.state(role)),
                updated * optimizer.update_bytes(role),
                parameters_in(stored, role),
            )
            if name:
                shared[name] = count
            else:
                own.append(count)
        return BlockSize(total(own), shared)

    def state(self, blocks: list[BlockSize]) -> State:
        """The state of a rank that holds these blocks."""
        shared = {name: count for block in blocks for name, count in block.shared.items()}
        own, shard = total(block.own for block in blocks), self.setup.shard
        count = total([own, *shared.values()])
        moments = math.ceil(count.state_bytes)
        if shard == "full":  # each use of a shared parameter has a copy
            uses = total([own, *(each for block in blocks for each in block.shared.values())])
            gradients = 4 * uses.updated(shard)
            frozen = self.element * math.ceil(uses.held_part - uses.trained_part)
            return State(count, gradients + frozen, gradients, moments, shared)
        masters = 0 if self.element == 4 else 4 * count.updated(shard)
        return State(count, self.element * count.held, 4 * count.trained, moments + masters, shared)

    def fsdp_units(self, block: Block) -> tuple[int, int, int]:
        """The parameters of a block's largest FSDP unit, of its experts, and in no unit."""
        units = self._units(block)
        dense = (size for name, size in units.items() if name not in ("", _EXPERTS))
        return max(dense, default=0), units[_EXPERTS], units[""]

    def fsdp_stream_bytes(self) -> int:
        """What the allocator reserves beyond FSDP's tensors, as each of its streams has a pool."""
        if self.setup.shard != "full":
            return 0
        blocks = self.setup.architecture.specs.distinct_blocks.values()
        units = map(self.fsdp_units, blocks)
        largest = max(max(unit + experts, rest) for unit, experts, rest in units)
        return 2 * (self.element + 4) * largest  # two units' weights and fp32 gradients

    def _units_of(self, block: Block) -> Counter[str]:
        """A block's parameters by the innermost FSDP unit around them; "" is the stage itself."""
        units: Counter[str] = Counter()
        for spec, size in self._inventory.held(block, self.setup.tp, self.setup.ep):
            parts = spec.path.split(".")
            around = (".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1))
            unit = next((name for name in around if name in self.setup.fsdp_units), "")
            units[_EXPERTS if spec.expert else unit] += self._in_compute_dtype(size, spec.role)
        return units

    def _in_compute_dtype(self, elements: int, role: Role) -> int:
        return elements * 4 // self.element if role == "nf4" else elements


def total(counts: Iterable[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))
