"""Does slow work on a source once, also when many processes ask at the same moment."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import SoftFileLease, Timeout

from data.chat.masks import ChatEncoder
from data.chat.pairs import PairReader
from data.chat.records import ConversationReader
from data.indexed import Advance, Contents, Numbers, fingerprint_files, hash_documents, pair, scan
from data.prepare import Record, prepare, prepare_conversations, read_record
from data.reading.files import file_format
from data.reading.records import Document, DocumentReader, RecordReader
from data.tokenizing.tokenizer import Tokenizer
from support.errors import UserError
from support.log import log, progress_log, to_stderr
from support.progress import progress
from support.text import counted, shown

_VERSION = 1  # raise it to discard the whole cache
_QUIET_S, _LEASE_S = 2.0, 30.0

Item = TypeVar("Item")


@dataclass(frozen=True)
class Readers:
    """How files are read. The revisions are in the cache's keys: raise one when tokens change."""

    documents: Callable[[list[Path], str], DocumentReader] = DocumentReader
    conversations: Callable[[list[Path], str], ConversationReader] = ConversationReader
    table_revision: int = 1
    chat_revision: int = 3


@dataclass(frozen=True)
class Preparation:
    """Tokens that may or may not be in the cache yet."""

    name: str
    prefix: Path
    write: Callable[[Callable[[Record], None]], object]  # takes a function for its progress
    share_done: Callable[[], float] = lambda: 0.0


