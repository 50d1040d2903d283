"""metrics.jsonl: a line for each step, and each step once."""

import json
import math
import os
from pathlib import Path


class MetricsFile:
    def __init__(self, path: Path, last_step: int) -> None:
        """Open `path` to go on after `last_step`. Later steps will be run again, so they go."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            _rewind(path, last_step)
        self._stream = path.open("a", encoding="utf-8")

    def append(self, metrics: dict[str, float]) -> None:
        # JSON has no NaN or infinity.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._stream.write(json.dumps(line) + "\n")
        self._stream.flush()

    def sync(self) -> None:
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        if not self._stream.closed:
            with self._stream:
                self.sync()


def _rewind(path: Path, last_step: int) -> None:
    """Keep the whole lines of steps up to `last_step`. A crash in here leaves the old file."""
    draft = path.with_name(f".{path.name}.tmp")
    with (
        path.open(encoding="utf-8-sig", errors="replace") as old,
        draft.open("w", encoding="utf-8") as new,
    ):
        newest = 0
        for line in old:
            if newest < (step := _step_of(line)) <= last_step:
                new.write(line.strip() + "\n")
                newest = step
        new.flush()
        os.fsync(new.fileno())
    draft.replace(path)


def _step_of(line: str) -> int:
    """0 for a line that a crash tore."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
