"""The linear layer: split over tp ranks, with a backward that can be split in time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.ops.products import project
from model.ops.tensor_group import TensorGroup

# A cheap function, and the tensor from which it gives a layer's input again.
Remake = tuple[Callable[[Tensor], Tensor], Tensor]


class Linear(nn.Module):
    """`column` splits the outputs over tp ranks and `row` the inputs, as in Megatron."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, context: Context, split: str | None) -> None:
        super().__init__()
        self.register_parameter("bias", None)
        self.context = context
        self.input_group = context.tp if split == "column" else TensorGroup()
        self.output_group = context.tp if split == "row" else TensorGroup()

    def forward(
        self, x: Tensor, remake: Remake | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """With selective recompute, backward keeps what `remake` names in place of `x`.

        `residual` is added to the output.
        """
        if remake is None or self.context.recompute != "selective":
            remake = (_unchanged, x)
        output: Tensor = _Linear.apply(x, self.weight, self.bias, residual, self, remake)
        return output


def _unchanged(x: Tensor) -> Tensor:
    return x


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        layer: Linear,
        remake: Remake,
    ) -> Tensor:
        ctx.layer, ctx.weight, ctx.remake = layer, weight, remake[0]
        ctx.save_for_backward(remake[1])
        x = layer.input_group.gather(x)
        addends = [addend for addend in (bias, residual) if addend is not None]
        # The product adds one. torch 2.14 needs no launch for that; 2.11 first copies a residual.
        if layer.output_group.size == 1:
            output = project(x, weight, addends.pop(0) if addends else None)
        else:
            output = layer.output_group.reduce(project(x, weight))
        for addend in addends:
            output.add_(addend)
        return output

    @staticmethod
    def backward(ctx: Any, own_grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: Linear = ctx.layer
        context, (_, trains, has_bias, has_residual, *_) = layer.context, ctx.needs_input_grad
        grad = layer.output_group.gather(own_grad)
        bias_grad = own_grad.sum(0, dtype=torch.float32) if has_bias else None
        others = bias_grad, own_grad if has_residual else None, None, None
        if not trains:
            return layer.input_group.reduce(project(grad, ctx.weight.T)), None, *others
        x = layer.input_group.gathering(ctx.remake(*ctx.saved_tensors).detach())
        # The gather travels behind the first product, and the sum of that behind the second.
        if not context.weight_gradients.deferred:
            x.start()
        x_grad = layer.input_group.start_reduce(project(grad, ctx.weight.T))
        weight_grad = context.weight_gradients.add(
            ctx.weight, lambda total: context.kernels.add_product(total, grad, x.wait()), x.start
        )
        return x_grad(), weight_grad, *others
