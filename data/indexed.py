"""Checks and reads Megatron's .bin and .idx."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from conf.errors import UserError
from conf.megatron import import_megatron
from conf.messages import shown

Numbers = NDArray[np.int64]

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


def fingerprint_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        for chunk in _chunks(path, "u1"):
            digest.update(chunk.data)
    return digest.hexdigest()


def scan(prefix: Path) -> Contents:
    """Read both files through, in constant memory, and refuse them if they are damaged."""
    bin_path, idx_path = pair(prefix)
    dtype, sequences, boundaries = _read_header(idx_path)
    tokens = _check_tables(idx_path, np.dtype(dtype).itemsize, sequences, boundaries)
    size, expected = bin_path.stat().st_size, tokens * np.dtype(dtype).itemsize
    if size != expected:
        problem = "is truncated" if size < expected else "does not belong to its .idx"
        raise _damaged(bin_path, f"{problem}: it has {size:,} bytes, not {expected:,}")
    if not tokens:
        raise _damaged(bin_path, "holds no tokens")
    digest, largest = xxhash.xxh3_128(), 0
    for chunk in _chunks(bin_path, dtype):
        digest.update(chunk.data)
        largest = max(largest, int(chunk.max()))
        if chunk.min() < 0:
            raise _damaged(bin_path, f"holds the negative token id {chunk.min()}")
    for chunk in _chunks(idx_path, "u1"):
        digest.update(chunk.data)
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
    """Read and not mapped, so that a pass over a large file leaves none of it in our memory."""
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

    Everything returned is a copy: Megatron closes its memory maps under views that outlive it.
    """

    def __init__(self, prefix: Path, contents: Contents) -> None:
        self.contents = contents
        bin_path, idx_path = pair(prefix)
        try:
            dtype, _, boundaries = _read_header(idx_path)
            found = (bin_path.stat().st_size // np.dtype(dtype).itemsize, boundaries - 1)
        except OSError:
            found = None
        if found != (contents.tokens, contents.documents):
            raise UserError(
                f"{shown(bin_path)} changed or vanished after the run began\n"
                "Restore it, and start the run again."
            )
        self._dataset = import_megatron("datasets.indexed_dataset").IndexedDataset(str(prefix))

    def starts(self, documents: Numbers) -> Numbers:
        """Where each document starts; a number past the last gives the end of the tokens."""
        index = self._dataset.index
        sequences = index.document_indices[np.minimum(documents, self.contents.documents)]
        pointers = index.sequence_pointers[np.minimum(sequences, len(index) - 1)]
        return np.where(sequences < len(index), pointers // index.dtype_size, self.contents.tokens)

    def document_at(self, token: int) -> int:
        documents = range(self.contents.documents)
        return bisect_right(documents, token, key=lambda at: self.starts(np.array([at]))[0]) - 1

    def read(self, starts: Numbers, lengths: Numbers) -> Numbers:
        """The tokens of these spans, joined."""
        index, reader = self._dataset.index, self._dataset.bin_reader
        views = [
            reader.read(index.dtype, length, start * index.dtype_size)
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)
        ]
        return np.concatenate(views, dtype=np.int64)
