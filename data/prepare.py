"""Writes documents or conversations as Megatron's .bin and .idx, atomically."""

import errno
import glob
import json
import shutil
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from data.chat.masks import ChatEncoder
from data.chat.pairs import encode_pairs
from data.chat.records import ChatRecord
from data.indexed import HEADER, MAGIC, TOKEN_TYPES, fingerprint_files, pair
from data.reading.files import RECORD_SUFFIX
from data.reading.records import Document, DocumentReader
from data.tokenizing.batches import Encoded, encode_documents
from data.tokenizing.tokenizer import Tokenizer
from support.disk import sync_path
from support.errors import UserError
from support.text import counted, shown

MAX_DOCUMENT_TOKENS = 2**31 - 1  # the index stores lengths as int32
_INDEX_CHUNK = 2**16
# So that older releases refuse what they would misread.
_TEXT_VERSION, _CHAT_VERSION, _PAIRS_VERSION = 1, 2, 3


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
    tokenizer_identity: str = ""
    start_ids: list[int] = field(default_factory=list)  # before each document
    chat: ChatRecord | None = None  # if the documents are conversations
    files: int | None = None  # how many the text came from, if several
    pairs: bool | None = None  # each conversation is a chosen one and then a rejected one

    @property
    def unit(self) -> str:
        return "pair" if self.pairs else "conversation" if self.chat else "document"

    def notices(self) -> list[str]:
        return self.chat.notices(self.unit) if self.chat else []

    def describe(self) -> str:
        text = f"{counted(self.tokens, 'token')} in {counted(self.documents, self.unit)}"
        if self.chat:
            text += f"; {self.chat.trained_tokens:,} are trained"
        if self.empty_documents:
            text += f"; skipped {counted(self.empty_documents, 'empty document')}"
        if self.unknown_tokens:
            text += f"; {counted(self.unknown_tokens, 'token')} unknown to the tokenizer"
        return text


