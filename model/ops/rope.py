"""Rotary position embeddings: the table of angles, with each kind of context scaling."""

import math

import torch
from torch import Tensor

from conf.schema import RopeConfig


def rope_table(rope: RopeConfig, head_dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines [positions, 1, head_dim] and sines [positions, 1, head_dim / 2], in fp32."""
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    kept = _unscaled_share(rope, frequencies)
    frequencies = frequencies * kept + frequencies / rope.factor * (1 - kept)
    angles = positions.float()[:, None, None] * frequencies
    gain = _attention_factor(rope)
    return (angles.cos() * gain).repeat(1, 1, 2), angles.sin() * gain


def rotation_table(rope: RopeConfig, head_dim: int, positions: Tensor) -> Tensor:
    """[positions, 1, 2, 2, head_dim / 2]: what each half of a head adds to each rotated half."""
    cos, sin = rope_table(rope, head_dim, positions)
    cos = cos[..., : head_dim // 2]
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
