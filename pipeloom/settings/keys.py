"""The schema's keys, and which of them hold text."""

from conf.limits import walk
from conf.schema import Config

KEY_TYPES: dict[str, object] = {key: field.type for key, _, field in walk(Config())}


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in KEY_TYPES)


def is_option(key: str) -> bool:
    """Whether a key is under `model.options`, whose names the family or a part defines."""
    return f"{key}.".startswith("model.options.")


def is_text(key: str) -> bool:
    return KEY_TYPES.get(key) in (str, str | None)


def holds_text(key: str) -> bool:
    """Text, a list of texts, or the path of a source with a weight."""
    sources = key in ("data.sources", "data.sources.path")
    return sources or is_text(key) or KEY_TYPES.get(key) == list[str]
