"""Format version 1, whose manifest lists every slice of every file. It must always open."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from checkpoint.slices import Place, Slice, check_cover, contains, count_chunks, overlap, whole_box
from model.parameters import Box

_KINDS = ("weight", "exp_avg", "exp_avg_sq")  # every tensor has all three


@dataclass(frozen=True)
class ListedSlice:
    kind: str
    name: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    checksums: list[str]  # one for each chunk of its bytes

    @property
    def box(self) -> Box:
        return Box(self.offsets, self.shape)


class ListedIndex:
    """The slices in a manifest's `shards`. It answers the same questions as a `PagedIndex`."""

    def __init__(self, shards: dict[str, Any]) -> None:
        self.slices = {
            file: {key: _parse_slice(part) for key, part in shard["slices"].items()}
            for file, shard in shards.items()
        }
        self._places: dict[tuple[str, str], list[Place]] = defaultdict(list)
        for file, slices in self.slices.items():
            for part in slices.values():
                self._places[part.kind, part.name].append(Place(part.box, file))
        self.kinds: dict[str, tuple[str, ...]] = {name: _KINDS for _, name in self._places}

    def find(self, wanted: Iterable[Slice]) -> list[list[Place]]:
        return [
            [place for place in self._places[kind, name] if overlap(place.box, box)]
            for kind, name, box in wanted
        ]

    def check_slices(self, shapes: dict[str, tuple[int, ...]], chunk_bytes: int) -> None:
        for file, slices in self.slices.items():
            for key, part in slices.items():
                _check_slice(f"{key} in {file}", part, shapes, chunk_bytes)
        for kind, (name, shape) in itertools.product(_KINDS, shapes.items()):
            boxes = (place.box for place in self._places[kind, name])
            check_cover(Slice(kind, name, whole_box(shape)), boxes)


def _parse_slice(part: dict[str, Any]) -> ListedSlice:
    return ListedSlice(**{**part, "offsets": tuple(part["offsets"]), "shape": tuple(part["shape"])})


def _check_slice(
    where: str, part: ListedSlice, shapes: dict[str, tuple[int, ...]], chunk_bytes: int
) -> None:
    if part.kind not in _KINDS or part.name not in shapes:
        raise ValueError(f"{where} belongs to no tensor of the model")
    if not contains(shapes[part.name], part.box):
        raise ValueError(f"{where} has a shape or offsets outside its tensor")
    if len(part.checksums) != count_chunks(part.shape, chunk_bytes):
        raise ValueError(f"{where} has the wrong number of checksums for its shape")
