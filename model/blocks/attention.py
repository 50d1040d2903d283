"""Causal grouped-query attention with RoPE, over whole samples or packed documents."""

from typing import Any

import torch
from torch import Tensor, nn

from model.context import Context
from model.microbatch import Microbatch
from model.ops.linear import Linear, Remake
from model.ops.norm import RMSNorm


class Attention(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        architecture = context.architecture
        query_heads = architecture.num_heads // context.tp.size
        kv_heads = architecture.num_kv_heads // context.tp.size
        self.heads = [query_heads, kv_heads, kv_heads]
        self.head_dim = architecture.head_dim
        self.kernels = context.kernels
        self.qkv_proj = Linear(context, "column")
        self.q_norm = RMSNorm(context) if architecture.qk_norm else None
        self.k_norm = RMSNorm(context) if architecture.qk_norm else None
        self.o_proj = Linear(context, "row")

    def forward(
        self, x: Tensor, remake: Remake, batch: Microbatch, residual: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv_proj(x, remake)
        if self.q_norm is not None and self.k_norm is not None:
            query, key, value = qkv.unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
            qkv = torch.cat([self.q_norm(query), self.k_norm(key), value], dim=1).flatten(1)
        heads = _Rotate.apply(qkv, self, batch)
        if batch.documents is None:
            mixed = self.kernels.attend(*heads).transpose(1, 2)
        else:
            mixed = self.kernels.attend_within(batch.documents, *heads)
        output: Tensor = self.o_proj(mixed.reshape(qkv.shape[0], -1), residual=residual)
        return output


class _Rotate(torch.autograd.Function):
    """RoPE, and the split into queries, keys and values in the shape that attention takes.

    It saves nothing: its backward is the opposite turn.
    """

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, attention: Attention, batch: Microbatch
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.batch, counts = attention.kernels, batch, attention.heads
        heads = qkv.detach().view(qkv.shape[0], -1, attention.head_dim)
        heads = attention.kernels.rotate(heads, batch.rotation(), counts[0] + counts[1])
        if batch.documents is None:
            heads = heads.view(batch.samples, -1, *heads.shape[1:]).transpose(1, 2)
        return tuple(heads.split_with_sizes(counts, dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        if ctx.batch.documents is None:
            grads = tuple(grad.transpose(1, 2).flatten(0, 1) for grad in grads)
        return ctx.kernels.rotate_backward(*grads, ctx.batch.rotation()).flatten(1), None, None
