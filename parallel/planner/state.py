"""The memory that a rank holds all through a run: weights, gradients and optimizer state."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from model.layout import Block
from model.parameters import EMBEDDING, block_parameters
from parallel.setup import Setup


class State(NamedTuple):
    parameters: int  # of one process, before dp shards them; a shared one counts once
    weights: int  # these three in bytes
    gradients: int
    optimizer: int


class StateSizes:
    """Counts are those of the last tp rank, which has the largest share of an uneven split."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.element = 2 if setup.precision == "bf16" else 4
        self._units = cache(self._units_of)
        self.own: dict[str, int] = {}  # for each kind of block, without the shared embedding
        self.embedding_users = ""
        for kind in "EtmL":
            specs = block_parameters(setup.architecture, Block(kind))
            sizes = {spec.name: spec.numel(setup.tp - 1, setup.tp) for spec in specs}
            if EMBEDDING in sizes:
                self.embedding = sizes.pop(EMBEDDING)
                self.embedding_users += kind
            self.own[kind] = sum(sizes.values())

    def used_by(self, kind: str) -> int:
        return self.own[kind] + self.embedding * (kind in self.embedding_users)

    def state(self, kinds: str) -> State:
        """For a rank with these blocks."""
        uses = sum(map(kinds.count, self.embedding_users))
        own = sum(size * kinds.count(kind) for kind, size in self.own.items())
        count = own + self.embedding * (uses > 0)
        updated = self.updated(count)
        if self.setup.shard == "full":  # each use of the embedding has a copy
            stored = self.updated(own + self.embedding * uses)
            return State(count, 4 * stored, 4 * stored, 8 * updated)
        master = 0 if self.element == 4 else 4
        return State(count, self.element * count, 4 * count, (8 + master) * updated)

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
        blocks = (Block(kind) for kind in set(self.setup.architecture.blocks))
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
