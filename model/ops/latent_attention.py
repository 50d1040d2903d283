"""From latent attention's projections to its output."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from model.context import Context
from model.microbatch import Microbatch
from model.ops.head_exchange import split_by_heads, split_by_tokens
from model.ops.token_shares import all_tokens

if TYPE_CHECKING:
    from model.blocks.latent_attention import LatentAttention


def attend_latent(
    spec: "LatentAttention",
    query: Tensor,
    kv: Tensor,
    shared_key: Tensor,
    batch: Microbatch,
    context: Context,
) -> Tensor:
    """The tensors are [tokens, width]. Sequence parallelism still splits `shared_key` over tp."""
    heads, rotation, cp = spec.heads // context.tp.size, batch.table(spec.rotary), context.cp
    shared_key = all_tokens(shared_key, context.tp)
    if cp.size > 1:
        kinds = [query.unflatten(1, (heads, -1)), kv.unflatten(1, (heads, -1)), shared_key[:, None]]
        widths = [query.shape[1] // cp.size, kv.shape[1] // cp.size, shared_key.shape[1]]
        query, kv, shared_key = split_by_heads(kinds, cp).split_with_sizes(widths, 1)
        heads //= cp.size
    plain_query, turning = query.unflatten(1, (heads, -1)).split_with_sizes(
        [spec.plain_dim, spec.rotary.head_dim], 2
    )
    plain_key, value = kv.unflatten(1, (heads, -1)).split_with_sizes(
        [spec.plain_dim, spec.value_dim], 2
    )
    turned_key = _turn(shared_key[:, None], rotation, spec.interleaved)
    query = torch.cat([plain_query, _turn(turning, rotation, spec.interleaved)], dim=2)
    key = torch.cat([plain_key, turned_key.expand(-1, heads, -1)], dim=2)
    # With unequal widths, attention would fall back to a kernel that holds the whole score matrix.
    width = max(spec.key_dim, spec.value_dim)
    qkv = [_widened(x, width) for x in (query, key, value)]
    if batch.documents is None:
        query, key, value = (x.unflatten(0, (batch.samples, -1)).transpose(1, 2) for x in qkv)
        mixed = context.kernels.attend(query, key, value, scale=spec.scale).transpose(1, 2)
    else:
        query, key, value = qkv
        mixed = context.kernels.attend_within(batch.documents, query, key, value, scale=spec.scale)
    return split_by_tokens(mixed[..., : spec.value_dim].reshape(len(kv), -1), cp)


def _turn(x: Tensor, rotation: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE. The result is never interleaved, which leaves query · key unchanged."""
    first, second = x.unflatten(2, (-1, 2)).unbind(3) if interleaved else x.chunk(2, dim=2)
    from_first, from_second = rotation.unbind(2)
    return torch.addcmul(first[:, :, None] * from_first, second[:, :, None], from_second).flatten(2)


def _widened(x: Tensor, width: int) -> Tensor:
    return pad(x, (0, width - x.shape[2])) if x.shape[2] < width else x.contiguous()
