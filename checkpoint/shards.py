"""Writes one rank's file, and reads checked parts of any rank's, a chunk at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint.damage import checksum, damaged
from checkpoint.folders import write_durably
from checkpoint.lookup import locate, stored_slice
from checkpoint.manifest import Manifest, RankFile
from checkpoint.rank_file import StoredSlice, encode_rank_header, open_rank_file
from checkpoint.slices import ELEMENT_BYTES, Slice, overlap
from checkpoint.tensor_file import bytes_of
from model.parameters import Box
from model.pieces import Piece, cut_into_pieces

Tensors = Mapping[str, Sequence[Piece]]  # by kind


class Chunked(NamedTuple):
    """A piece on its way to the disk: its elements, cut where checksums start."""

    kind: str
    name: str
    box: Box
    chunks: Sequence[Tensor]

    @property
    def key(self) -> str:
        return Slice(self.kind, self.name, self.box).key


def cut_into_chunks(tensors: Tensors, chunk_bytes: int, widens: bool = False) -> list[Chunked]:
    """`widens` admits narrower floats, which are written as float32."""
    parts = []
    for kind, pieces in tensors.items():
        for piece in pieces:
            if piece.tensor.dtype != torch.float32 and not widens:
                raise TypeError(f"{kind} {piece.name} is {piece.tensor.dtype}, not float32")
            if piece.tensor.numel():
                chunks = piece.tensor.detach().view(-1).split(chunk_bytes // ELEMENT_BYTES)
                parts.append(Chunked(kind, piece.name, piece.box, chunks))
    if len({part.key for part in parts}) < len(parts):
        raise ValueError("two pieces of one tensor start at the same place")
    return parts


def write_shard(path: Path, parts: Sequence[Chunked]) -> RankFile:
    chunks = [chunk for part in parts for chunk in part.chunks]
    header = encode_rank_header({part.key: part.box.shape for part in parts}, len(chunks))
    table = bytearray()

    def contents() -> Iterator[bytes | memoryview]:
        yield header
        for chunk in chunks:
            content = bytes_of(chunk.cpu().float())
            table.extend(bytes.fromhex(checksum(content)))
            yield content
        yield bytes(table)

    size = write_durably(path, contents())
    return RankFile(size, checksum(header), checksum(bytes(table)))


class ShardReader:
    """Fills pieces from whichever slices overlap them. It holds one chunk in memory."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.non_finite: set[str] = set()  # the names of weights that hold NaN or infinity
        self._buffer = torch.empty(
            manifest.chunk_bytes // ELEMENT_BYTES, dtype=torch.float32, device="cpu"
        )

    @torch.no_grad()
    def fill(self, tensors: Tensors) -> None:
        pieces = [piece for kind in tensors for piece in tensors[kind]]
        wanted = [Slice(kind, piece.name, piece.box) for kind in tensors for piece in tensors[kind]]
        for name, parts in locate(self._manifest, wanted).items():
            with open_rank_file(self._manifest, name) as (file, slices):
                for part, numbers in parts.items():
                    stored = stored_slice(self._manifest, name, slices, part)
                    self._read(name, file, part, stored, [pieces[number] for number in numbers])

    def check(self, name: str) -> None:
        """Verify every byte of one rank's file, and add to `non_finite`."""
        with open_rank_file(self._manifest, name) as (file, slices):
            for key, stored in slices.items():
                self._read(name, file, Slice.from_key(key, stored.shape), stored, [])

    def _read(
        self, name: str, file: BufferedReader, part: Slice, stored: StoredSlice, pieces: list[Piece]
    ) -> None:
        """Copy a slice into the pieces that it overlaps. With no pieces, only verify it."""
        for number, expected in enumerate(stored.checksums):
            first = number * len(self._buffer)
            chunk = self._buffer[: math.prod(stored.shape) - first]
            copies = _copies(chunk, first, part, pieces)
            if pieces and not copies:
                continue
            file.seek(stored.start + first * ELEMENT_BYTES)
            content = bytes_of(chunk)
            if file.readinto(content) != len(content) or checksum(content) != expected:
                problem = f"{name} fails its checksum in {part.kind} {part.name}"
                raise damaged(self._manifest.folder, problem)
            if not pieces and part.kind == "weight" and not chunk.isfinite().all():
                self.non_finite.add(part.name)
            for target, source in copies:
                target.copy_(source)


def _copies(
    chunk: Tensor, first: int, part: Slice, pieces: list[Piece]
) -> list[tuple[Tensor, Tensor]]:
    """(target, source) views that move a chunk, a slice's elements from `first` on, into pieces."""
    return [
        (_view(piece, shared), _view(source, shared))
        for source in cut_into_pieces(chunk, first, [(part.name, part.box)])
        for piece in pieces
        if (shared := overlap(source.box, piece.box))
    ]


def _view(piece: Piece, box: Box) -> Tensor:
    spans = zip(box.offsets, box.shape, piece.offsets, strict=True)
    return piece.tensor[tuple(slice(start - at, start - at + size) for start, size, at in spans)]
