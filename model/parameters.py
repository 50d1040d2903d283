"""Logical parameters, as the blocks' specs list them.

Initialisation, weight decay, gradient sums, the norm, checkpoints and the planner all read these.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from support.errors import UserError

if TYPE_CHECKING:
    from torch import Generator, Tensor

EMBEDDING, HEAD, SCORE = "embedding.weight", "lm_head.weight", "score.weight"
# A `matrix` or a `bias` belongs to a linear layer or an expert. An `adapter` is added to a frozen
# matrix. The head is an `embedding` too. `nf4` is a frozen matrix, packed into int32 words, and a
# `row` is the matrix of a layer with one output.
Role = Literal["matrix", "row", "bias", "embedding", "router", "adapter", "nf4", "other"]
LAYER_WEIGHTS = ("matrix", "row", "nf4")  # the roles of what a linear layer multiplies by
NF4_BLOCK, NF4_WORDS = 64, 9  # a block's values take eight words, and its scale one
# One of the rules of model/init.py, or a function that draws the whole tensor of a shape.
Init = (
    Literal["normal", "residual", "fan_in", "ones", "zeros"]
    | Callable[[tuple[int, ...], "Generator"], "Tensor"]
)


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def share(length: int, rank: int, size: int) -> range:
    """A rank's near-equal part of `length` items. Nothing is padded."""
    return range(length * rank // size, length * (rank + 1) // size)


def aligned(length: int) -> int:
    """Rounded up so that what follows starts on 16 bytes, as a GPU's fast matrix kernels need.

    They are fastest at 128-byte alignment, which is used where the padding wastes little.
    """
    multiple = 64 if length >= 1024 else 8
    return math.ceil(length / multiple) * multiple


class Spread(NamedTuple):
    """How a parameter is distributed. Its buckets, sums, norm and saving follow from this alone.

    Its gradient is summed over `dp`, whose ranks see other samples, and with it over `cp`. It may
    also be summed over:

    - `sp`: the tp ranks, if sequence parallelism gives each its own tokens;
    - `tp`: the tp ranks, which each apply it to their own heads or columns;
    - `pp`: the pipeline ranks that hold it, if several blocks use it under one name.

    An expert's gradient is summed over `edp` alone: the ranks of its stage that hold the same
    experts.
    """

    tp_dim: int | None = None  # the dimension that tp splits; such a split leaves tp nothing to sum
    summed_over: tuple[str, ...] = ("dp", "sp")
    trains: bool = True  # else it has no gradient and no optimizer state
    buffer: bool = False  # in fp32 and not split by dp, whatever the sharding and precision

    @property
    def data_axis(self) -> str:
        """The axis that `parallel.shard` splits it over."""
        return "edp" if "edp" in self.summed_over else "dp_cp"

    @property
    def split_over(self) -> tuple[str, ...]:
        if self.data_axis == "edp":
            return ("ep",)
        return () if self.tp_dim is None else ("tp",)

    @property
    def shared(self) -> bool:
        return "pp" in self.summed_over


class Fused(NamedTuple):
    """Where an expert's matrix lies in transformers' one parameter for all experts."""

    name: str = ""
    place: int = 0  # among the expert's `parts` matrices in it
    parts: int = 1


@dataclass(frozen=True)
class ParameterSpec:
    """One use of a logical parameter. A shared parameter has one name and several paths."""

    name: str  # the same under every layout, and the key in checkpoints
    shape: tuple[int, ...]
    init: Init
    path: str  # the stage's tensor that stores it; specs with one path are stacked by rows
    spread: Spread = Spread()
    padded: bool = False  # stored with rows of zeros after it, up to an aligned number
    called: bool = True  # read inside its own module's call, so FSDP can gather it there
    expert: tuple[int, int] | None = None  # (the expert's number, the number of experts)
    role: Role = "other"
    published_in_fp32: bool = False  # so an export has it in fp32, as a rank does if it is frozen
    # If several matrices take turns in its rows, as a head's query and gate do: the rows of each.
    interleaves: tuple[int, ...] = ()
    fused: Fused = Fused()

    def __post_init__(self) -> None:
        if not self.shape:
            raise UserError(f"the parameter {self.name} has no dimension\nGive it the shape (1,).")
        axes = set(self.spread.summed_over)
        if not (axes == {"edp"} if self.expert else {"dp"} <= axes <= {"dp", "sp", "tp", "pp"}):
            raise UserError(
                f"the gradient of {self.name} is summed over {self.spread.summed_over}\n"
                "Name dp, and besides it only sp, tp or pp."
            )

    @property
    def tp_dim(self) -> int | None:
        return self.spread.tp_dim

    @property
    def linear(self) -> bool:
        """Whether it is the weight or the bias of a linear layer outside the experts."""
        return self.role in (*LAYER_WEIGHTS, "bias") and not self.expert

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    def is_held(self, ep_rank: int, ep: int) -> bool:
        return self.expert is None or self.expert[0] in share(self.expert[1], ep_rank, ep)

    def box(self, tp_rank: int = 0, tp: int = 1) -> Box:
        """The part that one tensor-parallel rank holds."""
        parts = [
            share(length, tp_rank, tp) if dim == self.tp_dim else range(length)
            for dim, length in enumerate(self.shape)
        ]
        return Box(tuple(part.start for part in parts), tuple(map(len, parts)))

    def numel(self, tp_rank: int = 0, tp: int = 1) -> int:
        return math.prod(self.box(tp_rank, tp).shape)


def parameters_in(elements: int, role: Role) -> int:
    """How many of the model's parameters these stored elements hold."""
    return elements // NF4_WORDS * NF4_BLOCK if role == "nf4" else elements


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a stage on one rank: logical parameters' parts, stacked by rows."""

    spec: ParameterSpec  # the first parameter; the others differ only in name and rows
    boxes: tuple[tuple[str, Box], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(box.shape[0] for _, box in self.boxes)
        return (aligned(rows) if self.spec.padded else rows, *self.boxes[0][1].shape[1:])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def stored_tensors(
    specs: list[ParameterSpec], tp_rank: int = 0, tp: int = 1, ep_rank: int = 0, ep: int = 1
) -> list[StoredTensor]:
    held = (spec for spec in specs if spec.is_held(ep_rank, ep))
    stacks = [list(stack) for _, stack in groupby(held, key=lambda spec: spec.path)]
    return [
        StoredTensor(stack[0], tuple((spec.name, spec.box(tp_rank, tp)) for spec in stack))
        for stack in stacks
    ]