class Cache:
    def __init__(self, folder: str | None) -> None:
        shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pipeloom")
        chosen = Path(folder or os.environ.get("PIPELOOM_CACHE") or shared)
        self._folder = chosen.expanduser().absolute()

    def contents(self, prefix: Path) -> Contents:
        """What a .bin and .idx hold. They are scanned once, and again if they change."""
        found = self._remember(
            list(pair(prefix)), "contents", lambda advance: asdict(scan(prefix, advance))
        )
        return Contents(**found)

    def document_hashes(self, prefix: Path) -> Numbers:
        contents = self.contents(prefix)
        hashes = self._remember(
            list(pair(prefix)), "hashes", lambda _: hash_documents(prefix, contents).tobytes().hex()
        )
        return np.frombuffer(bytes.fromhex(hashes), np.int64)

    def for_documents(
        self, name: str, documents: Iterable[Document], identity: Any, tokenizer: Tokenizer
    ) -> Preparation:
        """`identity` is JSON that stands for their text."""
        prefix = self._prefix(identity, tokenizer)
        return Preparation(name, prefix, partial(prepare, documents, tokenizer, prefix, name))

    def for_text(
        self, name: str, files: list[Path], key: str, readers: Readers, tokenizer: Tokenizer
    ) -> Preparation:
        reader = readers.documents(files, key)
        documents = self._unchanged(reader, name, files, _stamps(files))
        identity = self._identity(reader)
        if readers.table_revision and {"parquet", "arrow"} & set(map(file_format, files)):
            identity.append(readers.table_revision)
        prefix = self._prefix(identity, tokenizer)
        write = partial(prepare, documents, tokenizer, prefix, name)
        return Preparation(name, prefix, write, _share_read(reader))

    def for_conversations(
        self, name: str, files: list[Path], key: str, readers: Readers, encoder: ChatEncoder
    ) -> Preparation:
        reader = readers.conversations(files, key)
        return self._for_chats(name, reader, encoder, readers.chat_revision)

    def for_pairs(self, name: str, files: list[Path], encoder: ChatEncoder) -> Preparation:
        return self._for_chats(name, PairReader(files, "auto"), encoder, Readers.chat_revision)

    def has(self, work: Preparation) -> bool:
        """Whether its tokens are there, and intact."""
        try:
            record = read_record(work.prefix)
            return (
                record is not None and record.fingerprint == self.contents(work.prefix).fingerprint
            )
        except UserError:
            return False

    def prepared(self, work: Preparation) -> Path:
        if self.has(work):
            return work.prefix
        with locked(work.prefix), progress(f"preparing {shown(work.name)}", 1) as meter:

            def report(record: Record) -> None:
                meter.doing = f"preparing {shown(work.name)} ({record.describe()})"
                meter.done = work.share_done()

            if not self.has(work):
                work.write(report)
        return work.prefix

    def _for_chats(
        self,
        name: str,
        reader: ConversationReader | PairReader,
        encoder: ChatEncoder,
        revision: int,
    ) -> Preparation:
        chats = self._unchanged(reader, name, reader.files, _stamps(reader.files))
        template, pairs = encoder.template, isinstance(reader, PairReader)
        identity: list[Any] = [self._identity(reader), template.fingerprint]
        identity += ["pairs", revision] if pairs else [revision]
        prefix = self._prefix(identity, template.tokenizer)
        write = partial(prepare_conversations, chats, encoder, prefix, name, pairs=pairs)
        return Preparation(name, prefix, write, _share_read(reader))

    def _unchanged(
        self, reader: Iterable[Item], name: str, files: list[Path], stamps: list[Any]
    ) -> Iterator[Item]:
        """The reader's items. `stamps` must be from before the files were hashed for the key."""
        yield from reader
        if _stamps(files) != stamps:
            raise UserError(
                f"{shown(name)} changed while it was read\nStart again when it is complete."
            )
        log.info(f"Prepared {shown(name)}, once, into {shown(self._folder)}")

    def _identity(self, reader: RecordReader) -> list[Any]:
        files = reader.files
        sums = self._remember(
            files, "sums", lambda advance: [fingerprint_files([f], advance) for f in files]
        )
        return [sums, [file_format(file) for file in files], reader.text_key]

    def _prefix(self, identity: Any, tokenizer: Tokenizer) -> Path:
        facts = [identity, tokenizer.identity, *tokenizer.start_ids]
        return self._folder / "tokens" / _digest(facts)

    def _remember(self, files: list[Path], topic: str, compute: Callable[[Advance], Any]) -> Any:
        """The result of `compute`, cached under the files' paths, sizes and timestamps."""
        try:
            path = self._folder / topic / f"{_digest(_stamps(files))}.json"
            if (known := _recall(path)) is not None:
                return known
            with locked(path):
                if (known := _recall(path)) is None:
                    size = sum(file.stat().st_size for file in files)
                    doing = f"checking {shown(files[0])}"
                    if len(files) > 1:
                        doing += f" and {counted(len(files) - 1, 'more file')}"
                    with progress(doing, size, to_stderr) as meter:
                        known = compute(meter.advance)
                    path.write_text(json.dumps(known))
            return known
        except OSError as error:
            raise UserError(
                f"cannot use {shown(error.filename or self._folder)}: {error.strerror}\n"
                "Check that it is there, its permissions, and the room in data.cache_dir."
            ) from None


@contextmanager
def locked(prefix: Path) -> Iterator[None]:
    """Hold the right to write `prefix`.

    A lease works on file systems without flock, and runs out if its holder is killed.
    """
    lease = SoftFileLease(prefix.with_name(f".{prefix.name}.lease"), lease_duration=_LEASE_S)
    with ExitStack() as stack:
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lease.acquire(timeout=_QUIET_S))
            except Timeout:
                owner = lease.owner
                who = f"process {owner.pid} on {shown(owner.hostname)}" if owner else "a process"
                progress_log.info(f"Waiting for {who}, which is writing {shown(prefix)}.")
                with progress(f"waiting for {who}"):
                    stack.enter_context(lease.acquire())
        except OSError as error:
            raise UserError(
                f"cannot write to {shown(prefix.parent)}: {shown(error)}\n"
                "Set --output or data.cache_dir to a folder that you can write in."
            ) from None
        yield


def _share_read(reader: RecordReader) -> Callable[[], float]:
    size = max(1, sum(file.stat().st_size for file in reader.files))
    return lambda: reader.bytes_read / size


def _recall(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):  # not there, or half written
        return None


def _stamps(files: list[Path]) -> list[Any]:
    # The change time shows an edit even where a tool has put the modification time back.
    stats = [(str(file.resolve()), file.stat()) for file in files]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, facts]).encode()).hexdigest()[:32]
