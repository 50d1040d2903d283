"""A config as a value: frozen copies with other keys, its dotted keys, and their limits."""

import math
import operator
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import Field, FrozenInstanceError, fields, is_dataclass
from typing import Any, TypeVar

from support.errors import UserError


class Group:
    """The base of the schema's dataclasses. Only `with_keys` freezes one."""

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("_frozen"):
            raise FrozenInstanceError(f"cannot set {name} in a resolved config; use with_keys")
        super().__setattr__(name, value)


AnyGroup = TypeVar("AnyGroup", bound=Group)


def with_keys(group: AnyGroup, values: dict[str, Any]) -> AnyGroup:
    """A frozen copy in which these dotted keys have these values."""
    own: Any = group
    state = dict(vars(group))
    names = [field.name for field in fields(own)]
    if unknown := [key for key in values if key.partition(".")[0] not in names]:
        raise KeyError(unknown[0])
    for name in names:
        prefix, value = f"{name}.", values.get(name, state[name])
        inner = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
        if isinstance(value, Group):
            state[name] = with_keys(value, inner)
        else:
            state[name] = deepcopy(value | inner if inner else value)
    copy = object.__new__(type(group))
    vars(copy).update(state, _frozen=True)
    return copy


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
