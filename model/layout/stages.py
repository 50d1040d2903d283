"""A layout as the rest of the program sees it, and the limits on its size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby
from typing import NamedTuple

from support.errors import UserError

MAX_STAGES = 4_096
MAX_BLOCKS = 100_000


class Block(NamedTuple):
    kind: str  # E, t, m or L; or a and f, the attention and the feed-forward half of a t
    number: int = 0  # among the blocks of its kind, over the whole model; a half has its layer's


@dataclass(frozen=True)
class Layout:
    stages: tuple[str, ...]  # for example ("Ett", "", "tmL")

    @classmethod
    def with_ends(cls, stages: Iterable[str]) -> "Layout":
        """These stages of layers, with the embedding before and the loss after."""
        return cls.of(f"E{'|'.join(stages)}L")

    @classmethod
    def of(cls, letters: str) -> "Layout":
        """From one letter for each block. Two halves on one stage make a whole layer."""
        return cls(tuple(letters.replace("af", "t").split("|")))

    @property
    def num_layers(self) -> int:
        return sum(stage.count("t") + stage.count("f") for stage in self.stages)

    @property
    def cuts_layers(self) -> bool:
        return any(stage.endswith("a") for stage in self.stages)

    @property
    def mtp_layers(self) -> int:
        return sum(stage.count("m") for stage in self.stages)

    @cached_property
    def blocks(self) -> tuple[tuple[Block, ...], ...]:
        """Each stage's blocks, numbered."""
        numbers: dict[str, Iterator[int]] = {kind: count() for kind in "EtmL"}
        # A cut layer takes one number from those of `t`, and gives it to both its halves.
        numbers["a"] = numbers["f"] = (number for number in numbers["t"] for _ in "af")
        return tuple(
            tuple(Block(kind, next(numbers[kind])) for kind in stage) for stage in self.stages
        )

    def hidden_states_after(self, stage: int) -> int:
        """How many tensors cross the boundary after a stage: each `m` so far adds one."""
        return 1 + sum(earlier.count("m") for earlier in self.stages[: stage + 1])

    def __str__(self) -> str:
        """A short text for the layout, with the repeats of Megatron-LM's syntax."""
        *earlier, last = (_with_repeats(stage) for stage in self.stages)
        return _with_repeats(f"{stage}|" for stage in earlier) + last


def _with_repeats(parts: Iterable[str]) -> str:
    """Join the parts, writing a run of equal ones as `x*n` or `(xy)*n` unless that is longer."""
    written = []
    for part, run in groupby(parts):
        times = len(list(run))
        repeated = f"{part}*{times}" if part.isalpha() else f"({part})*{times}"
        written.append(min(repeated, part * times, key=len))
    return "".join(written)


def even_layout(num_layers: int, mtp_layers: int, num_stages: int) -> Layout:
    """Left-over layers go to the first stages, since the last one also has the head to run."""
    if not 1 <= num_stages <= MAX_STAGES:
        raise UserError(
            f"a layout has 1 to {MAX_STAGES:,} stages, not {num_stages:,}\nChange parallel.pp."
        )
    if num_layers + mtp_layers + 2 > MAX_BLOCKS:
        raise UserError(
            f"the model has more than {MAX_BLOCKS:,} blocks\n"
            "Lower model.num_layers or model.mtp_layers."
        )
    each, left_over = divmod(num_layers, num_stages)
    stages = ["t" * (each + (stage < left_over)) for stage in range(num_stages)]
    stages[-1] += "m" * mtp_layers
    return Layout.with_ends(stages)


def megatron_refusal(layout: Layout, pp: int) -> str | None:
    """Why megatron-core would refuse `str(layout)` on pp ranks, or None if it would not."""
    stages = len(layout.stages)
    with_mtp = [number for number, stage in enumerate(layout.stages) if "m" in stage]
    if stages % pp:
        return f"it needs a number of stages that pp={pp} divides"
    if layout.cuts_layers:
        return "it cannot cut a layer in two"
    if len(with_mtp) > 1:
        return "it needs all m blocks on one stage"
    if with_mtp and with_mtp[0] < stages - pp:
        return "it needs the m blocks on their rank's last stage"
    if pp == 1 and stages > 1:
        return "it interleaves stages only on two or more ranks"
    return None
