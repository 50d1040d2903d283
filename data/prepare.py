"""Writes documents as Megatron's .bin and .idx, in constant memory and atomically."""

import errno
import json
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from conf.disk import sync_path
from conf.errors import UserError
from conf.megatron import import_megatron
from conf.messages import counted, shown
from data.indexed import INDEX_COUNTS_OFFSET, fingerprint_files, pair
from data.reading.documents import Document
from data.reading.files import RECORD_SUFFIX
from data.tokenizing.batches import Encoded, encode_documents
from data.tokenizing.tokenizer import Tokenizer

MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index stores lengths as int32
_RECORD_VERSION = 1
_INDEX_CHUNK = 2**16


@dataclass
class Record:
    """How a .bin and .idx were made. It is stored beside them."""

    tokenizer: str
    tokenizer_fingerprint: str
    fingerprint: str = ""
    tokens: int = 0
    documents: int = 0
    empty_documents: int = 0
    unknown_tokens: int = 0
    # Version 0.1.0 wrote neither.
    tokenizer_identity: str = ""
    start_ids: list[int] = field(default_factory=list)  # before each document

    def describe(self) -> str:
        text = f"{counted(self.tokens, 'token')} in {counted(self.documents, 'document')}"
        if self.empty_documents:
            text += f"; skipped {counted(self.empty_documents, 'empty document')}"
        if self.unknown_tokens:
            text += f"; {counted(self.unknown_tokens, 'token')} unknown to the tokenizer"
        return text


def read_record(prefix: Path) -> Record | None:
    """None for files that other tools made."""
    path = Path(f"{prefix}{RECORD_SUFFIX}")
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("version") != _RECORD_VERSION:
            raise UserError(f"{shown(path)} is from a later Pipeloom\nUpgrade Pipeloom.")
        return Record(**fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"cannot read {shown(path)}: {shown(error)}\n"
            "Restore it, or delete it to use the tokens without a check of their tokenizer."
        ) from None


def prepare(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    prefix: Path,
    name: str,
    progress: Callable[[Record], None] = lambda record: None,
) -> Record:
    """Tokenize `documents`, which messages call `name`. The caller holds the lock of `prefix`."""
    record = Record(tokenizer.name, tokenizer.fingerprint)
    record.tokenizer_identity, record.start_ids = tokenizer.identity, list(tokenizer.start_ids)
    with _draft_of(prefix) as draft, draft.with_name("lengths").open("w+b") as lengths:
        writer = _Writer(draft, lengths, tokenizer.vocab_size, name)
        for batch in encode_documents(documents, tokenizer):
            writer.add(batch)
            record.tokens += len(batch.tokens)
            record.documents += len(batch.ends)
            record.empty_documents += batch.empty_documents
            record.unknown_tokens += batch.unknown_tokens
            progress(record)
        if not record.documents:
            raise UserError(
                f"{shown(name)} holds no text ({counted(record.empty_documents, 'empty document')})"
                "\nCheck the files, and the key that names their text."
            )
        writer.finish(record.documents)
        record.fingerprint = fingerprint_files(pair(draft))
        stored = json.dumps({"version": _RECORD_VERSION, **asdict(record)}, indent=2)
        Path(f"{draft}{RECORD_SUFFIX}").write_text(stored + "\n")
    return record


class _Writer:
    """Megatron's builder, less its lists of all documents: their lengths wait on disk instead."""

    def __init__(self, prefix: Path, lengths: BinaryIO, vocab_size: int, name: str) -> None:
        megatron = import_megatron("datasets.indexed_dataset")
        self._bin, self._idx = pair(prefix)
        dtype = megatron.DType.optimal_dtype(vocab_size)
        self._builder = megatron.IndexedDatasetBuilder(str(self._bin), dtype)
        self._token_bytes = np.dtype(dtype).itemsize
        self._lengths, self._name = lengths, name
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
        self._builder.add_document(batch.tokens, [])

    def finish(self, documents: int) -> None:
        self._builder.finalize(str(self._idx))  # the header; its empty tables are replaced
        with self._idx.open("r+b") as index:
            index.seek(INDEX_COUNTS_OFFSET)
            index.truncate()
            index.write(struct.pack("<QQ", documents, documents + 1))
            for lengths in self._stored_lengths():
                index.write(lengths.tobytes())
            offset = 0
            for lengths in self._stored_lengths():
                sizes = lengths.astype("<i8") * self._token_bytes
                index.write((offset + np.cumsum(sizes) - sizes).tobytes())
                offset += int(sizes.sum())
            for first in range(0, documents + 1, _INDEX_CHUNK):
                last = min(first + _INDEX_CHUNK, documents + 1)
                index.write(np.arange(first, last, dtype="<i8").tobytes())

    def _stored_lengths(self) -> Iterator[np.ndarray[Any, Any]]:
        self._lengths.seek(0)
        while chunk := self._lengths.read(4 * _INDEX_CHUNK):
            yield np.frombuffer(chunk, "<i4")


@contextmanager
def _draft_of(prefix: Path) -> Iterator[Path]:
    """A prefix to write to, whose files replace those of `prefix` if all goes well."""
    folder = prefix.with_name(f".{prefix.name}.partial")
    draft = folder / "draft"
    suffixes = (RECORD_SUFFIX, ".bin", ".idx")
    shutil.rmtree(folder, ignore_errors=True)  # what a killed process left
    try:
        folder.mkdir()
        draft.touch()
        draft.replace(folder / "renamed")  # where that cannot be done, fail before the work
        yield draft
        for suffix in suffixes:
            sync_path(Path(f"{draft}{suffix}"))
        # The index goes first and comes last, so it never stands beside another's tokens.
        Path(f"{prefix}.idx").unlink(missing_ok=True)
        for suffix in suffixes:
            Path(f"{draft}{suffix}").replace(f"{prefix}{suffix}")
        sync_path(prefix.parent)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        action = "rename files beside" if error.filename2 else "write"
        raise UserError(
            f"cannot {action} {shown(prefix)}: {error.strerror}\n"
            f"{'Make room, or set' if full else 'Set'} --output or data.cache_dir to another place."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
