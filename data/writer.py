"""Writes Megatron's .bin and .idx in constant memory."""

import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from conf.errors import UserError
from conf.megatron import import_megatron
from conf.messages import shown
from data.indexed import INDEX_COUNTS_OFFSET, pair
from data.tokenizing.batches import Encoded

MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index stores lengths as int32
_INDEX_CHUNK = 2**16


class Writer:
    """Wraps Megatron's builder, but keeps the documents' lengths on disk instead of in lists."""

    def __init__(
        self, prefix: Path, lengths: BinaryIO, ends: BinaryIO, vocab_size: int, name: str
    ) -> None:
        megatron = import_megatron("datasets.indexed_dataset")
        self._bin, self._idx = pair(prefix)
        dtype = megatron.DType.optimal_dtype(vocab_size)
        self._builder = megatron.IndexedDatasetBuilder(str(self._bin), dtype)
        self._token_bytes = np.dtype(dtype).itemsize
        self._lengths, self._name = lengths, name  # each sequence's tokens
        self._ends, self._sequences = ends, 0  # how many sequences there are after each document
        self._unfinished = 0  # tokens of the document that the last batch left open

    def add(self, batch: Encoded) -> None:
        lengths = np.diff(batch.ends, prepend=-self._unfinished, append=len(batch.tokens))
        if lengths.max() > MAX_DOCUMENT_TOKENS:
            raise UserError(
                f"{shown(self._name)} has a document of over {MAX_DOCUMENT_TOKENS:,} tokens\n"
                "A text file is one document: split the largest."
            )
        self._unfinished = int(lengths[-1])
        self._lengths.write(lengths[:-1].astype("<i4").tobytes())
        self._ends.write((self._sequences + np.arange(1, len(lengths))).astype("<i8").tobytes())
        self._sequences += len(lengths) - 1
        self._builder.add_document(batch.tokens, [])

    def add_in_sequences(self, tokens: list[int], lengths: list[int]) -> None:
        """One document, cut into sequences of these lengths."""
        self._sequences += len(lengths)
        self._lengths.write(np.array(lengths, "<i4").tobytes())
        self._ends.write(struct.pack("<q", self._sequences))
        self._builder.add_document(tokens, [])
        self._builder.document_indices.pop()

    def finish(self, documents: int) -> None:
        self._builder.finalize(str(self._idx))  # the header; its empty tables are replaced
        with self._idx.open("r+b") as index:
            index.seek(INDEX_COUNTS_OFFSET)
            index.truncate()
            index.write(struct.pack("<QQ", self._sequences, documents + 1))
            for lengths in self._stored_lengths():
                index.write(lengths.tobytes())
            offset = 0
            for lengths in self._stored_lengths():
                sizes = lengths.astype("<i8") * self._token_bytes
                index.write((offset + np.cumsum(sizes) - sizes).tobytes())
                offset += int(sizes.sum())
            index.write(struct.pack("<q", 0))
            self._ends.seek(0)
            shutil.copyfileobj(self._ends, index)

    def _stored_lengths(self) -> Iterator[np.ndarray[Any, Any]]:
        self._lengths.seek(0)
        while chunk := self._lengths.read(4 * _INDEX_CHUNK):
            yield np.frombuffer(chunk, "<i4")
