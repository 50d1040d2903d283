"""The blocks' elementwise arithmetic, forward and backward, as plain functions of tensors.

`train.compile` compiles exactly these. Matrix products, attention and collectives stay outside,
so a compiled block saves the same tensors and splits its backward like any other.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import silu

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Kernels:
    def __init__(self, compiled: bool = False) -> None:
        def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            return torch.compile(function, fullgraph=True) if compiled else function

        self.compiled = compiled
        self.rms_norm = kernel(_rms_norm)
        self.rms_norm_backward = kernel(_rms_norm_backward)
        self.rotate = kernel(_rotate)
        self.swiglu = kernel(_swiglu)
        self.swiglu_backward = kernel(_swiglu_backward)
        self.exponentiate = kernel(_exponentiate)
        self.logit_gradient = kernel(_logit_gradient)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and each row's inverse root mean square."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * scale).mul_(weight).to(x.dtype), scale


def _rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    normed = x * scale
    product = normed * grad
    weight_grad = product.flatten(0, -2).sum(0)
    along = product.mul_(weight).mean(-1, keepdim=True)
    x_grad = normed.mul_(-along).addcmul_(grad, weight).mul_(scale)
    return x_grad.to(x.dtype), weight_grad


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, count: int, sign: int) -> Tensor:
    """Turn the first `count` of [tokens, heads, width] by the angles, or back if `sign` is -1."""
    half = heads.shape[-1] // 2
    turned = heads.clone(memory_format=torch.contiguous_format)
    turned[:, :count].mul_(cos)
    turned[:, :count, :half].addcmul_(heads[:, :count, half:], sin, value=-sign)
    turned[:, :count, half:].addcmul_(heads[:, :count, :half], sin, value=sign)
    return turned


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate).mul_(up)


def _swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
    return torch.cat([gate_grad, silu(gate).mul_(grad)], dim=-1)


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logits − top) in fp32, each row's top, and each row's sum. It overwrites fp32 logits."""
    scores = logits.float()
    top = scores.amax(-1, keepdim=True)
    scores.sub_(top).exp_()
    return scores, top, scores.sum(-1, keepdim=True)


def _logit_gradient(
    exponentials: Tensor,
    log_normalizer: Tensor,
    columns: Tensor,
    hits: Tensor,
    weights: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """(softmax − one-hot) · weights, made in the memory of `exponentials`."""
    exponentials.mul_(weights * log_normalizer.neg().exp())
    return exponentials.scatter_add_(1, columns, -hits * weights).to(dtype)
