"""Saves a run's state: each rank writes its file, then rank 0 commits them all in one rename."""

import os
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from checkpoint import folders
from checkpoint.agreement import Gather, together
from checkpoint.damage import checksum, file_checksum
from checkpoint.history import ValidationLosses
from checkpoint.index import INDEX, PagedIndex, Roots, build_index
from checkpoint.manifest import (
    CHUNK_BYTES,
    TOKENIZER,
    KeptFile,
    Manifest,
    RankFile,
    RunState,
    tensor_shapes,
    write_manifest,
)
from checkpoint.pruning import Pruner
from checkpoint.shards import Chunked, Tensors, cut_into_chunks, slices_in, write_shard
from model.pieces import Piece
from support.disk import sync_path, wait_until_visible
from support.errors import UserError
from support.log import to_stderr
from support.progress import progress
from support.text import shown

# torch rounds each pinned allocation up to a power of two, so one big buffer could waste half.
_SLAB_ELEMENTS = 1 << 24

Record = TypeVar("Record")


class Snapshot:
    """A copy of a rank's tensors in host memory, which is reused from save to save."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._buffers: list[Tensor] = []

    def take(self, parts: Sequence[Chunked]) -> list[Chunked]:
        """Copies of `parts`, valid until the next call."""
        chunks = [chunk for part in parts for chunk in part.chunks]
        accelerators = {chunk.device for chunk in chunks if not chunk.is_cpu}
        sizes = [len(chunk) for chunk in chunks]
        if sizes != self._sizes:
            self._buffers, self._sizes = _allocate(sizes, pinned=bool(accelerators)), sizes
        for buffer, chunk in zip(self._buffers, chunks, strict=True):
            buffer.copy_(chunk, non_blocking=True)
        for device in accelerators:
            torch.accelerator.synchronize(device)
        buffers = iter(self._buffers)
        return [part._replace(chunks=[next(buffers) for _ in part.chunks]) for part in parts]


def _allocate(sizes: list[int], pinned: bool) -> list[Tensor]:
    buffers = []
    free, remaining = torch.empty(0, device="cpu"), sum(sizes)
    for size in sizes:
        if size > len(free):
            free = _slab(max(size, min(remaining, _SLAB_ELEMENTS)), pinned)
        buffers.append(free[:size])
        free, remaining = free[size:], remaining - size
    return buffers


def _slab(elements: int, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(elements, dtype=torch.float32, device="cpu", pin_memory=True)
    # numpy asks for huge pages, which spares the first snapshot most of its page faults.
    return torch.from_numpy(np.empty(elements, dtype=np.float32))


class LinkedFile(Generic[Record]):
    """A file that never changes: written at a job's first save, and hard-linked into later ones."""

    def __init__(self, write: Callable[[Path], Record]) -> None:
        self._write = write
        self._record: Record | None = None
        self._checksum = ""

    def write(self, path: Path, last_saved: Path | None) -> Record:
        earlier = last_saved / path.name if last_saved else None
        is_damaged = False
        with suppress(OSError):  # that file is lost, or the file system has no hard links
            if (
                earlier
                and self._record
                and not (is_damaged := file_checksum(earlier) != self._checksum)
            ):
                os.link(earlier, path)
                return self._record
        self._record = self._write(path)
        self._checksum = file_checksum(path)
        if earlier and is_damaged:
            # Overwritten in place, which mends every checkpoint that links it, the best one too.
            with suppress(OSError), path.open("rb") as good, earlier.open("r+b") as bad:
                shutil.copyfileobj(good, bad)
                bad.truncate()
        return self._record


def _write_kept(content: bytes, path: Path) -> KeptFile:
    return KeptFile(folders.write_durably(path, [content]), checksum(content))


class IndexWriter:
    """Builds the index from the files' headers, and reuses it for as long as they stay the same."""

    def __init__(self) -> None:
        self._built_from: object = None
        self._content = b""
        self._roots: Roots = {}

    def write(
        self, folder: Path, shards: dict[str, RankFile], shapes: dict[str, tuple[int, ...]]
    ) -> PagedIndex:
        inputs = ({name: shard.header_checksum for name, shard in shards.items()}, shapes)
        if inputs != self._built_from:
            # Each rank has a file, and perhaps a second one for its frozen weights.
            names = enumerate(map(folders.rank_file_name, range(2 * len(shards))))
            ranks = ((rank, slices_in(folder / n, shards[n])) for rank, n in names if n in shards)
            self._content, self._roots = build_index(ranks, shapes)
            self._built_from = inputs
        size = folders.write_durably(folder / INDEX, [self._content])
        return PagedIndex(folder, size, checksum(self._content), self._roots)


