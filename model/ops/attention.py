"""From projected queries, keys and values to attention's output."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from model.microbatch import Microbatch
from model.ops.kernels import Kernels

HeadNorm = Callable[[Tensor], Tensor]


def norm_heads(qkv: Tensor, counts: list[int], query_norm: HeadNorm, key_norm: HeadNorm) -> Tensor:
    """`counts` are this rank's query, key and value heads, here and below."""
    query, key, value = qkv.unflatten(1, (sum(counts), -1)).split(counts, dim=1)
    return torch.cat([query_norm(query), key_norm(key), value], dim=1).flatten(1)


def attend(
    qkv: Tensor,
    counts: list[int],
    rotary: Hashable,
    batch: Microbatch,
    kernels: Kernels,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """`qkv` and the result are [tokens, width]. `rotary` is the key of the RoPE table."""
    query, key, value = _Rotate.apply(qkv, counts, rotary, batch, kernels)
    if batch.documents is None:
        mixed = kernels.attend(query, key, value, window, scale).transpose(1, 2)
    else:
        mixed = kernels.attend_within(batch.documents, query, key, value, window, scale)
    return mixed.reshape(qkv.shape[0], -1)


class _Rotate(torch.autograd.Function):
    """RoPE, and the split into queries, keys and values in the shape that attention takes.

    It saves nothing: its backward is the inverse rotation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        counts: list[int],
        rotary: Hashable,
        batch: Microbatch,
        kernels: Kernels,
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.batch, ctx.rotary = kernels, batch, rotary
        heads = qkv.detach().view(qkv.shape[0], sum(counts), -1)
        heads = kernels.rotate(heads, batch.table(rotary), counts[0] + counts[1])
        if batch.documents is None:
            heads = heads.view(batch.samples, -1, *heads.shape[1:]).transpose(1, 2)
        return tuple(heads.split_with_sizes(counts, dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.batch.documents is None:
            grads = tuple(grad.transpose(1, 2).flatten(0, 1) for grad in grads)
        turned = ctx.kernels.rotate_backward(*grads, ctx.batch.table(ctx.rotary))
        return turned.flatten(1), None, None, None, None
