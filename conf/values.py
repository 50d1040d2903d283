"""A resolved config is a value: each step of resolving makes a copy that nothing can change."""

from copy import deepcopy
from dataclasses import FrozenInstanceError, fields, is_dataclass
from typing import Any, TypeVar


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
        if is_dataclass(value) and isinstance(value, Group):
            state[name] = with_keys(value, inner)
        else:
            state[name] = deepcopy(value | inner if inner else value)
    copy = object.__new__(type(group))
    vars(copy).update(state, _frozen=True)
    return copy
