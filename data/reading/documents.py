"""Streams the documents of text, JSON, Parquet and Arrow files."""

import io
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from conf.errors import UserError
from conf.messages import shown
from data.reading.decoding import read_text
from data.reading.files import file_format
from data.reading.json_files import json_documents
from data.reading.records import MAX_RECORD_CHARACTERS, Document
from data.reading.tables import table_documents

__all__ = ["MAX_RECORD_CHARACTERS", "Document", "DocumentReader", "FileReader"]

_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class FileReader:
    """Opens `files` in turn, and knows how far it has come."""

    def __init__(self, files: list[Path], text_key: str) -> None:
        self._files, self._key = files, text_key
        self._finished_bytes = 0
        self._open: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._open.tell() if self._open else 0)

    def _with_formats(self) -> Iterator[tuple[Path, str]]:
        for path in self._files:
            yield path, file_format(path) or self._format_by_content(path)
            self._finished_bytes += path.stat().st_size

    def _format_by_content(self, path: Path) -> str:
        """Guess the format of a file whose name does not tell, such as part-00000 or shard.gz."""
        with closing(self._text(path)) as chunks:
            return "jsonl" if _JSON_OBJECT.match(next(chunks, "")) else "text"

    def _text(self, path: Path) -> Generator[str, None, None]:
        with self._opened(path) as file:
            yield from read_text(file, path)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[io.BufferedReader]:
        try:
            with path.open("rb") as self._open:
                yield self._open
        except OSError as error:
            raise UserError(
                f"cannot read {shown(path)}: {error.strerror}\nCheck the file and its permissions."
            ) from None
        finally:
            self._open = None


class DocumentReader(FileReader):
    """Iterates over the documents of `files`. Read each to its end before asking for the next."""

    def __iter__(self) -> Iterator[Document]:
        for path, kind in self._with_formats():
            if kind == "jsonl":
                yield from json_documents(self._text(path), path, self._key)
            elif kind in ("parquet", "arrow"):
                with self._opened(path) as file:
                    yield from table_documents(file, path, kind, self._key)
            else:
                yield _without_outer_blank_lines(self._text(path), path)


def _without_outer_blank_lines(chunks: Iterator[str], path: Path) -> Iterator[str]:
    """Editors differ in how they end a file, and that must not change its tokens."""
    blank, started = "", False
    for chunk in chunks:
        body = chunk.rstrip()
        if body:
            yield blank + body if started else _LEADING_BLANK_LINES.sub("", blank + body)
            blank, started = "", True
        blank += chunk[len(body) :]
        if len(blank) > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{shown(path)} has over {MAX_RECORD_CHARACTERS:,} blank characters in a row\n"
                "Remove them."
            )
    if started and (end_of_last_line := blank.partition("\n")[0]):
        yield end_of_last_line
