"""Rotary position embeddings: their tables, and the rotation of queries and keys."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conf.schema import RopeConfig
from model.ops.kernels import Kernels


def rotate_heads(
    qkv: Tensor, counts: list[int], table: Callable[[], Tensor], kernels: Kernels
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [tokens, heads side by side] into rotated queries and keys, and values.

    Each is [tokens, heads, width], with `counts` heads. `table` returns the tokens' rotations.
    """
    heads: tuple[Tensor, Tensor, Tensor] = _Rotate.apply(qkv, counts, table, kernels)
    return heads


class _Rotate(torch.autograd.Function):
    """It saves nothing: its backward is the inverse rotation."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, counts: list[int], table: Callable[[], Tensor], kernels: Kernels
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.table = kernels, table
        heads = qkv.detach().view(len(qkv), sum(counts), -1)
        heads = kernels.rotate(heads, table(), counts[0] + counts[1])
        return tuple(heads.split_with_sizes(counts, dim=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.kernels.rotate_backward(*grads, ctx.table()).flatten(1), None, None, None


def with_rotated(plain: Tensor, rotary: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    """Heads that start with `plain` and end with `rotary` rotated. They may share one `rotary`.

    The result is never interleaved, which leaves query · key unchanged.
    """
    first, second = rotary.unflatten(2, (-1, 2)).unbind(3) if interleaved else rotary.chunk(2, 2)
    from_first, from_second = table.unbind(2)
    rotated = torch.addcmul(first[:, :, None] * from_first, second[:, :, None], from_second)
    return torch.cat([plain, rotated.flatten(2).expand(-1, plain.shape[1], -1)], dim=2)


def rotation_table(
    rope: RopeConfig, head_dim: int, positions: Tensor, turning: float = 1.0
) -> Tensor:
    """[positions, 1, 2, 2, head_dim / 2]: what each half of a head adds to each rotated half.

    Only the share `turning` of the pairs turns, the fastest ones.
    """
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    kept = _unscaled_share(rope, frequencies)
    frequencies = frequencies * kept + frequencies / rope.factor * (1 - kept)
    angles = positions.float()[:, None, None] * frequencies
    gain, pairs = _attention_factor(rope), int(turning * head_dim // 2)
    cos, sin = angles.cos() * gain, angles.sin() * gain
    cos[..., pairs:], sin[..., pairs:] = 1, 0
    return torch.stack([cos, sin, -sin, cos], dim=2).view(len(positions), 1, 2, 2, -1)


def _unscaled_share(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """For each frequency, 1 if it stays as trained, 0 if it is slowed by the whole factor."""
    if rope.kind in ("default", "linear"):
        return torch.full_like(frequencies, rope.kind == "default")
    assert rope.original_positions is not None
    turns_at_one = rope.original_positions / (2 * math.pi)
    if rope.kind == "llama3":
        width = rope.high_freq_factor - rope.low_freq_factor
        return ((frequencies * turns_at_one - rope.low_freq_factor) / width).clamp(0, 1)

    # YaRN's ramp runs over the frequencies' indices, from the one that makes beta_fast rotations in
    # the original context to the one that makes beta_slow.
    count = len(frequencies)
    first, last = (
        count * math.log(turns_at_one / turns, rope.theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    return 1 - ((torch.arange(count) - first) / (last - first or 1e-3)).clamp(0, 1)


def _attention_factor(rope: RopeConfig) -> float:
    if rope.kind != "yarn":
        return 1.0
    return rope.attention_factor or 0.1 * math.log(max(rope.factor, 1.0)) + 1.0
