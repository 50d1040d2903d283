"""Slices of logical tensors: their keys in a rank's file, and the geometry of their boxes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from model.parameters import Box

ELEMENT_BYTES = 4


class Slice(NamedTuple):
    """A rectangular part of one kind of state of one logical tensor."""

    kind: str
    name: str
    box: Box

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}@{','.join(map(str, self.box.offsets))}"

    @classmethod
    def from_key(cls, key: str, shape: Sequence[int]) -> Self:
        tensor, _, offsets = key.rpartition("@")
        kind, _, name = tensor.partition("/")
        return cls(kind, name, Box(tuple(map(int, offsets.split(","))), tuple(shape)))


class Place(NamedTuple):
    """Which rank's file holds a box of a tensor."""

    box: Box
    file: str


def count_chunks(shape: Sequence[int], chunk_bytes: int) -> int:
    return math.ceil(math.prod(shape) * ELEMENT_BYTES / chunk_bytes)


def whole_box(shape: tuple[int, ...]) -> Box:
    return Box((0,) * len(shape), shape)


def contains(shape: tuple[int, ...], box: Box) -> bool:
    return len(shape) == len(box.offsets) == len(box.shape) and all(
        0 <= start <= start + length <= whole
        for start, length, whole in zip(box.offsets, box.shape, shape, strict=True)
    )


def overlap(one: Box, other: Box) -> Box | None:
    offsets, shape = [], []
    for start, size, other_start, other_size in zip(*one, *other, strict=True):
        first, end = max(start, other_start), min(start + size, other_start + other_size)
        if end <= first:
            return None
        offsets.append(first)
        shape.append(end - first)
    return Box(tuple(offsets), tuple(shape))


def bounding_box(boxes: Sequence[Box]) -> Box:
    dims = range(len(boxes[0].shape))
    starts = tuple(min(box.offsets[dim] for box in boxes) for dim in dims)
    ends = [max(box.offsets[dim] + box.shape[dim] for box in boxes) for dim in dims]
    return Box(starts, tuple(ends[dim] - starts[dim] for dim in dims))


def check_cover(wanted: Slice, boxes: Iterable[Box]) -> None:
    """Raises ValueError unless `boxes` hold each element of `wanted` once, and nothing else."""
    if _corners(boxes) != _corners([wanted.box]):
        raise ValueError(
            f"the slices of {wanted.kind} {wanted.name} do not cover its shape exactly once"
        )


def _corners(boxes: Iterable[Box]) -> Counter[tuple[int, ...]]:
    """Signed counts of the boxes' corners.

    These are the finite differences, along all axes, of how many boxes cover each element. So equal
    counts mean equal coverage, and the check takes linear time.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        edges = [((start, 1), (start + size, -1)) for start, size in zip(*box, strict=True)]
        for corner in itertools.product(*edges):
            point, signs = zip(*corner, strict=True)
            corners[point] += math.prod(signs)
    return corners
