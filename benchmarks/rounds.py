"""Compare contenders on a noisy machine: run them in turn, and compare them round by round."""

import random
import statistics
import time
from typing import NamedTuple


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self):
        return f"{self.median:.3f}× ({self.low:.3f}–{self.high:.3f})"


def alternate(contenders, rounds=20, warmup=2, on_round=None):
    """Call every contender once a round, and return {name: what it returned in each round}.

    `contenders` maps names to functions. The order rotates and turns round, so that none always
    runs first, or always after the same other.
    """
    names = list(contenders)
    results = {name: [] for name in names}
    for number in range(-warmup, rounds):
        shift = number // 2 % len(names)
        order = names[shift:] + names[:shift]
        for name in reversed(order) if number % 2 else order:
            result = contenders[name]()
            if number >= 0:
                results[name].append(result)
        if on_round and number >= 0:
            on_round(number + 1)
    return results


def timed(function):
    """A contender that returns the seconds that `function` took."""

    def contender():
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return contender


def paired_ratio(numerators, denominators, confidence=0.95, resamples=4000):
    """The median of the rounds' ratios, with a bootstrap interval.

    For the speed of A over B, pass B's times and then A's.
    """
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    draw = random.Random(0)
    medians = sorted(
        statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(resamples)
    )
    tail = int(resamples * (1 - confidence) / 2)
    return Ratio(statistics.median(ratios), medians[tail], medians[-1 - tail])
