"""Megatron's .bin and .idx: their check before a run, and their reading during it."""

import mmap
import os
import struct
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from support.errors import UserError
from support.text import shown

Numbers = NDArray[np.int64]
Advance = Callable[[int], None]  # is called with the number of bytes just read

Result = TypeVar("Result")

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 2**18
_BIN, _IDX = 0, 1
_MOST_RECHECKED_BYTES = 4 << 30  # every rank reads them, in the middle of a step


class Ranges:
    """Sorted, disjoint ranges of a file's tokens or documents, as one sequence of numbers."""

    def __init__(self, starts: ArrayLike, stops: ArrayLike) -> None:
        edges = np.array([starts, stops], np.int64)
        self.starts, self.stops = edges[:, edges[0] < edges[1]]
        self._totals = np.cumsum(self.stops - self.starts)

    def __len__(self) -> int:
        return int(self._totals[-1]) if len(self._totals) else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.digest() == other.digest()

    def __hash__(self) -> int:
        return self.digest()

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.starts.tobytes() + self.stops.tobytes())

    def take(self, indices: Numbers) -> Numbers:
        at = self._totals.searchsorted(indices, "right")
        numbers: Numbers = self.stops[at] - self._totals[at] + indices
        return numbers

    def run_from(self, numbers: Numbers) -> Numbers:
        """How many consecutive numbers there are from each of these on: 0 if it is left out."""
        at = self.starts.searchsorted(numbers, "right") - 1
        return np.where(at < 0, 0, np.maximum(self.stops[at] - numbers, 0))

    def others(self, count: int) -> "Ranges":
        return Ranges(np.append(0, self.stops), np.append(self.starts, count))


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


