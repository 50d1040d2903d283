"""A parsed layout: which blocks each stage holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple


class Block(NamedTuple):
    kind: str  # E, t, m or L
    number: int = 0  # among the blocks of its kind, over the whole model


@dataclass(frozen=True)
class Layout:
    stages: tuple[str, ...]  # for example ("Ett", "", "tmL")

    @property
    def num_layers(self) -> int:
        return sum(stage.count("t") for stage in self.stages)

    @property
    def mtp_layers(self) -> int:
        return sum(stage.count("m") for stage in self.stages)

    @cached_property
    def blocks(self) -> tuple[tuple[Block, ...], ...]:
        """Each stage's blocks, numbered."""
        numbers = {kind: iter(range(sum(map(len, self.stages)))) for kind in "EtmL"}
        return tuple(
            tuple(Block(kind, next(numbers[kind])) for kind in stage) for stage in self.stages
        )

    def hidden_states_after(self, stage: int) -> int:
        """How many tensors cross the boundary after a stage: each `m` so far adds one."""
        return 1 + sum(earlier.count("m") for earlier in self.stages[: stage + 1])

    def __str__(self) -> str:
        """A short text for the layout, in the syntax that Megatron-LM's parser reads too."""
        *earlier, last = (_with_repeats(stage) for stage in self.stages)
        return _with_repeats(f"{stage}|" for stage in earlier) + last


def _with_repeats(parts: Iterable[str]) -> str:
    """Join the parts, writing a run of equal ones as `x*n` or `(xy)*n` unless that is longer."""
    written = []
    for part, run in groupby(parts):
        count = len(list(run))
        repeated = f"{part}*{count}" if part.isalpha() else f"({part})*{count}"
        written.append(min(repeated, part * count, key=len))
    return "".join(written)
