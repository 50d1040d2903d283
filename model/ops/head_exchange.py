"""Context parallelism as in DeepSpeed-Ulysses: around attention, ranks trade heads for tokens.

A rank has its share of the tokens everywhere else. In attention it has all tokens and its share of
the heads, so documents and windows need no special handling, and all ranks have equal work.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from model.ops.exchange_group import ExchangeGroup


def split_by_heads(kinds: Sequence[Tensor], cp: ExchangeGroup) -> Tensor:
    """From [own tokens, heads, width] of each kind to [all tokens, own heads side by side]."""
    shares = []
    for heads in kinds:
        tokens, count, _ = heads.shape
        repeats = cp.size // math.gcd(count, cp.size)
        repeated = heads[:, :, None].expand(-1, -1, repeats, -1)
        shares.append(repeated.reshape(tokens, cp.size, -1).transpose(0, 1))
    return _exchange(torch.cat(shares, dim=2).flatten(0, 1), cp)


def split_by_tokens(mixed: Tensor, cp: ExchangeGroup) -> Tensor:
    """From [all tokens, own heads side by side] to [own tokens, all heads side by side]."""
    if cp.size == 1:
        return mixed
    return _exchange(mixed, cp).view(cp.size, -1, mixed.shape[1]).transpose(0, 1).flatten(1)


def _exchange(rows: Tensor, cp: ExchangeGroup) -> Tensor:
    each = [len(rows) // cp.size] * cp.size
    return cp.start_exchange(rows, each, each)()