def hash_documents(prefix: Path, contents: Contents) -> Numbers:
    """A hash of each document's tokens, by which copies are found."""
    file, hashes = TokenFile(prefix, contents), np.empty(contents.documents, np.uint64)
    at_once = max(_CHUNK * contents.documents // contents.tokens, 1)
    for first in range(0, contents.documents, at_once):
        edges = file.starts(np.arange(first, min(first + at_once, contents.documents) + 1))
        tokens = file.read(edges[:1], edges[-1:] - edges[0])
        documents = np.split(tokens, edges[1:-1] - edges[0])
        hashes[first : first + at_once] = [xxhash.xxh3_64_intdigest(ids.data) for ids in documents]
    return hashes.view(np.int64)


def _read_header(path: Path) -> tuple[str, int, int]:
    with path.open("rb") as file:
        header = file.read(HEADER.size).ljust(HEADER.size, b"\xff")
    magic, version, code, sequences, boundaries = HEADER.unpack(header)
    if (magic, version) != (MAGIC, 1):
        raise _damaged(path, "is not a Megatron index")
    if path.stat().st_size < HEADER.size + 12 * sequences + 8 * boundaries:
        raise _damaged(path, "is truncated")
    if code not in TOKEN_TYPES:
        raise _damaged(path, "does not describe whole numbers, as token ids are")
    return TOKEN_TYPES[code], sequences, boundaries


def _check_tables(path: Path, token_bytes: int, sequences: int, boundaries: int) -> int:
    """Sequences must lie end to end, and documents cover them in order. Returns the tokens."""
    tokens = 0
    for lengths, pointers in zip(
        _chunks(path, "<i4", HEADER.size, sequences),
        _chunks(path, "<i8", HEADER.size + 4 * sequences, sequences),
        strict=True,
    ):
        ends = tokens + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0 or not np.array_equal(pointers, (ends - lengths) * token_bytes):
            raise _damaged(path, "is damaged: its lengths and offsets disagree")
        tokens = int(ends[-1])
    last, ordered = None, True
    for firsts in _chunks(path, "<i8", HEADER.size + 12 * sequences, boundaries):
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


class Stamp(NamedTuple):
    """The file metadata by which a change is noticed."""

    size: int
    modified: int
    changed: int  # shows an edit even where a tool has put the modification time back
    inode: int
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        s = os.stat(file)  # noqa: PTH116
        attributes = (s.st_mode, s.st_uid, s.st_gid, s.st_nlink)
        return cls(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino, attributes)

    def same_content(self, later: "Stamp") -> bool:
        by_chmod_or_link = self.inode == later.inode and self.attributes != later.attributes
        looks_same = (self.size, self.modified) == (later.size, later.modified)
        return looks_same and (self.changed == later.changed or by_chmod_or_link)


class _OpenFile:
    """Closes when its last reference is dropped, so no thread closes it while another reads."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    @cached_property
    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)


class TokenFile:
    """A checked pair of files as one run of tokens, cut into documents.

    Tokens are read and not mapped, since truncating a mapped file kills its reader with SIGBUS.
    """

    def __init__(self, prefix: Path, contents: Contents, stamps: tuple[Stamp, ...] = ()) -> None:
        """`stamps` are from before the check that found `contents`; by default, from now."""
        self.contents, self._paths = contents, pair(prefix)
        self._stamps = list(stamps or map(Stamp.of, self._paths))
        self._held: list[_OpenFile] = []

    def hold(self) -> None:
        """Stay readable when the files are replaced, at the price of three file descriptors."""
        with suppress(OSError):  # the first read reports the error
            self._held = [_OpenFile(path) for path in self._paths]

    def starts(self, documents: Numbers) -> Numbers:
        """Where each document starts; a number past the last gives the end of the tokens."""
        return self._use(_IDX, lambda file: _Index(file, self.contents).starts(documents))

    def document_at(self, token: int) -> int:
        return self._use(_IDX, lambda file: _Index(file, self.contents).document_at(token))

    def sequences(self, documents: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The starts and lengths of these documents' sequences, and how many each has."""
        return self._use(_IDX, lambda file: _Index(file, self.contents).sequences(documents))

    def edges(self, start: int, stop: int) -> Numbers:
        """Where the documents of these tokens start, and where the last of them ends."""

        def look_up(file: _OpenFile) -> Numbers:
            index = _Index(file, self.contents)
            first, last = index.document_at(start), index.document_at(stop - 1)
            return index.starts(np.arange(first, last + 2))

        return self._use(_IDX, look_up)

    def read(self, starts: Numbers, lengths: Numbers) -> Numbers:
        """The tokens of these spans, joined."""
        size = self._dtype.itemsize
        spans = list(zip(lengths.tolist(), starts.tolist(), strict=True))

        def read_spans(file: _OpenFile) -> bytes:
            return b"".join([os.pread(file.descriptor, n * size, at * size) for n, at in spans])

        return np.frombuffer(self._use(_BIN, read_spans), self._dtype).astype(np.int64)

    def _use(self, half: int, work: Callable[[_OpenFile], Result]) -> Result:
        """Run `work` on the .bin or the .idx, which must be unchanged before and after."""
        try:
            file = self._open(half)
            if self._is_unchanged(half, file):
                result = work(file)
                if self._is_unchanged(half, file):
                    return result
            cause = "it has another size or content, or is too large to check after a touch"
        except OSError as error:
            cause = str(error.strerror)
        raise UserError(
            f"{shown(self._paths[half])} changed or vanished after the run began: {cause}\n"
            "Restore it if its content changed, and start the run again."
        )

    def _open(self, half: int) -> _OpenFile:
        return self._held[half] if self._held else _OpenFile(self._paths[half])

    def _is_unchanged(self, half: int, file: _OpenFile) -> bool:
        stamp = Stamp.of(file.descriptor)
        if not self._stamps[half].same_content(stamp):
            return self._check_again()
        self._stamps[half] = stamp
        return True

    def _check_again(self) -> bool:
        """A rename, or a `touch` against a cluster's purge, changes only the stamps."""
        files, digest = [self._open(_BIN), self._open(_IDX)], xxhash.xxh3_128()
        stamps = [Stamp.of(file.descriptor) for file in files]
        if sum(stamp.size for stamp in stamps) > _MOST_RECHECKED_BYTES:
            return False
        for file, stamp in zip(files, stamps, strict=True):
            for offset in range(0, stamp.size, _CHUNK):
                digest.update(os.pread(file.descriptor, _CHUNK, offset))
        if same := digest.hexdigest() == self.contents.fingerprint:
            self._stamps = stamps
        return same

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        header = self._use(_IDX, lambda file: os.pread(file.descriptor, HEADER.size, 0))
        return np.dtype(TOKEN_TYPES[HEADER.unpack(header)[2]])


class _Index:
    """The tables of a checked .idx."""

    def __init__(self, file: _OpenFile, contents: Contents) -> None:
        _, _, code, sequences, boundaries = HEADER.unpack_from(file.mapped)
        self._contents, self._token_bytes = contents, np.dtype(TOKEN_TYPES[code]).itemsize
        self._lengths = np.frombuffer(file.mapped, "<i4", sequences, HEADER.size)
        self._pointers = np.frombuffer(file.mapped, "<i8", sequences, HEADER.size + 4 * sequences)
        self._firsts = np.frombuffer(file.mapped, "<i8", boundaries, HEADER.size + 12 * sequences)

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
