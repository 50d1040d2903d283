"""Attention within a sliding window, for kernels without window support."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from model.tiles import window_band


def attend_in_window(
    query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None
) -> Tensor:
    """All are [samples, heads, tokens, width].

    Each band of queries gets only the keys that it can see, and all bands share one small mask.
    """
    band, grouped = window_band(window), query.shape != key.shape
    # Row i is a band's query i, and column j the key that lies `window` − j before the band.
    blocked = query.new_full((band, window + band), -torch.inf)
    mask = blocked.tril().add_(blocked.triu_(window + 1))
    outputs = []
    for number, own in enumerate(query.split(band, dim=2)):
        start, length = number * band, own.shape[2]
        seen = slice(max(start - window, 0), start + length)
        visible = mask[:length, max(window - start, 0) : window + length]
        output = scaled_dot_product_attention(
            own, key[:, :, seen], value[:, :, seen], visible, scale=scale, enable_gqa=grouped
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).transpose(1, 2)
