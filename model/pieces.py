"""A rank's view of the model: rectangular pieces of logical tensors."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from model.parameters import Box

PADDING = ""  # the name of a box that belongs to no tensor
_BLOCK_ELEMENTS = 1 << 23


class Piece(NamedTuple):
    """Part of a logical tensor. `tensor` is a contiguous view of the rank's own memory."""

    name: str
    offsets: tuple[int, ...]
    tensor: Tensor

    @property
    def box(self) -> Box:
        return Box(self.offsets, tuple(self.tensor.shape))


def row_blocks(piece: Piece, elements: int = 0) -> Iterator[Piece]:
    """Views of a piece, small enough that a copy of one costs little memory."""
    first, *others = piece.offsets
    for rows in _row_ranges(piece.box.shape, elements):
        yield Piece(piece.name, (first + rows.start, *others), piece.tensor[rows.start : rows.stop])


def empty_row_blocks(name: str, shape: tuple[int, ...]) -> Iterator[Piece]:
    """New fp32 pieces to read a whole tensor into, one after another."""
    for rows in _row_ranges(shape):
        offsets = (rows.start, *(0 for _ in shape[1:]))
        yield Piece(name, offsets, torch.empty(len(rows), *shape[1:], dtype=torch.float32))


def _row_ranges(shape: tuple[int, ...], elements: int = 0) -> Iterator[range]:
    if math.prod(shape):
        step = max((elements or _BLOCK_ELEMENTS) // math.prod(shape[1:]), 1)
        yield from (range(at, min(at + step, shape[0])) for at in range(0, shape[0], step))


def cut_into_pieces(flat: Tensor, start: int, boxes: Iterable[tuple[str, Box]]) -> Iterator[Piece]:
    """Cut `flat` into named pieces. It holds `boxes`, laid end to end, from element `start` on."""
    position = -start
    for name, box in boxes:
        size = math.prod(box.shape)
        first, last = max(0, -position), min(size, len(flat) - position)
        for index, part in _rectangles(box, first, last) if name != PADDING else ():
            elements = flat[position + index :][: math.prod(part.shape)]
            yield Piece(name, part.offsets, elements.view(part.shape))
        position += size


def _rectangles(box: Box, first: int, last: int) -> Iterator[tuple[int, Box]]:
    """Cover a flat range with boxes.

    A matrix needs up to three: a row's end, rows, a row's start.
    """
    strides = [math.prod(box.shape[dim + 1 :]) for dim in range(len(box.shape))]
    while first < last:
        index = [first // stride % size for stride, size in zip(strides, box.shape, strict=True)]
        dim = next(
            d for d, step in enumerate(strides) if first % step == 0 and first + step <= last
        )
        count = min((last - first) // strides[dim], box.shape[dim] - index[dim])
        offsets = tuple(start + at for start, at in zip(box.offsets, index, strict=True))
        yield first, Box(offsets, (*[1] * dim, count, *box.shape[dim + 1 :]))
        first += count * strides[dim]
