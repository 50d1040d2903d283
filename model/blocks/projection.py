"""A linear layer, split over tp ranks as in Megatron."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from model.blocks.costs import Effort, Load, Workload, in_fp8
from model.blocks.part import Part, inside
from model.parameters import Init, ParameterSpec, Spread
from support.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from model.ops.context import Context

_TP_DIMS: dict[str | None, int] = {"column": 0, "row": 1}


@dataclass(frozen=True)
class Projection(Part):
    """`column` splits the outputs. `row` splits the inputs and sums, so it ends a sublayer.

    With `tokens`, each tp rank has the whole matrix and its own share of the tokens.

    Several named outputs are a logical matrix each, which a rank stacks into one product.
    """

    inputs: int
    outputs: int | dict[str, int] = field(hash=False)
    split: Literal["column", "row", "tokens"] | None
    bias: bool = False
    trains: bool = True
    ends_sublayer: bool = False  # if so, it gets the smaller residual init, like every `row`
    is_gate: bool = False  # if so, like a router, it is never multiplied in fp8
    # For each named output that needs it, its `ParameterSpec.interleaves`.
    interleaves: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)

    @property
    def width(self) -> int:
        return self.outputs if isinstance(self.outputs, int) else sum(self.outputs.values())

    def parameters(self, path: str) -> list[ParameterSpec]:
        parent, _, own = path.rpartition(".")
        outputs = {own: self.outputs} if isinstance(self.outputs, int) else self.outputs
        init: Init = "residual" if self.split == "row" or self.ends_sublayer else "normal"
        summed_over = ("dp", "tp" if self.split == "tokens" else "sp")
        spread = Spread(_TP_DIMS.get(self.split), summed_over, self.trains)
        weight, bias = f"{path}.weight", f"{path}.bias"
        specs = [
            ParameterSpec(
                *(f"{inside(parent, name)}.weight", (rows, self.inputs), init, weight, spread),
                role="matrix" if self.width > 1 else "row",
                interleaves=self.interleaves.get(name, ()),
            )
            for name, rows in outputs.items()
        ]
        spread = spread._replace(tp_dim=0 if self.split == "column" else None)
        return specs + [
            ParameterSpec(f"{inside(parent, name)}.bias", (n,), "zeros", bias, spread, role="bias")
            for name, n in outputs.items()
            if self.bias
        ]

    def flops(self, seq_len: int) -> float:
        return 2 * self.inputs * self.width

    def effort(self, work: Workload) -> Effort:
        weights = self.inputs * self.width / (work.tp if self.split in _TP_DIMS else 1)
        tokens = work.tokens if self.split in _TP_DIMS else self._own_tokens(work)
        flops, column = 2 * weights * tokens, self.split == "column"
        gathers_again = 0.5 * (column and work.sequence_parallel)
        for_weight = Load(flops, accumulated=8 * weights, tp_sums=gathers_again)
        effort = Effort(
            Load(flops, operations=1, tp_sums=self.split == "row"),
            Load(flops, operations=1, tp_sums=column),
            for_weight if self.trains and work.trains else Load(),
        )
        if work.fp8 and not self.is_gate:
            effort = in_fp8(effort, self.input_bytes(work), self.output_bytes(work), weights)
        if not work.adapter_size:
            return effort
        # An adapter's products are so thin that memory traffic dominates their cost.
        moved = self.input_bytes(work) + self.output_bytes(work)
        forward = Load(2 * work.adapter_size * tokens, elementwise=1.5 * moved, operations=0.7)
        return effort + Effort(forward, forward + forward + Load(tp_sums=gathers_again))

    def input_bytes(self, work: Workload) -> int:
        if self.split == "row":
            return work.split(self.inputs)
        return self._own_tokens(work) * self.inputs * work.element

    def output_bytes(self, work: Workload) -> int:
        """The bytes of the output; for a `row` projection, before the sum over tp."""
        if self.split == "column":
            widths = [self.outputs] if isinstance(self.outputs, int) else self.outputs.values()
            return sum(map(work.split, widths))
        if self.split == "row":
            return work.whole(self.width)
        return self._own_tokens(work) * self.width * work.element

    def deferred_bytes(self, work: Workload) -> int:
        return (self.input_bytes(work) + self.output_bytes(work)) * (self.trains and work.trains)

    def check_degrees(self, work: Workload) -> None:
        widths = [self.outputs] if isinstance(self.outputs, int) else self.outputs.values()
        split = self.inputs if self.split == "row" else min(widths)
        if self.split in _TP_DIMS and split < work.tp:
            raise UserError(
                f"parallel.tp={work.tp} is more than the {split} rows or columns of a matrix that "
                "it splits\nLower parallel.tp."
            )

    def build(self, context: Context) -> nn.Module:
        from model.ops.linear import Linear

        return Linear(context, self.split, self.is_gate)

    def _own_tokens(self, work: Workload) -> int:
        return work.token_share if self.split == "tokens" else work.own_tokens
