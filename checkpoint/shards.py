"""Writes one rank's file, and reads checked parts of any rank's, a chunk at a time."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint.damage import checksum, damaged, reading
from checkpoint.folders import write_durably
from checkpoint.manifest import ELEMENT_BYTES, KINDS, Manifest, Shard, Slice, contains
from checkpoint.tensor_file import LENGTH_BYTES, bytes_of, encode_header
from conf.errors import UserError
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
        return f"{self.kind}/{self.name}@{','.join(map(str, self.box.offsets))}"


def cut_into_chunks(tensors: Tensors, chunk_bytes: int) -> list[Chunked]:
    parts = []
    for kind, pieces in tensors.items():
        for piece in pieces:
            if piece.tensor.dtype != torch.float32:
                raise TypeError(f"{kind} {piece.name} is {piece.tensor.dtype}, not float32")
            if piece.tensor.numel():
                chunks = piece.tensor.detach().view(-1).split(chunk_bytes // ELEMENT_BYTES)
                parts.append(Chunked(kind, piece.name, piece.box, chunks))
    if len({part.key for part in parts}) < len(parts):
        raise ValueError("two pieces of one tensor start at the same place")
    return parts


def write_shard(path: Path, parts: Sequence[Chunked]) -> Shard:
    header = encode_header({part.key: part.box.shape for part in parts}, torch.float32)
    slices = {part.key: Slice(part.kind, part.name, *part.box, checksums=[]) for part in parts}

    def contents() -> Iterator[bytes | memoryview]:
        yield header
        for part in parts:
            for chunk in part.chunks:
                content = bytes_of(chunk.cpu())
                slices[part.key].checksums.append(checksum(content))
                yield content

    return Shard(write_durably(path, contents()), checksum(header), slices)


class ShardReader:
    """Fills pieces from whichever slices overlap them. It holds one chunk in memory."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._buffer = torch.empty(
            manifest.chunk_bytes // ELEMENT_BYTES, dtype=torch.float32, device="cpu"
        )
        self._places = defaultdict(list)
        for name, shard in manifest.shards.items():
            for key, part in shard.slices.items():
                self._places[part.kind, part.name].append((name, key, part.box))

    @torch.no_grad()
    def fill(self, tensors: Tensors) -> None:
        targets: dict[str, dict[str, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for kind, pieces in tensors.items():
            for piece in pieces:
                self._require(kind, piece)
                for name, key, box in self._places[kind, piece.name]:
                    if _overlap(box, piece.box):
                        targets[name][key].append(piece)
        for name, pieces_by_key in targets.items():
            self._read(name, pieces_by_key)

    def check(self, name: str) -> None:
        """Verify every byte of one shard."""
        self._read(name, dict.fromkeys(self._manifest.shards[name].slices))

    def _require(self, kind: str, piece: Piece) -> None:
        shape = self._manifest.shapes.get(piece.name)
        if kind not in KINDS or shape is None or not contains(shape, piece.box):
            raise UserError(
                f"the checkpoint {self._manifest.folder} holds another model: its {kind} "
                f"{piece.name} is {'missing' if shape is None else f'only {shape}'}\n"
                "Use the model settings that `pipeloom inspect` shows for it."
            )

    def _read(self, name: str, targets: Mapping[str, list[Piece] | None]) -> None:
        """Copy each slice into its pieces. With None for pieces, only verify it."""
        folder, slices = self._manifest.folder, self._manifest.shards[name].slices
        with reading(folder, name), (folder / name).open("rb") as file:
            starts = self._slice_starts(name, file)
            for key, pieces in targets.items():
                part = slices[key]
                for index, expected in enumerate(part.checksums):
                    first = index * len(self._buffer)
                    chunk = self._buffer[: math.prod(part.shape) - first]
                    copies = _copies(chunk, first, part, pieces or [])
                    if pieces and not copies:
                        continue
                    file.seek(starts[key] + first * ELEMENT_BYTES)
                    content = bytes_of(chunk)
                    if file.readinto(content) != len(content) or checksum(content) != expected:
                        problem = f"{name} fails its checksum in {part.kind} {part.name}"
                        raise damaged(folder, problem)
                    for target, source in copies:
                        target.copy_(source)

    def _slice_starts(self, name: str, file: BufferedReader) -> dict[str, int]:
        folder, shard = self._manifest.folder, self._manifest.shards[name]
        header = file.read(LENGTH_BYTES)
        length = int.from_bytes(header, "little")
        if length < shard.size:
            header += file.read(length)
        if checksum(header) != shard.header_checksum:
            raise damaged(folder, f"the header of {name} fails its checksum")
        entries = json.loads(header[LENGTH_BYTES:])
        for key, part in shard.slices.items():
            if key not in entries or tuple(entries[key]["shape"]) != part.shape:
                raise damaged(folder, f"{name} and the manifest disagree on {key}")
        return {key: len(header) + entries[key]["data_offsets"][0] for key in shard.slices}


def _copies(
    chunk: Tensor, first: int, part: Slice, pieces: list[Piece]
) -> list[tuple[Tensor, Tensor]]:
    """(target, source) views that move a chunk, a slice's elements from `first` on, into pieces."""
    return [
        (_view(piece, shared), _view(source, shared))
        for source in cut_into_pieces(chunk, first, [(part.name, part.box)])
        for piece in pieces
        if (shared := _overlap(source.box, piece.box))
    ]


def _overlap(one: Box, other: Box) -> list[range] | None:
    ranges = [
        range(max(start, other_start), min(start + size, other_start + other_size))
        for start, size, other_start, other_size in zip(*one, *other, strict=True)
    ]
    return ranges if all(ranges) else None


def _view(piece: Piece, ranges: list[range]) -> Tensor:
    pairs = zip(ranges, piece.offsets, strict=True)
    return piece.tensor[tuple(slice(part.start - at, part.stop - at) for part, at in pairs)]
