"""From a JSON object or a table's row to a document."""

from collections.abc import Iterable

from conf.messages import some

# A record is held whole, so this bounds memory. A text file is streamed, and may be longer.
MAX_RECORD_CHARACTERS = 2**26

Document = Iterable[str]  # its text, in parts; no parts if it is empty

# The keys that make a record a conversation. Of several shapes, the first that matches wins.
CHAT_SHAPES = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    ("instruction", "output"),
)
ONE_KIND = "Text and conversations go into separate files, each listed as a source of its own."


class BadRecord(Exception):
    """A `UserError` that still lacks its file and line."""


def plain_key(name: str) -> str:
    return name.strip().lower()


def chat_shape(names: Iterable[str]) -> tuple[str, ...] | None:
    plain = set(map(plain_key, names))
    return next((shape for shape in CHAT_SHAPES if plain.issuperset(shape)), None)


def find_key(names: list[str], key: str) -> int:
    if names.count(key) == 1:
        return names.index(key)
    alike = [i for i, name in enumerate(names) if plain_key(name) == plain_key(key)]
    if len(alike) == 1:
        return alike[0]
    if not alike and chat_shape(names):
        raise BadRecord(f"a conversation, in a source that began with plain text\n{ONE_KIND}")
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
