"""The memory that a rank holds all through a run: weights, gradients and optimizer state."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from model.blocks.costs import Workload
from model.layout import Block
from model.parameters import ParameterSpec, block_parameters
from parallel.setup import Setup

_EXPERTS = "experts"


class Count(NamedTuple):
    """Of parameters' elements."""

    held: int = 0
    trained: int = 0
    held_part: float = 0  # these two: a rank's part, if the ranks with copies shard them
    trained_part: float = 0

    def updated(self, shard: str) -> int:
        """How many a rank's own optimizer updates."""
        return self.trained if shard == "none" else math.ceil(self.trained_part)


class BlockSize(NamedTuple):
    own: Count
    shared: dict[str, Count]  # by name

    @property
    def used(self) -> Count:
        return total([self.own, *self.shared.values()])


class State(NamedTuple):
    count: Count  # of one process; a shared parameter counts once
    weights: int  # these three in bytes
    gradients: int
    optimizer: int
    shared: dict[str, Count]

    @property
    def parameters(self) -> int:
        """Before dp shards them."""
        return self.count.held

    @property
    def bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer


class StateSizes:
    """Counts are those of the last tp rank, which has the largest share of an uneven split."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.element = setup, setup.workload.element
        self._units = cache(self._units_of)

    def of_block(self, block: Block) -> BlockSize:
        own, shared = [], {}
        degrees = self.setup.degrees
        for spec, size in self._held(block):
            trained, copies = size * spec.spread.trains, degrees[spec.spread.data_axis]
            count = Count(size, trained, size / copies, trained / copies)
            if spec.spread.shared:
                shared[spec.name] = count
            else:
                own.append(count)
        return BlockSize(total(own), shared)

    def workload_of(self, block: Block) -> Workload:
        """With the block's frozen modules."""
        architecture, work = self.setup.architecture, self.setup.workload
        if not architecture.tuning.frozen:
            return work
        prefix, adapters, training = architecture.specs.path(block), Counter[str](), set()
        for spec, size in self._held(block):
            module = spec.path.removeprefix(prefix).rpartition(".")[0].lstrip(".")
            is_adapter = spec.spread.trains and architecture.lora.rank > 0
            adapters[module] += size * is_adapter
            training |= {module} if spec.spread.trains and not is_adapter else set()
        return replace(
            work, frozen=tuple(each for each in adapters.items() if each[0] not in training)
        )

    def state(self, blocks: list[BlockSize]) -> State:
        """For a rank with these blocks."""
        shared = {name: count for block in blocks for name, count in block.shared.items()}
        own, shard = total(block.own for block in blocks), self.setup.shard
        count = total([own, *shared.values()])
        moments = 8 * count.updated(shard)
        if shard == "full":  # each use of a shared parameter has a copy
            uses = total([own, *(each for block in blocks for each in block.shared.values())])
            gradients = 4 * uses.updated(shard)
            frozen = self.element * math.ceil(uses.held_part - uses.trained_part)
            return State(count, gradients + frozen, gradients, moments, shared)
        masters = 0 if self.element == 4 else 4 * count.updated(shard)
        return State(count, self.element * count.held, 4 * count.trained, moments + masters, shared)

    def fsdp_units(self, block: Block) -> tuple[int, int]:
        """The parameters of a block's largest FSDP unit, and those that are in no unit.

        Its experts are gathered inside that unit, and count with it.
        """
        units = self._units(block)
        largest = max(
            (size for name, size in units.items() if name not in ("", _EXPERTS)), default=0
        )
        return largest + units[_EXPERTS], units[""]

    def fsdp_stream_bytes(self) -> int:
        """What the allocator reserves beyond FSDP's tensors, as each of its streams has a pool."""
        if self.setup.shard != "full":
            return 0
        blocks = self.setup.architecture.specs.distinct_blocks.values()
        largest = max(max(self.fsdp_units(block)) for block in blocks)
        return 2 * (self.element + 4) * largest  # two units' weights and fp32 gradients

    def _units_of(self, block: Block) -> Counter[str]:
        """A block's parameters by the innermost FSDP unit around them; "" is the stage itself."""
        units: Counter[str] = Counter()
        for spec, size in self._held(block):
            parts = spec.path.split(".")
            around = (".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1))
            unit = next((name for name in around if name in self.setup.fsdp_units), "")
            units[_EXPERTS if spec.expert else unit] += size
        return units

    def _held(self, block: Block) -> Iterator[tuple[ParameterSpec, int]]:
        setup = self.setup
        for spec in block_parameters(setup.architecture, block):
            if spec.is_held(0, setup.ep):
                yield spec, spec.numel(setup.tp - 1, setup.tp)


def total(counts: Iterable[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))
