"""metrics.jsonl: a line for each step, and each step once."""

import json
import math
import os
from pathlib import Path


class MetricsFile:
    def __init__(self, path: Path, last_step: int) -> None:
        """Open `path` to go on after `last_step`.

        Later steps are dropped, as they will run again.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            _rewind(path, last_step)
        self._stream = path.open("ab", buffering=0)
        self._unwritten = bytearray()  # what a full disk refused goes out before the next line

    def append(self, metrics: dict[str, float]) -> None:
        # JSON has no NaN or infinity.
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._unwritten += json.dumps(line).encode() + b"\n"
        self._flush()

    def sync(self) -> None:
        self._flush()
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        if not self._stream.closed:
            with self._stream:
                self.sync()

    def _flush(self) -> None:
        while self._unwritten:
            del self._unwritten[: os.write(self._stream.fileno(), self._unwritten)]


def has_step(path: Path, step: int) -> bool:
    with path.open(encoding="utf-8", errors="replace") as lines:
        return any(_step_of(line) == step for line in lines)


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
    """The line's step, or 0 if a crash left the line incomplete."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
