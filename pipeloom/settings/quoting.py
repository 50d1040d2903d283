"""Lets users type layouts and paths as they are, where Hydra's grammar would want quotes."""

import re
from typing import Any, get_origin

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

# In a layout a comma is cosmetic, but after its end it can only start the next one of a sweep.
_NEXT_LAYOUT = re.compile(r"(?:(?<=[Ll])|(?<=even)|(?<=auto)|(?<=\]\]))['\"]?,\s*(?=['\"]?[Eea[])")


def quote_value(key: str, value: str, kind: Any, multirun: bool) -> str:
    """`value` as Hydra must see it, for a key of this type."""
    if value.startswith("${") or value == "null":
        return value
    if key == "parallel.layout":
        listed = value.lstrip("'\"").startswith("[") and not re.search(r"\]\]['\"]?,", value)
        layouts = _NEXT_LAYOUT.split(value) if multirun and not listed else [value]
        return ",".join(map(_quoted, layouts))
    if value.startswith(("'", '"')):
        return value
    if kind == list[int] | None:
        kind = list[int]
    if kind in (str, str | None):
        return value if multirun and "," in value and _parses(value) else _quoted(value)
    if get_origin(kind) is list and not value.startswith("["):
        if value.startswith("{") or "," in value:  # a forgotten bracket, or a sweep of single items
            items = _from_yaml(f"[{value}]")
            return ",".join(f"[{_spelled(i)}]" for i in items) if multirun else _spelled(items)
        return _spelled([value])
    if get_origin(kind) is list and not _parses(value):
        return _spelled(_from_yaml(value))
    return value


def _parses(value: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([f"key={value}"])
    except OverrideParseException:
        return False
    return True


def _from_yaml(text: str) -> Any:
    try:
        # Hydra needs no space in {path:x}, and a glob's leading * is no YAML alias.
        text = re.sub(r"([{,]\s*(?:path|weight)):", r"\1: ", text)
        return yaml.safe_load(re.sub(r"([\[,:]\s*)(\*[^,\]}]*)", r"\1'\2'", text))
    except yaml.YAMLError as error:
        raise ValueError("it is not a list; write [a, 'b c', {path: d, weight: 2}]") from error


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_spelled(item)}" for name, item in value.items()) + "}"
    return str(value) if isinstance(value, int | float) else _quoted(str(value))


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
