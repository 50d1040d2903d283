"""The linear layer: a `Weight` that is split over tp ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.ops.context import Context
from model.ops.groups import TensorGroup
from model.ops.weight import Weight, WeightModule

# A cheap function, and the tensor from which it recomputes a layer's input.
Remake = tuple[Callable[[Tensor], Tensor], Tensor]


class Linear(WeightModule):
    """`column` splits the outputs over tp ranks and `row` the inputs, as in Megatron."""

    def __init__(self, context: Context, split: str | None, is_gate: bool = False) -> None:
        super().__init__(context, allows_fp8=not is_gate)
        self.split = split
        self.input_group = context.tp if split == "column" else TensorGroup()
        self.output_group = context.tp if split == "row" else TensorGroup()
        self.unstacked: list[Linear] = []

    def forward(
        self, x: Tensor, remake: Remake | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """With selective recompute, backward keeps what `remake` names in place of `x`.

        `residual` is added to the output.
        """
        if self.unstacked:
            joined = torch.cat([layer(x, remake) for layer in self.unstacked], dim=1)
            return joined if residual is None else joined + residual
        if remake is None or self.context.recompute != "selective":
            remake = (_unchanged, x)
        weight = Weight(self)
        output: Tensor = _Linear.apply(x, residual, self, weight, remake, *weight.parameters)
        return output

    def unstack_next(self) -> None:
        """Give the next stacked matrix its own layer, so that it can be frozen separately."""
        self.add_module(str(len(self.unstacked)), layer := Linear(self.context, self.split))
        self.unstacked.append(layer)


def _unchanged(x: Tensor) -> Tensor:
    return x


def _over_tp(
    product: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]],
    x: Tensor,
    width: int,
    gathered_over: TensorGroup,
    summed_over: TensorGroup,
) -> tuple[Tensor, Callable[[], Tensor], Tensor | None]:
    """Run one of a `Weight`'s two products beside the collective that comes before or after it.

    Returns `x` for all tokens, the wait for the result, and the adapter's thin result.
    """
    thins = []

    def of_chunk(rows: Tensor, out: Tensor | None) -> Tensor:
        output, thin = product(rows, out)
        if thin is not None:
            thins.append(thin)
        return output

    if summed_over.size > 1:
        wait = summed_over.start_reduce_of(of_chunk, x, width)
    else:
        x, output = gathered_over.gather_for(of_chunk, x, width)
        wait = summed_over.start_reduce(output)
    return x, wait, torch.cat(thins) if len(thins) > 1 else next(iter(thins), None)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        layer: Linear,
        weight: Weight,
        remake: Remake,
        *parameters: Tensor | None,
    ) -> Tensor:
        ctx.layer, ctx.weight, ctx.remake, ctx.width = layer, weight, remake[0], x.shape[1]
        addends = [addend for addend in (weight.bias, residual) if addend is not None]
        # A product adds the first for free (torch 2.11 first copies a residual), unless tp sums it
        # later. A bias fits any chunk of the tokens, and a residual only all of them.
        fits = layer.input_group.size == 1 or weight.bias is not None
        fused = addends.pop(0) if addends and fits and layer.output_group.size == 1 else None
        product = partial(weight.forward, addend=fused)
        groups = layer.input_group, layer.output_group
        summing, thin = _over_tp(product, x, len(weight.matrix), *groups)[1:]
        output = summing()
        for addend in addends:
            output.add_(addend)
        ctx.save_for_backward(remake[1] if weight.needs_input else None, thin)
        return output

    @staticmethod
    def backward(ctx: Any, own_grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: Linear = ctx.layer
        weight: Weight = ctx.weight
        needs_x_grad, needs_residual_grad, *_ = ctx.needs_input_grad
        source, thin = ctx.saved_tensors
        if weight.needs_input:
            x = layer.input_group.gathering(ctx.remake(source).detach())
            if weight.has_adapter or not layer.context.weight_gradients.deferred:
                x.start()  # it overlaps the input gradient's product

        if needs_x_grad:
            groups = layer.output_group, layer.input_group
            grad, summing, thin_grad = _over_tp(weight.backward_input, own_grad, ctx.width, *groups)
        else:
            grad = layer.output_group.gather(own_grad)
            thin_grad = weight.backward_thin(grad)
        grads = weight.backward_weight(
            lambda: grad, lambda: x.wait(), thin, thin_grad, lambda: x.start(), own_grad
        )
        x_grad = summing() if needs_x_grad else None
        return x_grad, own_grad if needs_residual_grad else None, None, None, None, *grads
