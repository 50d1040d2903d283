"""Streams the documents of JSON Lines, JSON arrays and indented JSON."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from conf.errors import UserError
from conf.messages import shown
from data.reading.formats import plain_suffix
from data.reading.records import (
    MAX_RECORD_CHARACTERS,
    BadRecord,
    Document,
    as_document,
    chat_shape,
    check_size,
    find_key,
    plain_key,
)

Numbered = Iterator[tuple[int, object]]  # records with their lines; an object is a tuple of pairs

_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # pairs, because a dict hides a doubled key
_NOT_LINES = re.compile(r"\s*(\[|\{\s*\n)")
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte order marks
_MEND = "Mend it, or copy the file again."


def json_documents(chunks: Iterator[str], path: Path, key: str) -> Iterator[Document]:
    for line, record in json_records(chunks, path, key):
        try:
            yield as_document(_field(record, key))
        except BadRecord as error:
            raise UserError(f"{shown(path)}, line {line}: {error}") from None


def json_records(chunks: Iterator[str], path: Path, key: str) -> Numbered:
    first = next(chunks, "")
    if plain_suffix(path) == ".json" or _NOT_LINES.match(first):
        return _free_form_records(chain([first], chunks), path, key)
    return _line_records(chain([first], chunks), path)


def _line_records(chunks: Iterator[str], path: Path) -> Numbered:
    number = 1
    try:
        for line in _lines(chunks):
            # Files joined by `cat` keep their byte order marks.
            if line := line.lstrip("\ufeff").strip():
                yield number, _object_in(line)
            number += 1
    except BadRecord as error:
        raise UserError(f"{shown(path)}, line {number}: {error}") from None


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    parts: list[str] = []
    size = 0
    for chunk in chunks:
        first, *others = chunk.split("\n")  # splitlines would also split at U+2028
        parts.append(first)
        size += len(first)
        check_size(size)
        if others:
            yield "".join(parts)
            yield from others[:-1]
            parts, size = [others[-1]], len(others[-1])
    yield "".join(parts)


def _object_in(line: str) -> object:
    command = "jq -c '.[]'" if line.startswith("[") else "jq -c ."
    way_out = f"JSON Lines has one whole object on each line; `{command}` writes that."
    try:
        record = _JSON.decode(line)
    except json.JSONDecodeError as error:
        raise BadRecord(f"broken JSON ({error.msg}: column {error.colno})\n{way_out}") from None
    except (ValueError, RecursionError):
        raise BadRecord(f"JSON nested too deeply, or with a huge number\n{way_out}") from None
    if not isinstance(record, tuple):
        raise BadRecord(f"this is not a JSON object\n{way_out}")
    return record


def _free_form_records(chunks: Iterator[str], path: Path, key: str) -> Numbered:
    """Objects, and arrays of them, with any line breaks. One object is held at a time."""
    cursor, first = _Cursor(chunks), True
    try:
        while start := cursor.peek():
            if start == "[":
                for item in cursor.items():
                    # Lines of arrays are rows of some table, and not lists of texts.
                    bare = first and isinstance(item, str | None)
                    yield cursor.line, ((key, item),) if bare else item
            else:
                record = cursor.value()
                for item in _unwrapped(record, key, cursor) if first else [record]:
                    yield cursor.line, item
            first = False
    except BadRecord as error:
        raise UserError(f"{shown(path)}, line {cursor.line}: {error}") from None


def _field(record: object, key: str) -> object:
    if not isinstance(record, tuple):
        raise BadRecord('this is not a JSON object\nWrite each document like {"text": "..."}.')
    return record[find_key([name for name, _ in record], key)][1]


def _unwrapped(record: object, key: str, cursor: "_Cursor") -> list[object]:
    """The records of a file that is one object around one list, as in {"data": [...]}."""
    pairs = record if isinstance(record, tuple) else ()
    if plain_key(key) in _names(pairs):
        return [record]
    lists = [v for _, v in pairs if isinstance(v, list) and v and isinstance(v[0], tuple)]
    if len(lists) != 1 or cursor.peek():
        return [record]
    inner = _names(lists[0][0])
    one_conversation = chat_shape(_names(pairs)) and not (
        plain_key(key) in inner or chat_shape(inner)
    )
    return [record] if one_conversation else lists[0]


def _names(pairs: tuple[tuple[str, object], ...]) -> list[str]:
    return [plain_key(name) for name, _ in pairs]


class _Cursor:
    """Feeds Python's JSON decoder from a window that moves through the file."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text, self._at = "", 0
        self.line = 1  # where the last value or the error begins
        # For counting lines since then: the newlines that have left the window, and the offset in
        # the window from which they are still uncounted.
        self._passed = self._counted = 0

    def peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[object]:
        self._at += 1
        more = self.peek() != "]"
        while more:
            yield self.value()
            if (after := self.peek()) not in (",", "]"):
                self._mark(self._at)
                problem = "a comma or ] is missing" if after else "it ends inside an array"
                raise BadRecord(f"broken JSON ({problem})\n{_MEND}")
            more = after == ","
            self._at += more
        self._at += 1

    def value(self) -> object:
        self.peek()
        self._mark(self._at)
        while True:
            try:
                value, self._at = _JSON.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                ahead = error.pos - self._at
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_off and self._read_on()):
                    self._mark(self._at + ahead)
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadRecord(f"broken JSON ({problem})\n{_MEND}") from None
            except (ValueError, RecursionError):
                raise BadRecord(f"JSON nested too deeply, or with a huge number\n{_MEND}") from None

    def _mark(self, at: int) -> None:
        self.line += self._passed + self._text.count("\n", self._counted, at)
        self._counted, self._passed = at, 0

    def _read_on(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        self._passed += self._text.count("\n", self._counted, self._at)
        parts = [self._text[self._at :]]
        size = unread = len(parts[0])
        if unread > MAX_RECORD_CHARACTERS:
            raise BadRecord(
                f"one JSON value is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters\n"
                "Split it. `jq -c '.data[]'` writes the list under a key `data` as JSON Lines."
            )
        while size <= min(2 * unread, MAX_RECORD_CHARACTERS) and (part := next(self._chunks, "")):
            parts.append(part)
            size += len(part)
        self._text, self._at, self._counted = "".join(parts), 0, 0
        return size > unread
