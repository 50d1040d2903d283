"""Causal grouped-query attention with RoPE, over whole samples or packed documents."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from model.banded_attention import BandedAttention, suits_bands
from model.context import Context
from model.linear import Linear, Remake
from model.microbatch import Documents, Microbatch
from model.norm import RMSNorm


class Attention(nn.Module):
    def __init__(self, context: Context) -> None:
        super().__init__()
        architecture = context.architecture
        query_heads = architecture.num_heads // context.tp.size
        kv_heads = architecture.num_kv_heads // context.tp.size
        self.heads = [query_heads, kv_heads, kv_heads]
        self.kernels = context.kernels
        self.qkv_proj = Linear(context, "column")
        self.q_norm = RMSNorm(context) if architecture.qk_norm else None
        self.k_norm = RMSNorm(context) if architecture.qk_norm else None
        self.o_proj = Linear(context, "row")

    def forward(self, x: Tensor, remake: Remake, batch: Microbatch) -> Tensor:
        qkv = self.qkv_proj(x, remake).unflatten(1, (sum(self.heads), -1))
        if self.q_norm is not None and self.k_norm is not None:
            query, key, value = qkv.split(self.heads, dim=1)
            qkv = torch.cat([self.q_norm(query), self.k_norm(key), value], dim=1)
        query, key, value = _Rotate.apply(qkv, self, batch).split(self.heads, dim=1)
        if batch.documents is None:
            mixed = _attend(query, key, value, batch.samples)
        else:
            mixed = _attend_within(batch.documents, query, key, value)
        output: Tensor = self.o_proj(mixed.flatten(1))
        return output


class _Rotate(torch.autograd.Function):
    """RoPE on queries and keys. It saves nothing: its backward is the opposite turn."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, attention: Attention, batch: Microbatch) -> Tensor:
        ctx.kernels, ctx.count, ctx.batch = attention.kernels, sum(attention.heads[:2]), batch
        return attention.kernels.rotate(qkv.detach(), *batch.rotation(), ctx.count, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.kernels.rotate(grad, *ctx.batch.rotation(), ctx.count, -1), None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, samples: int) -> Tensor:
    """Each argument is [tokens, heads, width], with samples of equal length end to end."""
    if query.is_cuda and query.dtype == torch.float32:
        # The only fp32 GPU kernel that avoids the full score matrix takes no grouped heads.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    query, key, value = (x.unflatten(0, (samples, -1)).transpose(1, 2) for x in (query, key, value))
    if suits_bands(query):
        mixed: Tensor = BandedAttention.apply(query, key, value)
    else:
        grouped = query.shape != key.shape
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(0, 1)


def _attend_within(documents: Documents, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Neither path makes a mask over the documents."""
    width = query.shape[-1]
    if query.is_cuda and query.dtype == torch.bfloat16 and width % 8 == 0 and width <= 256:
        return _attend_by_flash(documents, query, key, value)
    parts = zip(*(x.split(documents.lengths) for x in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, samples=1) for q, k, v in parts])


def _attend_by_flash(documents: Documents, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11's varlen_attn has no option for grouped heads.
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    edges, longest, causal = documents.edges, max(documents.lengths), (-1, 0)
    mixed = varlen_attn(query, key, value, edges, edges, longest, longest, window_size=causal)
    assert isinstance(mixed, Tensor)
    return mixed
