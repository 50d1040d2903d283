"""Reads runs' settings and metrics. A run may be under way, or have been killed in mid-line."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.limits import flatten
from conf.messages import shown
from training.saved_config import jobs_of, read_config

Series = dict[int, float]  # by step, in order; NaN where the value was not finite
_KEPT = ("loss", "val_loss", "lr", "tokens", "tokens_per_s")


@dataclass(frozen=True)
class History:
    name: str
    settings: dict[str, Any]
    series: dict[str, Series]


def read_histories(paths: list[Path]) -> list[History]:
    """A multirun's folder stands for its jobs. Each run comes once."""
    folders: dict[Path, Path] = {}
    for path in paths:
        for folder in jobs_of(path) or [path]:
            folders.setdefault(folder.resolve(), folder)
    settings = [flatten(asdict(read_config(folder))) for folder in folders.values()]
    whole = [Path(os.path.abspath(folder)) for folder in folders.values()]  # noqa: PTH100
    # A job's number alone says little, so it keeps its multirun's name.
    common = os.path.commonpath([path.parents[path.name.isdecimal()] for path in whole])
    return [
        History(shown(path.relative_to(common)), own, _series(path / "metrics.jsonl"))
        for path, own in zip(whole, settings, strict=True)
    ]


def differing_keys(runs: list[History]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    first = runs[0].settings
    return [key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)]


def _series(path: Path) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(dict)
    for step, line in _lines(path):
        for name, value in line.items():
            if name.partition("/")[0] in _KEPT:
                finite = isinstance(value, int | float) and math.isfinite(value)
                series[name][step] = value if finite else math.nan
    return {name: dict(sorted(values.items())) for name, values in series.items()}


def _lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for text in file:
                try:
                    line = json.loads(text)
                    yield int(line["step"]), line
                except (ValueError, KeyError, TypeError):
                    continue  # torn, or still being written
    except FileNotFoundError:
        return  # the run has not finished a step
    except OSError as error:
        raise UserError(
            f"cannot read {shown(path)}: {error.strerror}\nMake it readable, or leave that run out."
        ) from error
