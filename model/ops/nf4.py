"""QLoRA's 4-bit NormalFloat, with the codes and scales of bitsandbytes.

A row is a run of blocks. Each is nine int32 words: 32 bytes of codes, the first of each pair in the
high four bits, and then the bits of its fp32 scale. So any whole blocks are a matrix again.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from model.parameters import NF4_BLOCK, NF4_WORDS, ParameterSpec
from model.pieces import Piece, row_blocks
from model.tiles import nf4_band
from model.tuning import unpacked_name

LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip


def stored_dtype(spec: ParameterSpec, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    return torch.int32 if spec.role == "nf4" else otherwise


def quantize(matrix: Tensor) -> Tensor:
    """From fp32."""
    blocks, levels = matrix.reshape(-1, NF4_BLOCK), matrix.new_tensor(LEVELS)
    scales = blocks.abs().amax(1, keepdim=True)
    shares = blocks * scales.clamp(min=1e-38).reciprocal_()
    codes = torch.bucketize(shares, (levels[:-1] + levels[1:]) / 2, out_int32=True).byte()
    pairs = codes[:, ::2] << 4 | codes[:, 1::2]
    return torch.cat([pairs.view(torch.int32), scales.view(torch.int32)], 1).view(len(matrix), -1)


def pair_table(device: torch.device) -> Tensor:
    """For each byte, the fp32 levels of its two codes as one int64, so that one look-up does."""
    levels = torch.tensor(LEVELS, device=device)
    pairs: Tensor = torch.cartesian_prod(levels, levels)
    return pairs.view(torch.int64).flatten()


def dequantize(packed: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """`pairs` is the `pair_table`. It goes band by band, to keep the fp32 temporaries small."""
    blocks, band = packed.view(-1, NF4_WORDS), nf4_band(packed.device.type) // NF4_BLOCK
    values = packed.new_empty(len(blocks), NF4_BLOCK, dtype=dtype)
    for words, out in zip(blocks.split(band), values.split(band), strict=True):
        levels = pairs.index_select(0, words[:, :-1].view(torch.uint8).int().view(-1))
        scales = words[:, -1:].view(torch.float32)
        torch.mul(levels.view(torch.float32).view_as(out), scales, out=out)
    return values.view(len(packed), -1)


def dequantize_fused(packed: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """The same as a formula, which compiles to one kernel without temporaries."""
    blocks = packed.unflatten(1, (-1, NF4_WORDS))
    shifts = 4 * (torch.arange(8, dtype=torch.int32, device=packed.device) ^ 1)
    levels = pairs.view(torch.float32)[1:32:2][blocks[..., :-1, None] >> shifts & 15]
    values: Tensor = levels * blocks[..., -1:, None].view(torch.float32)
    return values.to(dtype).flatten(1)


def fill_quantized(pieces: Iterable[Piece], fill: Callable[[list[Piece]], None]) -> None:
    """Fill pieces of packed matrices from the fp32 values that `fill` gives, a band at a time.

    A piece may begin or end inside a block, as dp cuts flat shards anywhere.
    """
    for name, (top, left), words in (band for p in pieces for band in row_blocks(p, 1 << 20)):
        first, skipped = divmod(left, NF4_WORDS)
        blocks = math.ceil((skipped + words.shape[1]) / NF4_WORDS)
        values = words.new_empty(len(words), blocks * NF4_BLOCK, dtype=torch.float32)
        fill([Piece(unpacked_name(name), (top, first * NF4_BLOCK), values)])
        words.copy_(quantize(values)[:, skipped:][:, : words.shape[1]])
