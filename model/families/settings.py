"""Typed access to a config.json, with errors that name the key."""

import json
from typing import Any

_LARGEST = 1 << 40


class Unsupported(Exception):
    """A setting is broken, or asks for something that we would compute differently."""


class Settings(dict[str, Any]):
    """In `count` and `number`, null means the default, and no default means required."""

    def count(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value: Any = default if self.get(key) is None else self[key]
        if type(value) not in (int, float) or not minimum <= value < _LARGEST or value % 1:
            raise self._wrong(key, f"a whole number from {minimum}")
        return int(value)

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value: Any = default if self.get(key) is None else self[key]
        if type(value) not in (int, float) or not above < value < 1e300:
            raise self._wrong(key, f"a number above {above}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False, None):
            raise self._wrong(key, "true or false")
        return bool(value)

    def group(self, key: str) -> dict[str, Any]:
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self._wrong(key, "an object")
        return value

    def require(self, key: str, *allowed: Any) -> None:
        """The key may also be absent or null."""
        if self.get(key) not in (None, *allowed):
            raise self._wrong(key, " or ".join(map(json.dumps, allowed)))

    def _wrong(self, key: str, expected: str) -> Unsupported:
        found = json.dumps(self[key])[:80] if key in self else "missing"
        return Unsupported(f"{key} is {found}, but Pipeloom needs {expected}")
