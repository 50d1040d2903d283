"""A rank's safetensors file: its slices, then a table with the checksum of each chunk.

Files are written and read a chunk at a time, so neither needs a copy of a whole tensor.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checkpoint.damage import check_size, checksum, damaged, parsing, reading
from checkpoint.folders import write_durably
from checkpoint.index import INDEX
from checkpoint.manifest import Manifest, RankFile
from checkpoint.slices import (
    ELEMENT_BYTES,
    Place,
    Slice,
    check_cover,
    contains,
    count_chunks,
    overlap,
    whole_box,
)
from checkpoint.tensor_file import LENGTH_BYTES, bytes_of, encode_header
from model.parameters import Box
from model.pieces import Piece, cut_into_pieces
from support.errors import UserError
from support.text import shown

TABLE = "checksums"
CHECKSUM_BYTES = 8

Tensors = Mapping[str, Sequence[Piece]]  # by kind
Located = dict[str, dict[Slice, list[int]]]


class StoredSlice(NamedTuple):
    start: int  # in bytes, from the start of the file
    shape: tuple[int, ...]
    checksums: list[str]  # one for each chunk
    holds_words: bool = False  # int32, as NF4 is, and not float32


class _Header(NamedTuple):
    size: int
    slices: dict[str, Any]  # safetensors' entries, by key
    table: Any  # the table's entry, if there is one

    def start(self, entry: dict[str, Any]) -> int:
        return self.size + int(entry["data_offsets"][0])


class Chunked(NamedTuple):
    """A piece on its way to the disk: its elements, cut where checksums start."""

    kind: str
    name: str
    box: Box
    chunks: Sequence[Tensor]

    @property
    def key(self) -> str:
        return Slice(self.kind, self.name, self.box).key


def cut_into_chunks(tensors: Tensors, chunk_bytes: int, frozen: bool = False) -> list[Chunked]:
    """`frozen` admits NF4's words, and narrower floats, which are written as float32."""
    parts = []
    for kind, pieces in tensors.items():
        for piece in pieces:
            if piece.tensor.dtype != torch.float32 and not frozen:
                raise TypeError(f"{kind} {piece.name} is {piece.tensor.dtype}, not float32")
            if piece.tensor.numel():
                chunks = piece.tensor.detach().view(-1).split(chunk_bytes // ELEMENT_BYTES)
                parts.append(Chunked(kind, piece.name, piece.box, chunks))
    if len({part.key for part in parts}) < len(parts):
        raise ValueError("two pieces of one tensor start at the same place")
    return parts


def write_shard(path: Path, parts: Sequence[Chunked]) -> RankFile:
    chunks = [chunk for part in parts for chunk in part.chunks]
    words = [part.key for part in parts if not part.chunks[0].is_floating_point()]
    header = encode_rank_header({part.key: part.box.shape for part in parts}, len(chunks), words)
    table = bytearray()

    def contents() -> Iterator[bytes | memoryview]:
        yield header
        for chunk in chunks:
            content = bytes_of(chunk.cpu().float() if chunk.is_floating_point() else chunk.cpu())
            table.extend(bytes.fromhex(checksum(content)))
            yield content
        yield bytes(table)

    size = write_durably(path, contents())
    return RankFile(size, checksum(header), checksum(bytes(table)))


def encode_rank_header(
    shapes: Mapping[str, tuple[int, ...]], chunks: int, words: Sequence[str] = ()
) -> bytes:
    table = {TABLE: (chunks, CHECKSUM_BYTES)}
    dtypes = dict.fromkeys(words, torch.int32) | {TABLE: torch.uint8}
    return encode_header({**shapes, **table}, torch.float32, dtypes)


def slices_in(path: Path, record: RankFile) -> list[Slice]:
    """What a file that was just written holds, by its header."""
    with path.open("rb") as file:
        header = _read_header(file, record)
    if not header:
        raise ValueError(f"{path} does not read back as it was written")
    return [Slice.from_key(key, entry["shape"]) for key, entry in header.slices.items()]


@contextmanager
def open_rank_file(
    manifest: Manifest, name: str
) -> Iterator[tuple[BufferedReader, dict[str, StoredSlice]]]:
    """The file and its slices by key, with all but the slices' own bytes verified."""
    folder, record = manifest.folder, manifest.shards[name]
    with reading(folder, name), (folder / name).open("rb") as file:
        check_size(folder, name, os.fstat(file.fileno()).st_size, record.size)
        with parsing(folder, name):
            if not (header := _read_header(file, record)):
                raise damaged(folder, f"the header of {name} fails its checksum")
            if name in manifest.listed:
                stored = _from_manifest(manifest, name, header)
            else:
                stored = _from_table(manifest, name, header, file)
        yield file, stored


def _read_header(file: BufferedReader, record: RankFile) -> _Header | None:
    """Read the file's header, or return None if it fails its checksum."""
    content = file.read(LENGTH_BYTES)
    length = int.from_bytes(content, "little")
    if length < record.size:
        content += file.read(length)
    if checksum(content) != record.header_checksum:
        return None
    entries = json.loads(content[LENGTH_BYTES:])
    entries.pop("__metadata__", None)
    table = entries.pop(TABLE, None)
    return _Header(len(content), entries, table)


def _from_table(
    manifest: Manifest, name: str, header: _Header, file: BufferedReader
) -> dict[str, StoredSlice]:
    file.seek(header.start(header.table))
    table = file.read()
    # This also ties the file to its step, as a rank's header is the same at every step.
    if checksum(table) != manifest.shards[name].table_checksum:
        raise damaged(manifest.folder, f"the checksum table of {name} fails its checksum")
    checksums = [
        table[at : at + CHECKSUM_BYTES].hex() for at in range(0, len(table), CHECKSUM_BYTES)
    ]
    stored, end = {}, 0
    for key, entry in header.slices.items():
        first, end = end, end + count_chunks(entry["shape"], manifest.chunk_bytes)
        stored[key] = StoredSlice(
            header.start(entry),
            tuple(entry["shape"]),
            checksums[first:end],
            entry["dtype"] == "I32",
        )
    if end != len(checksums):
        raise ValueError("it has the wrong number of checksums for its slices")
    return stored


def _from_manifest(manifest: Manifest, name: str, header: _Header) -> dict[str, StoredSlice]:
    stored = {}
    for key, (shape, checksums) in manifest.listed[name].items():
        if key not in header.slices or tuple(header.slices[key]["shape"]) != shape:
            raise damaged(manifest.folder, f"{name} and the manifest disagree on {key}")
        stored[key] = StoredSlice(header.start(header.slices[key]), shape, checksums)
    return stored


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
            chunk = chunk.view(torch.int32) if stored.holds_words else chunk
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
        (view_of(piece, shared), view_of(source, shared))
        for source in cut_into_pieces(chunk, first, [(part.name, part.box)])
        for piece in pieces
        if (shared := overlap(source.box, piece.box))
    ]


