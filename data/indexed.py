"""Checks and reads Megatron's .bin and .idx."""

import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from conf.errors import UserError
from conf.messages import shown
from data.watched import BIN, IDX, OpenFile, Stamp, WatchedPair

Numbers = NDArray[np.int64]
Advance = Callable[[int], None]  # is called with the number of bytes just read

INDEX_COUNTS_OFFSET = 18
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 2**18


@dataclass(frozen=True)
class Contents:
    fingerprint: str
    tokens: int
    documents: int
    largest_id: int


def pair(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def fingerprint_files(paths: Iterable[Path], advance: Advance = lambda size: None) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        for chunk in _chunks(path, "u1"):
            digest.update(chunk.data)
            advance(chunk.nbytes)
    return digest.hexdigest()


def scan(prefix: Path, advance: Advance = lambda size: None) -> Contents:
    """Read both files through, in constant memory, and refuse them if they are damaged."""
    bin_path, idx_path = pair(prefix)
    dtype, sequences, boundaries = _read_header(idx_path)
    tokens = _check_tables(idx_path, np.dtype(dtype).itemsize, sequences, boundaries)
    size, expected = bin_path.stat().st_size, tokens * np.dtype(dtype).itemsize
    if size != expected:
        problem = "is truncated" if size < expected else "does not belong to its .idx"
        raise _damaged(bin_path, f"{problem}: it has {size:,} bytes, not {expected:,}")
    digest, largest = xxhash.xxh3_128(), 0
    for chunk in _chunks(bin_path, dtype):
        digest.update(chunk.data)
        advance(chunk.nbytes)
        largest = max(largest, int(chunk.max()))
        if chunk.min() < 0:
            raise _damaged(bin_path, f"holds the negative token id {chunk.min()}")
    for chunk in _chunks(idx_path, "u1"):
        digest.update(chunk.data)
        advance(chunk.nbytes)
    return Contents(digest.hexdigest(), tokens, boundaries - 1, largest)


def _read_header(path: Path) -> tuple[str, int, int]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
    magic, version, code, sequences, boundaries = _HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise _damaged(path, "is not a Megatron index")
    if path.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries:
        raise _damaged(path, "is truncated")
    if code not in _TOKEN_TYPES:
        raise _damaged(path, "does not describe whole numbers, as token ids are")
    return _TOKEN_TYPES[code], sequences, boundaries


def _check_tables(path: Path, token_bytes: int, sequences: int, boundaries: int) -> int:
    """Sequences must lie end to end, and documents cover them in order. Returns the tokens."""
    tokens = 0
    for lengths, pointers in zip(
        _chunks(path, "<i4", _HEADER.size, sequences),
        _chunks(path, "<i8", _HEADER.size + 4 * sequences, sequences),
        strict=True,
    ):
        ends = tokens + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or not np.array_equal(pointers, (ends - lengths) * token_bytes):
            raise _damaged(path, "is damaged: its lengths and offsets disagree")
        tokens = int(ends[-1])
    last, ordered = None, True
    for firsts in _chunks(path, "<i8", _HEADER.size + 12 * sequences, boundaries):
        ordered &= bool(firsts[0] == 0 if last is None else firsts[0] >= last)
        ordered &= bool((np.diff(firsts) >= 0).all())
        last = firsts[-1]
    if not ordered or last != sequences:
        raise _damaged(path, "is damaged: its documents do not cover its sequences")
    return tokens


def _chunks(
    path: Path, dtype: str, offset: int = 0, count: int = 2**62
) -> Iterator[NDArray[np.integer[Any]]]:
    """Read in chunks instead of mapping, so that a large file does not stay in our memory."""
    with path.open("rb") as file:
        file.seek(offset)
        while data := file.read(min(count, _CHUNK) * np.dtype(dtype).itemsize):
            chunk = np.frombuffer(data, dtype)
            count -= len(chunk)
            yield chunk


def _damaged(path: Path, problem: str) -> UserError:
    return UserError(
        f"{shown(path)} {problem}\nCopy the .bin and .idx again, or prepare them anew."
    )


class TokenFile:
    """A checked pair of files as one run of tokens, cut into documents.

    Tokens are read and not mapped, since truncating a mapped file kills its reader with SIGBUS.
    """

    def __init__(self, prefix: Path, contents: Contents, stamps: tuple[Stamp, ...] = ()) -> None:
        self.contents = contents
        self._files = WatchedPair(pair(prefix), contents.fingerprint, stamps)

    def hold(self) -> None:
        """Stay readable when the files are replaced, at the price of three file descriptors."""
        self._files.hold()

    def starts(self, documents: Numbers) -> Numbers:
        """Where each document starts; a number past the last gives the end of the tokens."""
        return self._files.use(IDX, lambda file: _Index(file, self.contents).starts(documents))

    def document_at(self, token: int) -> int:
        return self._files.use(IDX, lambda file: _Index(file, self.contents).document_at(token))

    def sequences(self, documents: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The starts and lengths of these documents' sequences, and how many each has."""
        return self._files.use(IDX, lambda file: _Index(file, self.contents).sequences(documents))

    def edges(self, start: int, stop: int) -> Numbers:
        """Where the documents of these tokens start, and where the last of them ends."""

        def look_up(file: OpenFile) -> Numbers:
            index = _Index(file, self.contents)
            first, last = index.document_at(start), index.document_at(stop - 1)
            return index.starts(np.arange(first, last + 2))

        return self._files.use(IDX, look_up)

    def read(self, starts: Numbers, lengths: Numbers) -> Numbers:
        """The tokens of these spans, joined."""
        size = self._dtype.itemsize
        spans = list(zip(lengths.tolist(), starts.tolist(), strict=True))

        def read_spans(file: OpenFile) -> bytes:
            return b"".join([os.pread(file.descriptor, n * size, at * size) for n, at in spans])

        return np.frombuffer(self._files.use(BIN, read_spans), self._dtype).astype(np.int64)

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        header = self._files.use(IDX, lambda file: os.pread(file.descriptor, _HEADER.size, 0))
        return np.dtype(_TOKEN_TYPES[_HEADER.unpack(header)[2]])


class _Index:
    """The tables of a checked .idx."""

    def __init__(self, file: OpenFile, contents: Contents) -> None:
        _, _, code, sequences, boundaries = _HEADER.unpack_from(file.mapped)
        self._contents, self._token_bytes = contents, np.dtype(_TOKEN_TYPES[code]).itemsize
        self._lengths = np.frombuffer(file.mapped, "<i4", sequences, _HEADER.size)
        self._pointers = np.frombuffer(file.mapped, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._firsts = np.frombuffer(file.mapped, "<i8", boundaries, _HEADER.size + 12 * sequences)

    def starts(self, documents: Numbers) -> Numbers:
        count = len(self._pointers)
        sequences = self._firsts[np.minimum(documents, self._contents.documents)]
        pointers = self._pointers[np.minimum(sequences, count - 1)]
        return np.where(sequences < count, pointers // self._token_bytes, self._contents.tokens)

    def sequences(self, documents: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        firsts = self._firsts[documents]
        counts = self._firsts[documents + 1] - firsts
        numbers = np.arange(counts.sum()) + (firsts + counts - np.cumsum(counts)).repeat(counts)
        starts = self._pointers[numbers] // self._token_bytes
        return starts, self._lengths[numbers].astype(np.int64), counts

    def document_at(self, token: int) -> int:
        # np.searchsorted would copy the tables, as they are not aligned.
        sequence = bisect_right(self._pointers, token * self._token_bytes) - 1
        return bisect_right(self._firsts, sequence, hi=self._contents.documents) - 1
