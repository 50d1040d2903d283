"""Saves a run's state: each rank writes its file, then rank 0 publishes them all in one rename."""

import shutil
import threading
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import astuple
from pathlib import Path
from typing import Any

from checkpoint import folders
from checkpoint.agreement import Gather, together
from checkpoint.damage import checksum
from checkpoint.frozen import FrozenFile
from checkpoint.index import INDEX, PagedIndex, Roots, build_index
from checkpoint.manifest import (
    CHUNK_BYTES,
    TOKENIZER,
    Manifest,
    RankFile,
    RunState,
    tensor_shapes,
    write_manifest,
)
from checkpoint.pruning import Pruner
from checkpoint.rank_file import slices_in
from checkpoint.shards import Chunked, Tensors, cut_into_chunks, write_shard
from checkpoint.snapshot import Snapshot
from conf.disk import sync_path, wait_until_visible
from conf.errors import UserError
from model.pieces import Piece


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
            names = map(folders.rank_file_name, range(2 * len(shards)))
            ranks = (slices_in(folder / n, shards[n]) if n in shards else [] for n in names)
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
        check_folder: Callable[[], None] | None = None,
        frozen: Sequence[Piece] = (),
    ) -> None:
        """`check_folder` raises on rank 0 if `run_dir` is no longer this job's folder.

        The `frozen` weights are part of every save, besides its `tensors`.
        """
        self.run_dir = Path(run_dir)
        self._rank = rank
        self._gather = gather
        self.pruner = Pruner(keep, keep_every)
        self._check_folder = check_folder
        self._snapshot = Snapshot() if async_save else None
        self._tokenizer_files = tokenizer_files
        self._index_writer, self._frozen = IndexWriter(), FrozenFile(frozen)
        self._published: Path | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(self, state: RunState, tensors: Tensors) -> None:
        """Return once `tensors` may change. A step that this saver just saved is left as it is."""
        if self.wait() == folders.step_folder(self.run_dir, state.step):
            return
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
        """Finish the save in flight, or raise its error. Returns the last folder published."""
        if self._thread:
            self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error:
            raise error
        return self._published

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
            self._lead(folder, lambda: self._publish(scratch, folder, state, written))
        except Exception:
            if self._rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
            raise
        self._published = folder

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

    def _lead(self, folder: Path, work: Callable[[], Any]) -> Any:
        return self._all(folder, work if self._rank == 0 else lambda: None)[0]

    def _make_room(self, folder: Path, state: RunState) -> str:
        if self._check_folder:
            self._check_folder()
        self.pruner.prune(self.run_dir, state)  # a newer checkpoint may have proved sound by now
        # A job's folder may move right after the check, and must not be made again at its old path.
        return folders.new_scratch(folder, make_run_dir=not self._check_folder).name

    def _write(self, scratch: Path, parts: Sequence[Chunked] | Exception, ranks: int) -> list[Any]:
        """Write this rank's files, and return each one's number and record.

        Frozen weights' files are numbered after all ranks' own.
        """
        if isinstance(parts, Exception):
            raise parts
        if not self._published:  # NFS may have cached that the folder did not exist
            wait_until_visible(scratch.parent)
        own, further = self._rank, ranks + self._rank
        files = {
            own: write_shard(scratch / folders.rank_file_name(own), parts),
            further: self._frozen.write(scratch / folders.rank_file_name(further), self._published),
        }
        return [(number, astuple(file)) for number, file in files.items() if file]

    def _publish(self, scratch: Path, folder: Path, state: RunState, written: list[Any]) -> None:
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
        )
        write_manifest(manifest)
        for name, content in self._tokenizer_files.items():
            (scratch / TOKENIZER / name).parent.mkdir(exist_ok=True)
            folders.write_durably(scratch / TOKENIZER / name, [content])
        for written_to in (scratch / TOKENIZER).glob("**/"):
            sync_path(written_to)
        folders.publish(scratch, folder)
        self.pruner.note(folder, state)
        self.pruner.prune(self.run_dir, state)