class Saver:
    """One for each rank. All ranks call `save` at the same steps, and `wait` before they end."""

    def __init__(
        self,
        run_dir: Path,
        rank: int,
        gather: Gather,
        keep: int,
        async_save: bool,
        tokenizer_files: dict[str, bytes],
        keep_every: int = 0,
        frozen: Sequence[Piece] = (),
        kept: dict[str, bytes] | None = None,
    ) -> None:
        """The `frozen` weights, and rank 0's `kept` files, are part of every save."""
        self.run_dir = Path(run_dir)
        if rank == 0:
            self.run_dir.mkdir(parents=True, exist_ok=True)
        self._rank = rank
        self._gather = gather
        self.pruner = Pruner(keep, keep_every)
        self._losses = ValidationLosses()
        self._snapshot = Snapshot() if async_save else None
        self._tokenizer_files = tokenizer_files
        self._index_writer = IndexWriter()
        # Frozen pieces never change, so they need no snapshot.
        parts = cut_into_chunks({"weight": frozen}, CHUNK_BYTES, frozen=True)
        self._frozen = LinkedFile(partial(write_shard, parts=parts)) if parts else None
        self._kept = {
            name: LinkedFile(partial(_write_kept, own)) for name, own in (kept or {}).items()
        }
        self._last_saved: Path | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(
        self, state: RunState, tensors: Tensors, losses: ValidationLosses | None = None
    ) -> None:
        """Return once `tensors` may change. A step that this saver just saved is left as it is.

        Pruning spares the checkpoint that is the best by `losses`.
        """
        if self.wait() == folders.step_folder(self.run_dir, state.step):
            return
        self._losses = deepcopy(losses) or ValidationLosses()
        parts: Sequence[Chunked] | Exception
        try:
            state = deepcopy(state)
            parts = cut_into_chunks(tensors, CHUNK_BYTES)
            if self._snapshot:
                parts = self._snapshot.take(parts)
        except Exception as error:
            parts = error  # the other ranks wait for this one, so _save raises it on all
        if not self._snapshot:
            self._save(state, parts)
            return
        # A daemon, so that a rank that fails elsewhere does not hang on its peers at exit.
        self._thread = threading.Thread(
            target=self._save_in_background, args=(state, parts), name="checkpoint", daemon=True
        )
        self._thread.start()

    def wait(self) -> Path | None:
        """Finish the save in flight, or raise its error. Returns the last folder saved."""
        if self._thread:
            self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error:
            raise error
        return self._last_saved

    def failed(self) -> bool:
        """Whether `wait` has an error to raise. Ranks may learn of it moments apart."""
        return self._error is not None

    def _save_in_background(self, state: RunState, parts: Sequence[Chunked] | Exception) -> None:
        try:
            self._save(state, parts)
        except Exception as error:
            self._error = error

    def _save(self, state: RunState, parts: Sequence[Chunked] | Exception) -> None:
        folder = folders.step_folder(self.run_dir, state.step)
        answers = self._all(folder, lambda: None if self._rank else self._make_room(folder, state))
        scratch, ranks = folder.with_name(answers[0]), len(answers)
        try:
            written = self._all(folder, lambda: self._write(scratch, parts, ranks))
            commit = partial(self._commit, scratch, folder, state, written)
            self._all(folder, lambda: None if self._rank else commit())
        except Exception:
            if self._rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
            raise
        self._last_saved = folder

    def _all(self, folder: Path, work: Callable[[], Any]) -> list[Any]:
        def explained() -> Any:
            try:
                return work()
            except OSError as error:
                place = f" ({error.filename})" if error.filename else ""
                raise UserError(
                    f"rank {self._rank} could not save {folder}: {error.strerror}{place}\n"
                    "Earlier checkpoints are intact. Give run.dir room and write access, on a "
                    "file system that all ranks share, and run the same command to resume."
                ) from error

        return together(self._gather, explained)

    def _make_room(self, folder: Path, state: RunState) -> str:
        # A newer checkpoint may have proved sound by now.
        self.pruner.prune(self.run_dir, state, self._losses)
        return folders.new_scratch(folder).name

    def _write(self, scratch: Path, parts: Sequence[Chunked] | Exception, ranks: int) -> list[Any]:
        """Write this rank's files, and return each one's number and record.

        Frozen weights' files are numbered after all ranks' own.
        """
        if isinstance(parts, Exception):
            raise parts
        if not self._last_saved:  # NFS may have cached that the folder did not exist
            doing = f"waiting for {shown(scratch.parent)} to show on this node"
            with progress(doing, write=to_stderr):
                wait_until_visible(scratch.parent)
        own, further = self._rank, ranks + self._rank
        files: dict[int, RankFile | None]
        files = {own: write_shard(scratch / folders.rank_file_name(own), parts)}
        if self._frozen:
            path = scratch / folders.rank_file_name(further)
            files[further] = self._frozen.write(path, self._last_saved)
        return [(number, astuple(file)) for number, file in files.items() if file]

    def _commit(self, scratch: Path, folder: Path, state: RunState, written: list[Any]) -> None:
        (scratch / TOKENIZER).mkdir()
        shapes = tensor_shapes(state.architecture)
        files = sorted(file for own in written for file in own)
        shards = {folders.rank_file_name(number): RankFile(*file) for number, file in files}
        manifest = Manifest(
            folder=scratch,
            state=state,
            shapes=shapes,
            shards=shards,
            index=self._index_writer.write(scratch, shards, shapes),
            tokenizer={name: checksum(content) for name, content in self._tokenizer_files.items()},
            chunk_bytes=CHUNK_BYTES,
            kept={
                name: file.write(scratch / name, self._last_saved)
                for name, file in self._kept.items()
            },
        )
        write_manifest(manifest)
        for name, content in self._tokenizer_files.items():
            (scratch / TOKENIZER / name).parent.mkdir(exist_ok=True)
            folders.write_durably(scratch / TOKENIZER / name, [content])
        for written_to in (scratch / TOKENIZER).glob("**/"):
            sync_path(written_to)
        folders.commit(scratch, folder)
        self.pruner.note(folder, state)
        self.pruner.prune(self.run_dir, state, self._losses)
        if (start := folders.start_folder(self.run_dir)).exists():
            folders.remove(start)
