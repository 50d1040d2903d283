"""Writes docs/keys.md from the schema. Run `python -m tools.key_reference` after changing a key."""

import json
from dataclasses import Field
from pathlib import Path
from typing import Any

from conf.schema import Config
from conf.values import BOUNDS, walk

PAGE = Path(__file__).parents[1] / "docs/keys.md"

_INTRODUCTION = """\
# Key reference

`pipeloom train --help` prints the same keys. A default of `null` or `[]` means unset. These are the
defaults of a small fresh model, and other jobs have [their own](configuration.md#defaults).
`python -m tools.key_reference` generates this page from `conf/schema.py`, so make changes there.

| Key | Default | Meaning | Allowed values |
|---|---|---|---|
"""


def render() -> str:
    rows = []
    for key, default, field in walk(Config()):
        shown = default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))
        rows.append(f"| `{key}` | `{shown}` | {field.metadata['about']} | {_allowed(field)} |\n")
    return _INTRODUCTION + "".join(rows)


def _allowed(field: Field[Any]) -> str:
    limits = field.metadata
    allowed = [f"`{choice}`" for choice in limits.get("choices", ())]
    allowed += [
        f"{words} {limits[name]:,}" for name, (_, words) in BOUNDS.items() if name in limits
    ]
    if limits.get("extensible"):
        allowed.append("or one from a plug-in")
    return ", ".join(allowed)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
