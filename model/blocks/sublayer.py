"""A sublayer: attention or a feed-forward network, or a plug-in's part in the place of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from model.architecture import Architecture
from model.blocks.costs import Footprint, Workload
from model.blocks.part import Part
from model.blocks.projection import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from model.microbatch import Microbatch
    from model.ops.linear import Remake


class Shortcuts(NamedTuple):
    """What a sublayer may hand to its projections, to save memory and a pass."""

    remake: Remake | None  # recomputes the sublayer's input, for selective recompute
    residual: Tensor | None  # to add to its output


@dataclass(frozen=True)
class Sublayer(Part):
    """Maps a normed hidden state to the update of the residual stream.

    With tp, it starts with `column` projections and ends with a `row` one. Between them a rank has
    all tokens of the micro-batch, and its own share of the width.
    """

    options: ClassVar[dict[str, Any]] = {}  # its own `model.options`, with their defaults
    # Whether it is correct on one cp rank's share of the tokens, as any per-token operation is.
    context_parallel: ClassVar[bool] = False
    norms_its_input: ClassVar[bool] = False  # if so, it gets the residual stream as it is

    @classmethod
    def of(cls, model: Architecture, layer: int) -> Self:
        """The spec for one layer, if `model.attention` or `model.mlp` names this class."""
        raise NotImplementedError

    def forward(self, own: Any, x: Tensor, batch: Microbatch) -> Tensor:
        """`x` is [tokens, hidden], with the samples laid end to end. `own` is its module.

        With sequence parallelism, `x` has only some tokens, which need not be neighbours.
        """
        raise NotImplementedError

    def run(self, own: Any, *inputs: Any) -> Tensor:
        x, batch, shortcuts = inputs
        return self.forward_with(own, x, batch, shortcuts)

    def forward_with(self, own: Any, x: Tensor, batch: Microbatch, shortcuts: Shortcuts) -> Tensor:
        """Override this in place of `forward` to use the shortcuts."""
        output = self.forward(own, x, batch)
        return output if shortcuts.residual is None else output + shortcuts.residual

    def saved_bytes(self, work: Workload) -> int:
        """The bytes saved for backward, including the sublayer's input.

        The default counts each projection's input, and each `column` projection's output.
        """
        return sum(
            each.input_bytes(work) + each.output_bytes(work) * (each.split == "column")
            for each in self._projections()
        )

    def footprint(self, work: Workload) -> Footprint:
        """The default assumes two temporary tensors as large as the largest output."""
        scratch = 2 * max((each.output_bytes(work) for each in self._projections()), default=0)
        return Footprint(self.saved_bytes(work), self.deferred_bytes(work), *[scratch] * 3)

    def _projections(self) -> list[Projection]:
        return [part for part in self.walk() if isinstance(part, Projection)]
