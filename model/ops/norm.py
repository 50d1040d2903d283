"""RMSNorm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.ops.kernels import Kernels
from model.ops.weight_gradients import gradient_buffer


class RMSNorm(nn.Module):
    weight: nn.Parameter

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.eps = context.architecture.norm_eps
        self.kernels = context.kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.function()(x)

    def function(self) -> Callable[[Tensor], Tensor]:
        """This norm, bound to the weight of the moment: FSDP swaps it after a forward pass."""
        return partial(_normalize, weight=self.weight, eps=self.eps, kernels=self.kernels)

    def branch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `x`, and `x` for the residual path. Backward sums the two in its one pass."""
        return _branch(x, self.weight, self.eps, self.kernels)


def _normalize(x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
    return _branch(x, weight, eps, kernels)[0]


def _branch(x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> tuple[Tensor, Tensor]:
    if kernels.native_norm:
        return torch.rms_norm(x, weight.shape, weight, eps), x
    outputs: tuple[Tensor, Tensor] = _RMSNorm.apply(x, weight, eps, kernels)
    return outputs


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        output, scale = kernels.rms_norm(x.detach(), weight.detach(), eps)
        ctx.weight, ctx.kernels = weight, kernels
        ctx.save_for_backward(x, scale)
        ctx.set_materialize_grads(False)
        return output, x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        weight_grad, for_autograd = gradient_buffer(ctx.weight)
        # Detached, it is no view of its bucket, whose size the compiler would specialize on.
        x_grad = ctx.kernels.rms_norm_backward(
            grad, residual_grad, x.detach(), ctx.weight.detach(), scale, weight_grad.detach()
        )
        return x_grad, for_autograd, None, None
