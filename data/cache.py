"""Does slow work on a source once, also when many processes ask at the same moment."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from conf.errors import UserError
from conf.messages import Notify, shown
from data.indexed import Contents, fingerprint_files, pair, scan
from data.prepare import Record, prepare, read_record
from data.reading.documents import Document, DocumentReader
from data.reading.files import file_format
from data.tokenizing.tokenizer import Tokenizer

_VERSION = 1  # raise it when the same files would give other tokens
_QUIET_BYTES = 2**28  # reading less is over before a notice could be read
_PROGRESS_SECONDS = 30


@contextmanager
def locked(prefix: Path, notify: Notify) -> Iterator[Path]:
    """Hold the right to write `prefix`, by a lock file. The system frees it if we are killed."""
    lock = FileLock(prefix.with_name(f".{prefix.name}.lock"))
    with ExitStack() as stack:
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock.acquire(timeout=2))
            except Timeout:
                notify(f"Waiting for another process that is writing {shown(prefix)}")
                stack.enter_context(lock.acquire(poll_interval=0.5))
        except (OSError, NotImplementedError) as error:
            raise UserError(
                f"cannot write to {shown(prefix.parent)}: {shown(error)}\n"
                "Set --output or data.cache_dir to a folder that you can write and lock files in."
            ) from None
        yield Path(lock.lock_file)


class Cache:
    def __init__(self, folder: str | None, notify: Notify) -> None:
        shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pipeloom")
        chosen = Path(folder or os.environ.get("PIPELOOM_CACHE") or shared)
        self._folder, self._notify = chosen.expanduser().absolute(), notify

    def contents(self, prefix: Path) -> Contents:
        """What a .bin and .idx hold. They are read through once, and again when they change."""
        files = list(pair(prefix))
        return Contents(**self._remember(files, "contents", lambda: asdict(scan(prefix))))

    def prepare_files(self, name: str, files: list[Path], key: str, tokenizer: Tokenizer) -> Path:
        stamps = _stamps(files)
        sums = self._remember(files, "sums", lambda: [fingerprint_files([f]) for f in files])
        reader = DocumentReader(files, key)
        size = max(1, sum(file.stat().st_size for file in files))

        def documents() -> Iterator[Document]:
            self._notify(f"Preparing {shown(name)}, once, into {shown(self._folder)}")
            yield from reader
            if _stamps(files) != stamps:
                raise UserError(
                    f"{shown(name)} changed while it was read\nStart again when it is complete."
                )

        identity = [sums, [file_format(file) for file in files], key]
        return self.prepare(
            name, identity, documents(), tokenizer, lambda: reader.bytes_read / size
        )

    def prepare(
        self,
        name: str,
        identity: Any,
        documents: Iterable[Document],
        tokenizer: Tokenizer,
        share_done: Callable[[], float] = lambda: 0.0,
    ) -> Path:
        """The prefix of these documents' tokens. `identity` is JSON that stands for their text."""
        prefix = self._folder / "tokens" / _digest([identity, tokenizer.fingerprint])
        reported = time.monotonic()

        def report(record: Record) -> None:
            nonlocal reported
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                self._notify(f"{shown(name)}: {share_done():.0%}, {record.describe()}")

        if not self._is_whole(prefix):
            with locked(prefix, self._notify):
                if not self._is_whole(prefix):
                    prepare(documents, tokenizer, prefix, name, report)
        return prefix

    def _is_whole(self, prefix: Path) -> bool:
        """What is missing from the cache or damaged in it is simply made again."""
        try:
            record = read_record(prefix)
            return record is not None and record.fingerprint == self.contents(prefix).fingerprint
        except UserError:
            return False

    def _remember(self, files: list[Path], topic: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, or what it gave when these files last looked as they do now."""
        try:
            path = self._folder / topic / f"{_digest(_stamps(files))}.json"
            if (known := _recall(path)) is not None:
                return known
            with locked(path, self._notify):
                if (known := _recall(path)) is None:
                    if sum(file.stat().st_size for file in files) > _QUIET_BYTES:
                        self._notify(f"Checking {shown(files[0])} and the rest of its source, once")
                    known = compute()
                    path.write_text(json.dumps(known))
            return known
        except OSError as error:
            raise UserError(
                f"cannot use {shown(error.filename or self._folder)}: {error.strerror}\n"
                "Check that it is there, its permissions, and the room in data.cache_dir."
            ) from None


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
