"""A rank's frozen weights: written at a job's first save, and hard-linked into the later ones."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from checkpoint.manifest import CHUNK_BYTES, RankFile
from checkpoint.shards import cut_into_chunks, write_shard
from model.pieces import Piece


class FrozenFile:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        """The pieces never change, so they need no snapshot."""
        self._parts = cut_into_chunks({"weight": pieces}, CHUNK_BYTES, widens=True)
        self._record: RankFile | None = None

    def write(self, path: Path, published: Path | None) -> RankFile | None:
        """Link the file from `published`, this job's last checkpoint, or else write it.

        Returns None if the rank has no frozen weights.
        """
        if not self._parts:
            return None
        if published and self._record:
            with suppress(OSError):  # that folder is gone, or the file system has no hard links
                if (published / path.name).stat().st_size == self._record.size:
                    os.link(published / path.name, path)
                    return self._record
        self._record = write_shard(path, self._parts)
        return self._record
