"""Reads a checked .bin and .idx, and notices when they are no longer what was checked."""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from conf.errors import UserError
from conf.messages import shown
from conf.progress import progress

BIN, IDX = 0, 1
MAX_RECHECKED_BYTES = 2**32  # reading more in the middle of a step could be taken for a hang

Result = TypeVar("Result")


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

    def vouches_for(self, later: "Stamp") -> bool:
        """Whether the content is unchanged.

        chmod, chown and links move ctime without changing it.
        """
        explained = self.inode == later.inode and self.attributes != later.attributes
        return self[:2] == later[:2] and (self.changed == later.changed or explained)


class OpenFile:
    """Closes when its last reference is dropped, so no thread closes it while another reads."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    @cached_property
    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)


class WatchedPair:
    def __init__(
        self, paths: tuple[Path, Path], fingerprint: str, stamps: tuple[Stamp, ...]
    ) -> None:
        """`stamps` are from before `fingerprint` was taken.

        If empty, the files are hashed again.
        """
        self._paths, self._fingerprint = paths, fingerprint
        self._stamps = list(stamps)
        self._refused: list[Stamp] = []
        self._held: list[OpenFile] = []

    def hold(self) -> None:
        """Keep both files open, so that they survive being replaced. Otherwise each use reopens."""
        with suppress(OSError):  # the first use reports the error
            self._held = [OpenFile(path) for path in self._paths]

    def use(self, half: int, work: Callable[[OpenFile], Result]) -> Result:
        """Run `work` on the BIN or IDX file, and check that the file is intact before and after."""
        while True:
            try:
                file = self._open(half)
                if not self._looks_intact(half, file):
                    self._check_again(half)
                    continue
                result = work(file)
                if self._looks_intact(half, file):
                    return result
            except OSError as error:
                if not self._held:
                    raise _unreadable(error.filename or self._paths[half], error) from None
                self._held = []  # NFS drops a replaced file, but the new one may be identical

    def _open(self, half: int) -> OpenFile:
        held = self._held
        return held[half] if held else OpenFile(self._paths[half])

    def _looks_intact(self, half: int, file: OpenFile) -> bool:
        stamp = Stamp.of(file.descriptor)
        if intact := bool(self._stamps) and self._stamps[half].vouches_for(stamp):
            self._stamps[half] = stamp
        return intact

    def _check_again(self, half: int) -> None:
        """Hash the files again: `touch`, or preparing the same text again, changes only stamps."""
        files = [self._open(BIN), self._open(IDX)]
        stamps = [Stamp.of(file.descriptor) for file in files]
        for path, before, now in zip(self._paths, self._stamps, stamps, strict=False):
            if before.size != now.size:
                raise _changed(path, f": it has {now.size:,} bytes, not {before.size:,}")
        size = sum(stamp.size for stamp in stamps)
        if self._stamps and size > MAX_RECHECKED_BYTES:
            raise _changed(self._paths[half], ": it has a new time stamp")
        if stamps == self._refused or self._hash(files, size) != self._fingerprint:
            self._refused = stamps
            edited = self._stamps and not self._stamps[BIN].vouches_for(stamps[BIN])
            raise _changed(self._paths[BIN if edited else half], ": its content differs")
        self._stamps = stamps

    def _hash(self, files: list[OpenFile], size: int) -> str:
        digest = xxhash.xxh3_128()
        with progress(f"checking {shown(self._paths[BIN])} again", size) as meter:
            for file in files:
                offset = 0
                while chunk := os.pread(file.descriptor, 2**20, offset):
                    digest.update(chunk)
                    offset += len(chunk)
                    meter.advance(len(chunk))
        return digest.hexdigest()


def _unreadable(path: Path, error: OSError) -> UserError:
    if isinstance(error, FileNotFoundError):
        return _changed(path, ": it is gone")
    return UserError(
        f"cannot read {shown(path)}: {error.strerror}\nMend that, and start the run again."
    )


def _changed(path: Path, how: str) -> UserError:
    return UserError(
        f"{shown(path)} changed or vanished after the run began{how}\n"
        "Restore it if its content changed, and start the run again."
    )
