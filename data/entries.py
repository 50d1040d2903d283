"""The entries of data.sources and data.validation, as paths and weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import shown

SHIPPED = "pipeloom:"  # the prefix for a file that comes with Pipeloom


def parse_entries(entries: list[Any], key: str) -> list[tuple[str, float | None]]:
    """Each entry's path, and its weight if it has one."""
    parsed = []
    for index, entry in enumerate(entries):
        fields = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        path, weight = fields.pop("path", None), fields.pop("weight", None)
        if fields or not isinstance(path, str | Path) or not str(path).strip():
            raise UserError(
                f"{key}[{index}] is {shown(entry) or 'empty'}, which is no path or {{path, weight}}"
                f"\nWrite it like {key}='[a.txt, b.jsonl]', or each as {{path: a.txt, weight: 2}}."
            )
        if weight is not None and not (type(weight) in (int, float) and 0 <= weight < math.inf):
            raise UserError(
                f"{key}[{index}] has the weight {weight!r}\nGive a number that is 0 or more."
            )
        if str(path).startswith(SHIPPED):
            path = Path(__file__).with_name("shipped") / str(path).removeprefix(SHIPPED)
        parsed.append((str(path), weight))
    return parsed
