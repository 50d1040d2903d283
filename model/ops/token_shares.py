"""Splits a hidden state's tokens over the tp ranks, and gathers them again."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from model.ops.tensor_group import TensorGroup


def own_share(x: Tensor, tp: TensorGroup) -> Tensor:
    """This rank's near-equal share of the tokens. With sequence parallelism, that is `x` itself."""
    if tp.size == 1 or tp.sequence_parallel:
        return x
    share: Tensor = _OwnShare.apply(x, tp)
    return share


def join_shares(share: Tensor, tokens: int, tp: TensorGroup) -> Tensor:
    if tp.size == 1 or tp.sequence_parallel:
        return share
    joined: Tensor = _Join.apply(share, tokens, tp)
    return joined


def all_tokens(x: Tensor, tp: TensorGroup) -> Tensor:
    """Give each tp rank all tokens, for its own heads. Backward sums over the ranks."""
    if tp.size == 1:
        return x
    gathered: Tensor = _AllTokens.apply(x, tp)
    return gathered


def _among_zeros(share: Tensor, tokens: int, tp: TensorGroup) -> Tensor:
    """A new tensor of all tokens, with this rank's in their place."""
    own = tp.own_tokens(tokens)
    return pad(share, (0, 0, own.start, tokens - own.stop))


class _OwnShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: TensorGroup) -> Tensor:
        ctx.tokens, ctx.tp = len(x), tp
        return x[tp.own_tokens(len(x))]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.reduce(_among_zeros(grad, ctx.tokens, ctx.tp)), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, tokens: int, tp: TensorGroup) -> Tensor:
        ctx.own = tp.own_tokens(tokens)
        return tp.reduce(_among_zeros(share, tokens, tp))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.own], None, None


class _AllTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: TensorGroup) -> Tensor:
        ctx.tp = tp
        return tp.gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.reduce(grad.clone(memory_format=torch.contiguous_format)), None
