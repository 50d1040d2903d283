"""The memory that a rank holds all through a run: weights, gradients and optimizer state."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from model.layout import Block
from model.parameters import block_parameters
from parallel.setup import Setup


class Count(NamedTuple):
    """Of parameters' elements."""

    held: int = 0
    trained: int = 0


class BlockSize(NamedTuple):
    own: Count
    shared: dict[str, Count]  # by name

    @property
    def used(self) -> int:
        return self.own.held + sum(count.held for count in self.shared.values())


class State(NamedTuple):
    parameters: int  # of one process, before dp shards them; a shared one counts once
    weights: int  # these three in bytes
    gradients: int
    optimizer: int
    trained: int  # of the parameters
    shared: dict[str, Count]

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
        for spec in block_parameters(self.setup.architecture, block):
            size = spec.numel(self.setup.tp - 1, self.setup.tp)
            count = Count(size, size * spec.spread.trains)
            if spec.spread.shared:
                shared[spec.name] = count
            else:
                own.append(count)
        return BlockSize(_total(own), shared)

    def state(self, blocks: list[BlockSize]) -> State:
        """For a rank with these blocks."""
        shared = {name: count for block in blocks for name, count in block.shared.items()}
        own = _total(block.own for block in blocks)
        held, trained = _total([own, *shared.values()])
        moments = 8 * self.updated(trained)
        if self.setup.shard == "full":  # each use of a shared parameter has a copy
            uses = (count for block in blocks for count in block.shared.values())
            weights, gradients = (4 * self.updated(size) for size in _total([own, *uses]))
            return State(held, weights, gradients, moments, trained, shared)
        masters = 0 if self.element == 4 else 4 * self.updated(held)
        return State(held, self.element * held, 4 * trained, moments + masters, trained, shared)

    def updated(self, count: int) -> int:
        """How many of a rank's parameters its own optimizer updates."""
        return count if self.setup.shard == "none" else math.ceil(count / self.setup.dp)

    def fsdp_units(self, block: Block) -> tuple[int, int]:
        """The parameters of a block's largest FSDP unit, and those that are in no unit."""
        units = self._units(block)
        return max((size for name, size in units.items() if name), default=0), units[""]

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
        for spec in block_parameters(self.setup.architecture, block):
            parts = spec.path.split(".")
            around = (".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1))
            unit = next((name for name in around if name in self.setup.fsdp_units), "")
            units[unit] += spec.numel(self.setup.tp - 1, self.setup.tp)
        return units


def _total(counts: Iterable[Count]) -> Count:
    return Count(*map(sum, zip(*counts, strict=True)))
