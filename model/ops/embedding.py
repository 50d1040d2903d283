"""Token embeddings, with the vocabulary split over tp ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.parameters import share


class Embedding(nn.Module):
    weight: nn.Parameter

    def __init__(self, context: Context, scale: float = 1.0) -> None:
        super().__init__()
        self.context, self.scale = context, scale

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = _Lookup.apply(self.weight, tokens, self.context)
        return output if self.scale == 1 else output * self.scale


def own_vocabulary(context: Context) -> range:
    return share(context.architecture.vocab_size, context.tp.rank, context.tp.size)


def own_rows(tokens: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """Each token's row in this rank's vocabulary shard, and a mask of the tokens that are in it."""
    part = own_vocabulary(context)
    rows = tokens - part.start
    clamped = rows.clamp(0, len(part) - 1)
    return clamped, (clamped == rows)[:, None]


class _Lookup(torch.autograd.Function):
    """Its backward touches only the rows that were read, not a whole fresh matrix."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, context: Context) -> Tensor:
        ctx.weight, ctx.tokens, ctx.context = weight, tokens, context
        if context.tp.size == 1:
            return weight.index_select(0, tokens)
        rows, present = own_rows(tokens, context)
        return context.tp.reduce(weight.index_select(0, rows).mul_(present))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        context: Context = ctx.context
        tokens = ctx.tokens

        def add_into(total: Tensor) -> None:
            if context.tp.size == 1:
                total.index_add_(0, tokens, grad.float())
            else:
                rows, present = own_rows(tokens, context)
                total.index_add_(0, rows, context.tp.gather(grad).float() * present)

        return context.weight_gradients.add(ctx.weight, add_into), None, None
