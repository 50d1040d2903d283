"""The bandwidth of a group of ranks, by the links that it crosses. Ranks fill nodes in order."""

import math
from typing import NamedTuple


class Network(NamedTuple):
    """A group is `size` ranks, each `stride` after the last. Rates are a rank's, in bytes/s."""

    ranks: int
    per_node: int
    inside: float  # within one node
    between: float  # between nodes, through the rank's own network adapter

    def ring(self, size: int, stride: int) -> float:
        """The bandwidth of a ring collective. NCCL uses the adapters of all members on a node."""
        near = self._on_one_node(size, stride)
        return self.inside if near == size else min(self.inside, near * self.between)

    def all_to_all(self, size: int, stride: int) -> float:
        """A rank sends to its node's members and to the others at the same time."""
        near = self._on_one_node(size, stride)
        if near == size:
            return self.inside
        return (size - 1) / max((size - near) / self.between, (near - 1) / self.inside)

    def pair(self, first: int, second: int, stride: int) -> float:
        """The bandwidth between two blocks of `stride` ranks, such as two pipeline ranks."""
        lowest, highest = min(first, second) * stride, (max(first, second) + 1) * stride - 1
        return self.inside if lowest // self.per_node == highest // self.per_node else self.between

    def _on_one_node(self, size: int, stride: int) -> int:
        """The fewest members of any such group that share a node."""
        if self.ranks <= self.per_node:
            return size
        return max(1, math.gcd(self.per_node, size * stride) // stride)
