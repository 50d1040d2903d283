"""RMSNorm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.kernels import Kernels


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


def _normalize(x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
    if x.is_cuda and not kernels.compiled:  # only there is torch's own one fused kernel
        return nn.functional.rms_norm(x, weight.shape, weight, eps)
    output: Tensor = _RMSNorm.apply(x, weight, eps, kernels)
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
        output, scale = kernels.rms_norm(x.detach(), weight.detach(), eps)
        ctx.weight, ctx.kernels = weight, kernels
        ctx.save_for_backward(x, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        grads = ctx.kernels.rms_norm_backward(grad, x.detach(), ctx.weight.detach(), scale)
        return *grads, None, None
