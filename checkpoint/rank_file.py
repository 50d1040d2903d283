"""One rank's safetensors file: its slices, then a table with the checksum of each chunk."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch

from checkpoint.damage import check_size, checksum, damaged, parsing, reading
from checkpoint.manifest import Manifest, RankFile
from checkpoint.slices import Slice, count_chunks
from checkpoint.tensor_file import LENGTH_BYTES, encode_header
from checkpoint.version_1 import ListedIndex, ListedSlice

TABLE = "checksums"
CHECKSUM_BYTES = 8


class StoredSlice(NamedTuple):
    start: int  # in bytes, from the start of the file
    shape: tuple[int, ...]
    checksums: list[str]  # one for each chunk


class _Header(NamedTuple):
    size: int
    slices: dict[str, Any]  # safetensors' entries, by key
    table: Any  # the table's entry; None in version 1

    def start(self, entry: dict[str, Any]) -> int:
        return self.size + int(entry["data_offsets"][0])


def encode_rank_header(shapes: Mapping[str, tuple[int, ...]], chunks: int) -> bytes:
    table = {TABLE: (chunks, CHECKSUM_BYTES)}
    return encode_header({**shapes, **table}, torch.float32, {TABLE: torch.uint8})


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
            if isinstance(manifest.index, ListedIndex):
                stored = _from_manifest(folder, name, header, manifest.index.slices[name])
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
        stored[key] = StoredSlice(header.start(entry), tuple(entry["shape"]), checksums[first:end])
    if end != len(checksums):
        raise ValueError("it has the wrong number of checksums for its slices")
    return stored


def _from_manifest(
    folder: Path, name: str, header: _Header, listed: dict[str, ListedSlice]
) -> dict[str, StoredSlice]:
    """Version 1 has the checksums in its manifest."""
    stored = {}
    for key, part in listed.items():
        if key not in header.slices or tuple(header.slices[key]["shape"]) != part.shape:
            raise damaged(folder, f"{name} and the manifest disagree on {key}")
        found = StoredSlice(header.start(header.slices[key]), part.shape, part.checksums)
        stored[Slice(part.kind, part.name, part.box).key] = found
    return stored
