"""The gated activation: activation(gate) · up, on [tokens, gate and up side by side]."""

from typing import Any

import torch
from torch import Tensor

from model.ops.kernels import Kernels
from model.ops.kernels.eager import glu_slopes, scale_slopes


def glu(gate_up: Tensor, activation: str, kernels: Kernels, saves_slopes: bool) -> Tensor:
    if saves_slopes and gate_up.requires_grad:
        output: Tensor = _BySlopes.apply(gate_up, activation)
    else:
        output = _ByInput.apply(gate_up, activation, kernels)
    return output


class _ByInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str, kernels: Kernels) -> Tensor:
        ctx.activation, ctx.kernels = activation, kernels
        ctx.save_for_backward(gate_up)
        return kernels.glu(gate_up.detach(), activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        gate_up = ctx.saved_tensors[0].detach()
        return ctx.kernels.glu_backward(grad, gate_up, ctx.activation), None, None


class _BySlopes(torch.autograd.Function):
    """Saves the derivatives instead of the equally large input, so backward is one multiply."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: str) -> Tensor:
        slopes = glu_slopes(gate_up, activation)
        ctx.save_for_backward(slopes)
        return slopes.select(1, 1) * gate_up.chunk(2, dim=-1)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return scale_slopes(grad, *ctx.saved_tensors), None
