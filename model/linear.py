"""The linear layer: split over tp ranks, with a backward that can be split in time."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from model.context import Context
from model.products import add_product, project
from model.tensor_group import TensorGroup

# A cheap function, and the tensor from which it gives a layer's input again.
Remake = tuple[Callable[[Tensor], Tensor], Tensor]


class Linear(nn.Module):
    """`column` splits the outputs over tp ranks and `row` the inputs, as in Megatron."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, context: Context, split: Literal["column", "row"] | None) -> None:
        super().__init__()
        self.register_parameter("bias", None)
        self.context = context
        self.input_group = context.tp if split == "column" else TensorGroup()
        self.output_group = context.tp if split == "row" else TensorGroup()

    def forward(self, x: Tensor, remake: Remake | None = None) -> Tensor:
        """With selective recompute, backward keeps what `remake` names in place of `x`."""
        if remake is None or self.context.recompute != "selective":
            remake = (_unchanged, x)
        output: Tensor = _Linear.apply(x, self.weight, self.bias, self, remake)
        return output


def _unchanged(x: Tensor) -> Tensor:
    return x


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Linear, remake: Remake
    ) -> Tensor:
        ctx.layer, ctx.weight, ctx.remake = layer, weight, remake[0]
        ctx.save_for_backward(remake[1])
        return layer.output_group.reduce(project(layer.input_group.gather(x), weight, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: Linear = ctx.layer
        grad = layer.output_group.gather(grad)
        x = ctx.remake(*ctx.saved_tensors).detach()
        x_grad = layer.input_group.start_reduce(project(grad, ctx.weight.T))
        weight_grad = layer.context.weight_gradients.add(
            ctx.weight, lambda total: add_product(total, grad, layer.input_group.gather(x))
        )
        bias_grad = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return x_grad(), weight_grad, bias_grad, None, None
