"""Streams the documents of text, JSON Lines and Parquet files."""

import io
import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from conf.errors import UserError
from conf.messages import shown, some
from data.reading.decoding import read_text
from data.reading.files import file_format

# A record is held whole, so this bounds memory. A text file is streamed, and may be longer.
MAX_RECORD_CHARACTERS = 2**26

Document = Iterable[str]  # its text, in parts; no parts if it is empty
_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # pairs, because a dict hides a doubled key
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class _BadRecord(Exception):
    """A `UserError` that still lacks its file and line."""


class DocumentReader:
    """Iterates over the documents of `files`. Read each to its end before asking for the next."""

    def __init__(self, files: list[Path], text_key: str) -> None:
        self._files, self._key = files, text_key
        self._finished_bytes = 0
        self._open: io.BufferedReader | None = None

    @property
    def bytes_read(self) -> int:
        return self._finished_bytes + (self._open.tell() if self._open else 0)

    def __iter__(self) -> Iterator[Document]:
        for path in self._files:
            kind = file_format(path) or self._format_by_content(path)
            if kind == "jsonl":
                yield from _json_documents(self._text(path), path, self._key)
            elif kind == "parquet":
                yield from _parquet_documents(path, self._key)
            else:
                yield _without_outer_blank_lines(self._text(path), path)
            self._finished_bytes += path.stat().st_size

    def _format_by_content(self, path: Path) -> str:
        """For a name such as part-00000 or shard.gz."""
        with closing(self._text(path)) as chunks:
            return "jsonl" if _JSON_OBJECT.match(next(chunks, "")) else "text"

    def _text(self, path: Path) -> Generator[str, None, None]:
        try:
            with path.open("rb") as self._open:
                yield from read_text(self._open, path)
        except OSError as error:
            raise UserError(
                f"cannot read {shown(path)}: {error.strerror}\nCheck the file and its permissions."
            ) from None
        finally:
            self._open = None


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


def _json_documents(chunks: Iterator[str], path: Path, key: str) -> Iterator[Document]:
    number = 1
    try:
        for line in _lines(chunks):
            # Files joined by `cat` keep their byte order marks.
            if line := line.lstrip("\ufeff").strip():
                yield _document(_json_field(line, key))
            number += 1
    except _BadRecord as error:
        raise UserError(f"{shown(path)}, line {number}: {error}") from None


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    parts: list[str] = []
    size = 0
    for chunk in chunks:
        first, *others = chunk.split("\n")  # splitlines would also split at U+2028
        parts.append(first)
        size += len(first)
        _check_size(size)
        if others:
            yield "".join(parts)
            yield from others[:-1]
            parts, size = [others[-1]], len(others[-1])
    yield "".join(parts)


def _json_field(line: str, key: str) -> object:
    command = "jq -c '.[]'" if line.startswith("[") else "jq -c ."
    way_out = f"JSON Lines has one whole object on each line; `{command}` writes that."
    try:
        record = _JSON.decode(line)
    except json.JSONDecodeError as error:
        raise _BadRecord(f"broken JSON ({error.msg}: column {error.colno})\n{way_out}") from None
    except (ValueError, RecursionError):
        raise _BadRecord(f"JSON nested too deeply, or with a huge number\n{way_out}") from None
    if not isinstance(record, tuple):
        raise _BadRecord(f"this is not a JSON object\n{way_out}")
    return record[_find_key([name for name, _ in record], key)][1]


def _parquet_documents(path: Path, key: str) -> Iterator[Document]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    number = 1
    try:
        # These settings stream a row group instead of loading it whole.
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            column = names[_find_key(names, key)]
            for batch in file.iter_batches(64, columns=[column], use_threads=False):
                for value in batch.column(0):
                    yield _document(value.as_py())
                    number += 1
    except UnicodeDecodeError:
        raise UserError(
            f"{shown(path)}, row {number}: bytes that are not UTF-8\nMend or remove that row."
        ) from None
    except _BadRecord as error:
        raise UserError(f"{shown(path)}, row {number}: {error}") from None
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"cannot read {shown(path)} as Parquet: {shown(error)}\n"
            "Copy or download the file again."
        ) from None


def _find_key(names: list[str], key: str) -> int:
    if names.count(key) == 1:
        return names.index(key)
    alike = [i for i, name in enumerate(names) if name.strip().lower() == key.strip().lower()]
    if len(alike) == 1:
        return alike[0]
    raise _BadRecord(
        f"{'more than one' if alike else 'no'} key {key!r} (it has: {some(names)})\n"
        "Name the text's key with --text-key or data.text_key."
    )


def _document(value: object) -> Document:
    if value is None:
        return ()
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str):
        raise _BadRecord(
            "the text is not a string\nName a key that holds one with --text-key or data.text_key."
        )
    _check_size(len(value))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _BadRecord(
            f"{value[error.start]!a} is half of a character\nMend or remove that escape."
        ) from None
    return (value,) if value and not value.isspace() else ()


def _check_size(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise _BadRecord(
            f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters\n"
            "Split the document, or save it as a text file."
        )
