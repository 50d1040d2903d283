"""Causal attention on a CPU, a band of queries at a time.

torch's kernel skips masked keys only 512 at a time, so on shorter sequences half of its work is
wasted. Each band here gives that same kernel just the keys that it can see.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_BAND = 64
_FASTER_AT = range(129, 1025)  # sequence lengths


def suits_bands(query: Tensor) -> bool:
    return query.is_cpu and query.shape[2] in _FASTER_AT


class BandedAttention(torch.autograd.Function):
    """Tensors are [samples, heads, tokens, width]. It saves what the plain kernel saves."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        output = torch.empty_like(query)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for own, seen, mask in _bands(query):
            output[own], log_sums[own] = kernel(query[own], key[seen], value[seen], attn_mask=mask)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        query, key, value, output, log_sums = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
        for own, seen, mask in _bands(query):
            saved = query[own], key[seen], value[seen], output[own], log_sums[own]
            query_grad[own], key_part, value_part = kernel(
                grad[own], *saved, dropout_p=0.0, is_causal=False, attn_mask=mask
            )
            key_grad[seen].add_(key_part)
            value_grad[seen].add_(value_part)
        return query_grad, key_grad, value_grad


def _bands(query: Tensor) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Tensor]]:
    """For each band: the index of its own tokens, that of all up to its end, and its mask."""
    length, every = query.shape[2], slice(None)
    mask = query.new_full((_BAND, length), -torch.inf).triu_(length - _BAND + 1)
    for start in range(0, length, _BAND):
        end = min(start + _BAND, length)
        own, seen = (every, every, slice(start, end)), (every, every, slice(end))
        yield own, seen, mask[start - end :, -end:]