def read_record(prefix: Path) -> Record | None:
    """The record beside a .bin and .idx, or None if another tool made them."""
    path = Path(f"{prefix}{RECORD_SUFFIX}")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("version")) not in (_TEXT_VERSION, _CHAT_VERSION, _PAIRS_VERSION):
            raise UserError(f"{shown(path)} is from a later Pipeloom\nUpgrade Pipeloom.")
        if version != _TEXT_VERSION:
            fields["chat"] = ChatRecord(**fields["chat"])
        return Record(**fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"cannot read {shown(path)}: {shown(error)}\n"
            "Restore it, or delete it to use the tokens as plain text of any tokenizer."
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
    if isinstance(documents, DocumentReader) and len(documents.files) > 1:
        record.files = len(documents.files)
    with writing(prefix, record, tokenizer.vocab_size, name) as writer:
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
    return record


def prepare_conversations(
    conversations: Iterable[Any],
    encoder: ChatEncoder,
    prefix: Path,
    name: str,
    progress: Callable[[Record], None] = lambda record: None,
    pairs: bool = False,
) -> Record:
    """Write each conversation as a document of sequences that are untrained and trained in turn.

    Each has an even number of them, so the odd sequences of the file are the trained ones.
    """
    template, tokenizer = encoder.template, encoder.template.tokenizer
    chat = ChatRecord(template.path, template.fingerprint)
    record = Record(tokenizer.name, tokenizer.fingerprint, chat=chat, pairs=pairs or None)
    encoded = encode_pairs(encoder, conversations) if pairs else encoder.encode(conversations)
    record.tokenizer_identity, unknown = tokenizer.identity, tokenizer.unknown_id
    with writing(prefix, record, tokenizer.vocab_size, name) as writer:
        for place, tokens, trained, remarks in encoded:
            for key in remarks:
                chat.remarks[key] = chat.remarks.get(key, 0) + 1
                chat.first_places.setdefault(key, place)
            if not tokens:
                continue
            turns = np.flatnonzero(np.diff(trained, prepend=False))
            lengths = np.diff(turns, prepend=0, append=len(tokens))
            writer.add_in_sequences(tokens, [*lengths, *[0] * (len(lengths) % 2)])
            record.tokens += len(tokens)
            record.documents += 1
            record.unknown_tokens += 0 if unknown is None else tokens.count(unknown)
            chat.trained_tokens += int(trained.sum())
            progress(record)
        if not record.documents:
            found = "".join(f"; it has {notice}" for notice in record.notices())
            raise UserError(
                f"{shown(name)} holds no {record.unit}s to train{found}\nCheck the files."
            )
    return record


class Writer:
    """Writes what Megatron's builder does, but keeps the index's tables on disk, not in lists."""

    def __init__(
        self, tokens: BinaryIO, lengths: BinaryIO, ends: BinaryIO, vocab_size: int, name: str
    ) -> None:
        self._type_code = 8 if vocab_size < 65500 else 4  # uint16 or int32, as Megatron chooses
        self._dtype = np.dtype(TOKEN_TYPES[self._type_code])
        self._tokens, self._name = tokens, name
        self._lengths = lengths  # each sequence's tokens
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
        self._add_tokens(batch.tokens)

    def add_in_sequences(self, tokens: list[int], lengths: list[int]) -> None:
        """One document, cut into sequences of these lengths."""
        self._sequences += len(lengths)
        self._lengths.write(np.array(lengths, "<i4").tobytes())
        self._ends.write(struct.pack("<q", self._sequences))
        self._add_tokens(tokens)

    def write_index(self, index: BinaryIO, documents: int) -> None:
        index.write(HEADER.pack(MAGIC, 1, self._type_code, self._sequences, documents + 1))
        for lengths in self._stored_lengths():
            index.write(lengths.tobytes())
        offset = 0
        for lengths in self._stored_lengths():
            sizes = lengths.astype("<i8") * self._dtype.itemsize
            index.write((offset + np.cumsum(sizes) - sizes).tobytes())
            offset += int(sizes.sum())
        index.write(struct.pack("<q", 0))
        self._ends.seek(0)
        shutil.copyfileobj(self._ends, index)

    def _add_tokens(self, tokens: ArrayLike) -> None:
        self._tokens.write(np.asarray(tokens, self._dtype).tobytes())

    def _stored_lengths(self) -> Iterator[np.ndarray[Any, Any]]:
        self._lengths.seek(0)
        while chunk := self._lengths.read(4 * _INDEX_CHUNK):
            yield np.frombuffer(chunk, "<i4")


@contextmanager
def writing(prefix: Path, record: Record, vocab_size: int, name: str) -> Iterator[Writer]:
    """Yield a writer. On success, its files appear, with the final state of `record`."""
    with (
        _draft_of(prefix) as draft,
        draft.with_name("lengths").open("w+b") as lengths,
        draft.with_name("ends").open("w+b") as ends,
    ):
        with pair(draft)[0].open("wb") as tokens, pair(draft)[1].open("wb") as index:
            yield (writer := Writer(tokens, lengths, ends, vocab_size, name))
            writer.write_index(index, record.documents)
        record.fingerprint = fingerprint_files(pair(draft))
        fields = {key: value for key, value in asdict(record).items() if value is not None}
        version = _CHAT_VERSION if record.chat else _TEXT_VERSION
        version = _PAIRS_VERSION if record.pairs else version
        stored = json.dumps({"version": version, **fields}, indent=2)
        Path(f"{draft}{RECORD_SUFFIX}").write_text(stored + "\n")


@contextmanager
def _draft_of(prefix: Path) -> Iterator[Path]:
    """A prefix to write to, whose files replace those of `prefix` if all goes well."""
    for left in prefix.parent.glob(f".{glob.escape(prefix.name)}.{'?' * 32}.partial"):
        shutil.rmtree(left, ignore_errors=True)  # of a process that was killed, or lost its lease
    folder = prefix.with_name(f".{prefix.name}.{uuid.uuid4().hex}.partial")
    draft = folder / "draft"
    suffixes = (RECORD_SUFFIX, ".bin", ".idx")
    try:
        folder.mkdir()
        draft.touch()
        draft.replace(folder / "renamed")  # fail early if renaming is not supported
        yield draft
        for suffix in suffixes:
            sync_path(Path(f"{draft}{suffix}"))
        # Delete the old index first and move the new one last, so it never sits beside other
        # tokens.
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
