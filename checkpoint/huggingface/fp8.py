"""Block-scaled fp8 weights, as DeepSeek publishes them. They are scaled in fp32."""

import torch
from torch import Tensor

FP8 = "F8_E4M3"
SCALES = "_scale_inv"  # a suffix of the weight's name; despite "inv", multiply by them


def scales_shape(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks at the edges are partial."""
    return tuple(-(-length // size) for length, size in zip(shape, block, strict=False))


def scale(part: Tensor, offsets: tuple[int, ...], scales: Tensor, block: tuple[int, ...]) -> None:
    """Multiply a rectangle of a matrix by the scales of the blocks that it lies in."""
    (top, left), (rows, columns), (height, width) = offsets, part.shape, block
    of_column = torch.arange(left, left + columns, device=part.device) // width
    scales = scales.to(part.device, torch.float32)
    for start in range(top - top % height, top + rows, height):
        strip = part[max(start - top, 0) : start + height - top]
        strip.copy_(strip.float() * scales[start // height, of_column])
