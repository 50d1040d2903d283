"""A rank's experts, stacked into two matrices."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.ops.sorting import Groups, Sorting

if TYPE_CHECKING:
    from model.blocks.experts import Experts


class ExpertsModule(nn.Module):
    gate_up: nn.Parameter
    down: nn.Parameter

    def __init__(self, spec: "Experts", context: Context) -> None:
        super().__init__()
        self.spec, self.context = spec, context

    def forward(self, x: Tensor, weights: Tensor, sorting: Sorting, groups: Groups) -> Tensor:
        """For each row of `x`, the outputs of its experts, summed with its row of `weights`."""
        output: Tensor = _Experts.apply(x, weights, self.gate_up, self.down, self, sorting, groups)
        return output

    def each(self, stacked: Tensor) -> Tensor:
        """View a stacked matrix as [experts, outputs, inputs]."""
        return stacked.view(self.spec.count // self.context.ep.size, -1, stacked.shape[1])


class _Experts(torch.autograd.Function):
    """Routing weights scale the activation, not the output, so backward needs no output.

    The sorted rows and the activation are not saved, as each is cheap to recompute.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        experts: ExpertsModule,
        sorting: Sorting,
        groups: Groups,
    ) -> Tensor:
        kernels, products = experts.context.kernels, experts.context.products
        ctx.experts, ctx.sorting, ctx.groups = experts, sorting, groups
        ctx.weights = gate_up_weight, down_weight
        scales = weights.flatten().index_select(0, sorting.slots)[:, None]
        gate_up = products.project_groups(sorting.spread(x), experts.each(gate_up_weight), groups)
        ctx.save_for_backward(scales, gate_up, *[x] * gate_up_weight.requires_grad)
        inner = kernels.scaled_glu(gate_up, scales, experts.spec.activation)
        rows = products.project_groups(inner, experts.each(down_weight), groups)
        del inner
        return sorting.collect(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        experts: ExpertsModule = ctx.experts
        sorting: Sorting = ctx.sorting
        kernels, gradients = experts.context.kernels, experts.context.weight_gradients
        products = experts.context.products
        scales, gate_up, *x = (saved.detach() for saved in ctx.saved_tensors)
        (gate_up_weight, down_weight), groups = ctx.weights, ctx.groups

        inner_grad = products.project_groups(
            sorting.spread(grad), experts.each(down_weight).mT, groups
        )
        gate_up_grad, scales_grad, inner = kernels.scaled_glu_backward(
            inner_grad, gate_up, scales, experts.spec.activation
        )
        del inner_grad
        x_grad = sorting.collect(
            products.project_groups(gate_up_grad, experts.each(gate_up_weight).mT, groups)
        )

        def add_to_gate_up(total: Tensor) -> None:
            products.add_group_products(
                experts.each(total), gate_up_grad, sorting.spread(*x), groups
            )

        def add_to_down(total: Tensor) -> None:
            products.add_group_products(experts.each(total), sorting.spread(grad), inner, groups)

        weight_grads = (
            gradients.add(weight, add_into) if weight.requires_grad else None
            for weight, add_into in zip(ctx.weights, (add_to_gate_up, add_to_down), strict=True)
        )
        return x_grad, scales_grad[sorting.places], *weight_grads, None, None, None
