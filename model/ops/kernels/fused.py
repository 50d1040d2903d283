"""Kernels of eager.py, rewritten as plain formulas that torch.compile can fuse into one pass."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from model.ops.kernels.eager import ACTIVATIONS, activate, fp8_scales


def rotate(heads: Tensor, rotation: Tensor, count: int) -> Tensor:
    rotated = 2 * rotation.shape[-1]
    first, second = heads[..., :rotated].unflatten(2, (2, 1, -1)).unbind(2)
    result: Tensor = (first * rotation[:, :, 0] + second * rotation[:, :, 1]).flatten(2)
    if rotated < heads.shape[2]:
        result = torch.cat([result, heads[..., rotated:]], dim=2)
    return result.where(torch.arange(heads.shape[1], device=heads.device)[:, None] < count, heads)


def rotate_backward(query: Tensor, key: Tensor, value: Tensor, rotation: Tensor) -> Tensor:
    count = query.shape[1] + key.shape[1]
    return rotate(torch.cat([query, key, value], dim=1), rotation.transpose(2, 3), count)


def glu_backward(grad: Tensor, gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    _, backward, options = ACTIVATIONS[activation]
    by_gate = backward.default(grad * up, gate, **options)
    return torch.cat([by_gate, activate(gate, activation) * grad], dim=-1)


def scaled_glu_backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    unscaled = activate(gate, activation) * up
    gate_up_grad = glu_backward((grad * scales).to(grad.dtype), gate_up, activation)
    scales_grad = (grad * unscaled).sum(1, dtype=torch.float32)
    return gate_up_grad, scales_grad, (unscaled * scales).to(grad.dtype)


def convolve(x: Tensor, weight: Tensor, reach: Tensor) -> Tensor:
    return silu(_convolution(_seen(x, reach), weight)).to(x.dtype)


def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, reach: Tensor
) -> tuple[Tensor, Tensor]:
    """All sums run over all tokens: torch 2.14 fails to fuse sums of unequal lengths."""
    seen = _seen(x, reach)
    grad = torch.ops.aten.silu_backward(grad.float(), _convolution(seen, weight))
    later = [_shifted(grad * own, -back) for back, own in enumerate(_masks(reach), 1)]
    x_grad = _convolution([grad, *later], weight).to(x.dtype)
    return x_grad, torch.stack([(grad * each).sum(0) for each in reversed(seen)], dim=2)


def _seen(x: Tensor, reach: Tensor) -> list[Tensor]:
    """What each tap multiplies, the token's own first."""
    return [x, *(_shifted(x, back) * own for back, own in enumerate(_masks(reach), 1))]


def _masks(reach: Tensor) -> tuple[Tensor, ...]:
    return reach[:, :, None, None].unbind(1)


def _shifted(x: Tensor, tokens: int) -> Tensor:
    padded = pad(x, (0, 0, 0, 0, abs(tokens), abs(tokens)))
    return padded[abs(tokens) - tokens :][: len(x)]


def _convolution(seen: list[Tensor], weight: Tensor) -> Tensor:
    taps = reversed(weight.float().unbind(2))
    return reduce(torch.add, [x * tap for x, tap in zip(seen, taps, strict=True)])


def collect_rows(rows: Tensor, places: Tensor, routed: Tensor | None) -> Tensor:
    terms = [rows[own].float() for own in places.unbind(1)]
    if routed is not None:
        terms = [term.where(has, 0) for term, has in zip(terms, routed.split(1, 1), strict=True)]
    sums: Tensor = reduce(torch.add, terms)
    return sums.to(rows.dtype)


def add_used_groups(totals: Tensor, products: Tensor, ends: Tensor) -> None:
    has_rows = ends > pad(ends[:-1], (1, 0))
    totals.add_(products.where(has_rows[:, None, None], 0))


def exponentiate(logits: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """Keeps no exponentials: recomputing them is cheaper than storing them in fp32."""
    scores = logits.float()
    top = scores.amax(-1, keepdim=True)
    return None, top, (scores - top).exp().sum(-1, keepdim=True)


def logit_gradient(
    logits: Tensor,
    exponentials: Tensor | None,
    top: Tensor,
    scale: Tensor,
    columns: Tensor,
    target_weights: Tensor,
) -> None:
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    logits.copy_((logits - top).exp() * scale - is_target * target_weights)


def rows_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = fp8_scales(x)
    scaled = x / scales.to(x.dtype)
    return scaled.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format), scales


def columns_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """A separate function, so that torch.compile specializes on each stride order separately."""
    return rows_to_fp8(x.T)


def add_scaled(total: Tensor, product: Tensor, row_scales: Tensor, column_scales: Tensor) -> None:
    total.add_(product * row_scales * column_scales)
