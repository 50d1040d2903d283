"""RMSNorm."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.ops.weight_gradients import gradient_buffer


class RMSNorm(nn.Module):
    weight: nn.Parameter

    def __init__(
        self, context: Context, eps: float | None = None, zero_centered: bool = False
    ) -> None:
        super().__init__()
        self.eps = context.architecture.norm_eps if eps is None else eps
        self.zero_centered, self.kernels = zero_centered, context.kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(self.weight, x)

    def function(self) -> Callable[[Tensor], Tensor]:
        """This norm, bound to its current weight, which FSDP swaps after a forward pass."""
        return partial(self._normalize, self.weight)

    def branch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `x`, and `x` for the residual path.

        One backward kernel sums both gradients.
        """
        return self._branch(self.weight, x)

    def gain(self, weight: Tensor) -> Tensor:
        """A zero-centered weight gets its 1 in fp32, as bf16 would round most of it away."""
        return weight.detach().float() + 1 if self.zero_centered else weight.detach()

    def _normalize(self, weight: Tensor, x: Tensor) -> Tensor:
        return self._branch(weight, x)[0]

    def _branch(self, weight: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.kernels.native_norm and not self.zero_centered:
            return torch.rms_norm(x, weight.shape, weight, self.eps), x
        outputs: tuple[Tensor, Tensor] = _RMSNorm.apply(x, weight, self)
        return outputs


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        output, scale = norm.kernels.rms_norm(x.detach(), norm.gain(weight), norm.eps)
        ctx.weight, ctx.norm = weight, norm
        ctx.save_for_backward(x, scale)
        ctx.set_materialize_grads(False)
        return output, x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        weight_grad = for_autograd = None
        if ctx.needs_input_grad[1]:
            total, for_autograd = gradient_buffer(ctx.weight)
            # Detach it from its bucket, or torch.compile would specialize on the bucket's size.
            weight_grad = total.detach()
        x_grad = ctx.norm.kernels.rms_norm_backward(
            grad, residual_grad, x.detach(), ctx.norm.gain(ctx.weight), scale, weight_grad
        )
        return x_grad, for_autograd, None
