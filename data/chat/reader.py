"""Streams the conversations of JSON, Parquet and Arrow files, each with its file and line."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import Notify, shown, some
from data.chat.shapes import KEYS, Conversation, as_conversation, unread_keys
from data.reading.documents import FileReader
from data.reading.json_files import json_records
from data.reading.records import ONE_KIND, BadRecord, chat_shape, plain_key
from data.reading.tables import table_rows

Record = dict[str, Any]


@contextmanager
def named(place: str) -> Iterator[None]:
    """Gives a `BadRecord` its file and line."""
    try:
        yield
    except BadRecord as error:
        raise UserError(f"{place}: {error}") from None
    except RecursionError:
        raise UserError(f"{place}: it is nested too deeply\nMend or remove it.") from None


def holds_conversations(files: list[Path], text_key: str, notify: Notify) -> bool:
    """Decide by the first record. A record with the text key is text, whatever else it has."""
    records = ConversationReader(files, text_key).records()
    with suppress(UserError), closing(records):  # the text reader reports any error
        for place, record in records:
            if not (shape := chat_shape(record)):
                return False
            texts = [
                value for key, value in record.items() if plain_key(key) == plain_key(text_key)
            ]
            if not texts or isinstance(texts[0], list):
                if unread := unread_keys(record, shape):
                    notify(
                        f"{place} has {' and '.join(shape)}, so its {some(unread)} is not read. "
                        "If the model should see that text, move it into a message."
                    )
                return True
            if plain_key(text_key) not in KEYS:
                notify(
                    f"{place} has {' and '.join(shape)}, but its {shown(text_key)} is read, as "
                    "plain text. For the conversations, set data.text_key or --text-key to none."
                )
            return False
    return False


class ConversationReader(FileReader):
    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        for place, record in self.records():
            with named(place):
                conversation = as_conversation(record)
            yield place, conversation

    def records(self) -> Generator[tuple[str, Record], None, None]:
        for path, kind in self._with_formats():
            if kind == "jsonl":
                yield from self._json(path)
            elif kind in ("parquet", "arrow"):
                with self._opened(path) as file:
                    rows = table_rows(file, path, kind, self._columns, _row)
                    name = shown(path)
                    yield from ((f"{name}, row {n}", row) for n, row in enumerate(rows, 1))
            else:
                raise UserError(f"{shown(path)} is plain text, among conversations\n{ONE_KIND}")

    def _json(self, path: Path) -> Iterator[tuple[str, Record]]:
        name, before = shown(path), 0
        for number, (line, pairs) in enumerate(json_records(self._text(path), path, self._key), 1):
            place = f"{name}, line {line}" + (f", record {number}" if line == before else "")
            with named(place):
                if not isinstance(pairs, tuple):
                    raise BadRecord('this is not a JSON object\nWrite it like {"messages": [...]}.')
                record = _from_json(pairs)
            yield place, record
            before = line

    def _columns(self, names: list[str]) -> list[int]:
        if not chat_shape(names):
            raise BadRecord(f"this is no conversation (it has: {some(names)})\n{ONE_KIND}")
        wanted = {*KEYS, plain_key(self._key)}
        return [number for number, name in enumerate(names) if plain_key(name) in wanted]


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_json, value))
    if not isinstance(value, tuple):
        return value
    fields = {key: _from_json(item) for key, item in value}
    if len(fields) < len(value):
        raise BadRecord(f"a key comes twice: {some([key for key, _ in value])}\nKeep one of them.")
    return fields


def _row(names: list[str], values: list[Any]) -> Record:
    return dict(zip(names, map(_from_arrow, values), strict=True))


def _from_arrow(value: Any) -> Any:
    """A struct has every key that any row has, with a null where this row lacks it."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        value = dict(value)
    if isinstance(value, dict):
        return {str(key): _from_arrow(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_from_arrow, value))
    if isinstance(value, bytes):
        return value.decode()
    # Other values, such as dates, become strings, so that a template cannot call their methods.
    return value if isinstance(value, str | int | float | None) else str(value)