def view_of(piece: Piece, box: Box) -> Tensor:
    spans = zip(box.offsets, box.shape, piece.offsets, strict=True)
    return piece.tensor[tuple(slice(start - at, start - at + size) for start, size, at in spans)]


def locate(manifest: Manifest, wanted: Sequence[Slice]) -> Located:
    """By file, the slices to read, each with the positions in `wanted` of those it overlaps."""
    kinds = manifest.kinds
    for part in wanted:
        _require_tensor(manifest, part)
        _require_kind(manifest, part, kinds[part.name])
    located: Located = defaultdict(lambda: defaultdict(list))
    for number, places in enumerate(manifest.index.find(wanted)):
        part = wanted[number]
        with parsing(manifest.folder, INDEX):
            _check_places(manifest, part, places)
        for place in places:
            located[place.file][part._replace(box=place.box)].append(number)
    return located


def stored_slice(
    manifest: Manifest, file: str, slices: dict[str, StoredSlice], part: Slice
) -> StoredSlice:
    """The slice `part` among a file's `slices`. It is damage if the file and index disagree."""
    stored = slices.get(part.key)
    if not stored or stored.shape != part.box.shape:
        raise damaged(manifest.folder, f"{file} and {INDEX} disagree on {part.key}")
    return stored


def check_index(manifest: Manifest) -> None:
    """Verify all of the index: its bytes, that it covers every tensor, and that the files agree."""
    manifest.index.verify()
    everything = [
        Slice(kind, name, whole_box(manifest.shapes[name]))
        for name, kinds in manifest.kinds.items()
        for kind in kinds
    ]
    for file, parts in locate(manifest, everything).items():
        with open_rank_file(manifest, file) as (_, slices):
            for part in parts:
                stored_slice(manifest, file, slices, part)


def _require_tensor(manifest: Manifest, part: Slice) -> None:
    shape = manifest.shapes.get(part.name)
    if shape is None or not contains(shape, part.box):
        raise UserError(
            f"the checkpoint {manifest.folder} holds another model: its {part.kind} "
            f"{part.name} is {'missing' if shape is None else f'only {shape}'}\n"
            "Use the model settings that `pipeloom inspect` shows for it."
        )


def _require_kind(manifest: Manifest, part: Slice, kinds: tuple[str, ...]) -> None:
    if part.kind not in kinds:
        raise UserError(
            f"the checkpoint {manifest.folder} has no {part.kind} for {part.name}, only "
            f"{shown(', '.join(kinds))}: it was saved with that tensor frozen, or by another "
            "optimizer\nTo start from its weights, give it as checkpoint.load with "
            "checkpoint.weights_only=true and a new run.dir."
        )


def _check_places(manifest: Manifest, part: Slice, places: list[Place]) -> None:
    for box, file in places:
        if file not in manifest.shards:
            raise ValueError(f"it names {file}, which the manifest does not")
        if not contains(manifest.shapes[part.name], box):
            raise ValueError(f"a slice of {part.kind} {part.name} lies outside its tensor")
    check_cover(part, filter(None, (overlap(place.box, part.box) for place in places)))
