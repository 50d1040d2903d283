"""A rank's experts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.ops.context import Context
from model.ops.kernels import Kernels
from model.ops.kernels.products import Groups
from model.ops.weight import Weight, WeightModule


class Sorting(NamedTuple):
    """Maps between tokens and rows, which are sorted by their expert, rank or node."""

    slots: Tensor  # [rows]: which of the flattened [tokens, top_k] choices each row is
    tokens: Tensor  # [rows]: the token that each row belongs to
    places: Tensor  # [tokens, top_k]: the row of each choice
    routed: Tensor | None  # [tokens, top_k]: False for a choice without a row; None if all have one
    kernels: Kernels

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def collect(self, rows: Tensor) -> Tensor:
        """Sum each token's rows."""
        if not len(rows):
            return rows.new_zeros(len(self.places), rows.shape[1])
        if self.places.shape[1] == 1 and self.routed is None:
            return rows.index_select(0, self.places[:, 0])
        return self.kernels.collect_rows(rows, self.places, self.routed)

    def unsort(self, values: Tensor) -> Tensor:
        """From a number for each row to [tokens, top_k]."""
        if self.routed is None:
            return values[self.places]
        flat = values.new_zeros(self.places.numel()).scatter_(0, self.slots, values)
        return flat.view_as(self.places)


class ExpertsModule(nn.Module):
    def __init__(
        self, context: Context, count: int, widths: tuple[int, int], activation: str
    ) -> None:
        """`count` is the number of experts over all ep ranks, and `widths` are outer and inner."""
        super().__init__()
        self.context, self.count, self.widths = context, count, widths
        kernels = context.kernels
        self.glu: Callable[..., Tensor] = kernels.clamped_glu
        self.glu_backward: Callable[..., tuple[Tensor, ...]] = kernels.clamped_glu_backward
        if activation != "clamped_swiglu":
            self.glu = partial(kernels.scaled_glu, activation=activation)
            self.glu_backward = partial(kernels.scaled_glu_backward, activation=activation)
        self.gate_up, self.down = WeightModule(context), WeightModule(context)

    def forward(self, x: Tensor, weights: Tensor, sorting: Sorting, groups: Groups) -> Tensor:
        """For each row of `x`, the outputs of its experts, summed with its row of `weights`."""
        gate_up, down = Weight(self.gate_up, groups), Weight(self.down, groups)
        parameters = *gate_up.parameters, *down.parameters
        output: Tensor = _Experts.apply(x, weights, self, sorting, gate_up, down, *parameters)
        return output


class _Experts(torch.autograd.Function):
    """Routing weights scale the activation and the last bias, so backward needs no output.

    The sorted rows and the activation are not saved, as each is cheap to recompute.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        experts: ExpertsModule,
        sorting: Sorting,
        gate_up: Weight,
        down: Weight,
        *parameters: Tensor | None,
    ) -> Tensor:
        ctx.experts, ctx.sorting, ctx.weights = experts, sorting, (gate_up, down)
        scales = weights.flatten().index_select(0, sorting.slots)[:, None]
        projected, gate_up_thin = gate_up.forward(sorting.spread(x))
        inner = experts.glu(projected, scales)
        rows, down_thin = down.forward(inner, bias_scales=scales)
        del inner
        kept = x if gate_up.needs_input else None
        ctx.save_for_backward(scales, projected, kept, gate_up_thin, down_thin)
        return sorting.collect(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        experts: ExpertsModule = ctx.experts
        sorting: Sorting = ctx.sorting
        gate_up, down = ctx.weights
        saved: list[Any] = [each if each is None else each.detach() for each in ctx.saved_tensors]
        scales, projected, x, gate_up_thin, down_thin = saved

        output_grad = sorting.spread(grad)
        inner_grad, down_thin_grad = down.backward_input(output_grad)
        through_bias = down.backward_bias_scales(output_grad)
        del output_grad
        projected_grad, scales_grad, inner = experts.glu_backward(inner_grad, projected, scales)
        scales_grad = scales_grad if through_bias is None else scales_grad + through_bias
        del inner_grad
        rows_grad, gate_up_thin_grad = gate_up.backward_input(projected_grad)
        x_grad = sorting.collect(rows_grad)
        del rows_grad

        gate_up_grads = gate_up.backward_weight(
            lambda: projected_grad, lambda: sorting.spread(x), gate_up_thin, gate_up_thin_grad
        )
        down_grads = down.backward_weight(
            lambda: sorting.spread(grad),
            lambda: inner,
            down_thin,
            down_thin_grad,
            bias_scales=scales,
        )
        weights_grad = sorting.unsort(scales_grad)
        return x_grad, weights_grad, None, None, None, None, *gate_up_grads, *down_grads
