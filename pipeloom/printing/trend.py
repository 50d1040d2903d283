"""Where the loss is heading, which one step's noisy value does not tell."""

import math
from collections import deque
from statistics import fmean

_WINDOW = 20
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 20


class Trend:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=10 * _WINDOW)

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self._losses.append(loss)

    def change(self) -> float | None:
        """The mean loss of the latest steps, minus the mean of as many steps before them."""
        losses, count = list(self._losses), min(_WINDOW, len(self._losses) // 2)
        return fmean(losses[-count:]) - fmean(losses[-2 * count : -count]) if count else None

    def bars(self) -> str:
        losses = list(self._losses)
        if len(losses) < 2:
            return ""
        each = math.ceil(len(losses) / _MOST_BARS)
        means = [fmean(losses[at : at + each]) for at in range(0, len(losses), each)]
        low, span = min(means), max(means) - min(means) or 1
        return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
