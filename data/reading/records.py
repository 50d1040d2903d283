"""From a JSON object or a table's row to a document."""

from collections.abc import Iterable

from conf.messages import some

# A record is held whole, so this bounds memory. A text file is streamed, and may be longer.
MAX_RECORD_CHARACTERS = 2**26

Document = Iterable[str]  # its text, in parts; no parts if it is empty


class BadRecord(Exception):
    """A `UserError` that still lacks its file and line."""


def find_key(names: list[str], key: str) -> int:
    if names.count(key) == 1:
        return names.index(key)
    alike = [i for i, name in enumerate(names) if name.strip().lower() == key.strip().lower()]
    if len(alike) == 1:
        return alike[0]
    raise BadRecord(
        f"{'more than one' if alike else 'no'} key {key!r} (it has: {some(names)})\n"
        "Name the text's key with --text-key or data.text_key."
    )


def as_document(value: object) -> Document:
    if value is None:
        return ()
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str):
        raise BadRecord(
            "the text is not a string\nName a key that holds one with --text-key or data.text_key."
        )
    check_size(len(value))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"{value[error.start]!a} is half of a character\nMend or remove that escape."
        ) from None
    return (value,) if value and not value.isspace() else ()


def check_size(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise BadRecord(
            f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters\n"
            "Split the document, or save it as a text file."
        )
