"""Walks a config's keys, and checks each against the limits that the schema gives it."""

import math
import operator
from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

from conf.errors import UserError

BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "more than"),
    "below": (operator.lt, "less than"),
}


def walk(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Each dotted key under a dataclass, with its value and its field."""
    for field in fields(group):
        value = getattr(group, field.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield f"{prefix}{field.name}", value, field


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The dotted keys of a config that was stored as a dict."""
    flat = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value})
    return flat


def check_limits(config: Any) -> None:
    for key, value, field in walk(config):
        if field.metadata.get("extensible") and config.plugins:
            continue  # checked later, once the plug-ins are loaded
        for item in value if isinstance(value, list) else [value]:
            if item is not None and (wanted := _wanted(item, field)):
                about = field.metadata["about"]
                raise UserError(f"{key} is {value!r}, but must be {wanted}\n{key}: {about}.")


def _wanted(value: Any, field: Field[Any]) -> str | None:
    if isinstance(value, list | dict) and field.type in (list[str], list[float], list[int] | None):
        return "a flat list"
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if value == "" and field.type in (str, str | None):
        return "more than an empty text"
    if (choices := field.metadata.get("choices")) and value not in choices:
        return f"one of {', '.join(choices)}"
    for name, (holds, words) in BOUNDS.items():
        if name in field.metadata and not holds(value, field.metadata[name]):
            return f"{words} {field.metadata[name]}"
    return None
