"""The elementwise kernels in as few passes over memory as torch's own operators allow."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad, silu

_MANTISSA = (1 << 23) - 1  # its bits in fp32
_SWIGLU_LIMIT, _SWIGLU_ALPHA = 7.0, 1.702
# Each activation's operator, that of its gradient, and the options of both.
ACTIVATIONS: dict[str, tuple[Any, Any, dict[str, str]]] = {
    "silu": (torch.ops.aten.silu, torch.ops.aten.silu_backward, {}),
    "gelu_tanh": (torch.ops.aten.gelu, torch.ops.aten.gelu_backward, {"approximate": "tanh"}),
}


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and each row's inverse root mean square."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * scale).mul_(weight).to(x.dtype), scale


def rms_norm_backward(
    grad: Tensor,
    residual_grad: Tensor | None,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    weight_grad: Tensor | None,
) -> Tensor:
    """Adds to `weight_grad`. Returns the gradient of `x`, with the residual path's added."""
    normed = x * scale
    product = normed * grad
    if weight_grad is not None:
        weight_grad.add_(product.flatten(0, -2).sum(0))
    along = product.mul_(weight).mean(-1, keepdim=True)
    unscaled = normed.mul_(-along).addcmul_(grad, weight)
    if residual_grad is None:
        return unscaled.mul_(scale).to(x.dtype)
    return torch.addcmul(residual_grad, unscaled, scale).to(x.dtype)


def rotate(heads: Tensor, rotation: Tensor, count: int) -> Tensor:
    """A copy of [tokens, heads, width] with RoPE on the first `count` heads."""
    return _rope(*heads.split_with_sizes([count, heads.shape[1] - count], 1), *rotation.unbind(2))


def rotate_backward(query: Tensor, key: Tensor, value: Tensor, rotation: Tensor) -> Tensor:
    """From the gradients of the three kinds of head, the gradient of `rotate`'s input."""
    return _rope(torch.cat([query, key], dim=1), value, *rotation.unbind(3))


def _rope(rotary: Tensor, others: Tensor, from_first: Tensor, from_second: Tensor) -> Tensor:
    """A new tensor with the heads of `rotary` rotated, followed by `others` unchanged."""
    tokens, count, width = rotary.shape
    heads = rotary.new_empty(tokens, count + others.shape[1], width)
    result, copied = heads.split_with_sizes([count, others.shape[1]], 1)
    if (rotated := 2 * from_first.shape[-1]) < width:  # RoPE may leave the end of a head alone
        result[..., rotated:].copy_(rotary[..., rotated:])
        result, rotary = result[..., :rotated], rotary[..., :rotated]
    first, second = rotary.view(tokens, count, 2, 1, -1).unbind(2)
    torch.mul(first, from_first, out=result.view(tokens, count, 2, -1)).addcmul_(
        second, from_second
    )
    copied.copy_(others)
    return heads


def activate(gate: Tensor, activation: str) -> Tensor:
    forward, _, options = ACTIVATIONS[activation]
    activated: Tensor = forward.default(gate, **options)
    return activated


def glu(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activate(gate, activation).mul_(up)


def glu_slopes(gate_up: Tensor, activation: str) -> Tensor:
    """[tokens, 2, width]: the derivatives by gate and by up. The second is the activated gate."""
    gate, up = gate_up.chunk(2, dim=-1)
    slopes = gate_up.new_empty(gate.shape[0], 2, gate.shape[1])
    by_gate, by_up = slopes.unbind(1)
    forward, backward, options = ACTIVATIONS[activation]
    backward.grad_input(up, gate, **options, grad_input=by_gate)
    forward.out(gate, **options, out=by_up)
    return slopes


def scale_slopes(grad: Tensor, slopes: Tensor) -> Tensor:
    """The gradient of the gated activation's input, made in the memory of its slopes."""
    return slopes.mul_(grad.unsqueeze(1)).flatten(1)


def glu_backward(grad: Tensor, gate_up: Tensor, activation: str) -> Tensor:
    return scale_slopes(grad, glu_slopes(gate_up, activation))


def scaled_glu(gate_up: Tensor, scales: Tensor, activation: str) -> Tensor:
    return glu(gate_up, activation).mul_(scales)


def scaled_glu_backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate_up` and `scales`, and the recomputed output. Overwrites `grad`."""
    slopes = glu_slopes(gate_up, activation)
    unscaled = slopes.select(1, 1) * gate_up.chunk(2, dim=-1)[1]
    scales_grad = (grad * unscaled).sum(1, dtype=torch.float32)
    return scale_slopes(grad.mul_(scales), slopes), scales_grad, unscaled.mul_(scales)


def clamped_glu(gate_up: Tensor, scales: Tensor) -> Tensor:
    """gpt-oss's activation, with the routing weights of `scaled_glu`."""
    gate, up = _clamped(gate_up)
    return (gate * _SWIGLU_ALPHA).sigmoid_().mul_(gate).mul_(up).mul_(scales)


def clamped_glu_backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """It returns what `scaled_glu_backward` does."""
    (gate, up), (raw_gate, raw_up) = _clamped(gate_up), gate_up.chunk(2, dim=-1)
    activated = (gate * _SWIGLU_ALPHA).sigmoid_().mul_(gate)
    unscaled, scaled_grad = activated * up, (grad * scales).to(grad.dtype)
    by_gate = torch.ops.aten.silu_backward(up.mul_(scaled_grad), gate.mul_(_SWIGLU_ALPHA))
    by_gate.masked_fill_(raw_gate > _SWIGLU_LIMIT, 0)
    by_up = activated.mul_(scaled_grad).masked_fill_(raw_up.abs() > _SWIGLU_LIMIT, 0)
    scales_grad = (grad * unscaled).sum(1, dtype=torch.float32)
    return torch.cat([by_gate, by_up], dim=-1), scales_grad, unscaled.mul_(scales)


def _clamped(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    return gate.clamp(max=_SWIGLU_LIMIT), up.clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT).add_(1)


def gate(x: Tensor, logits: Tensor, activation: str) -> Tensor:
    return x * (silu(logits) if activation == "silu" else logits.sigmoid())


def gate_backward(
    grad: Tensor, x: Tensor, logits: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        return silu(logits).mul_(grad), torch.ops.aten.silu_backward(grad * x, logits)
    opened = logits.sigmoid()
    return grad * opened, torch.ops.aten.sigmoid_backward(grad * x, opened)


def convolve(x: Tensor, weight: Tensor, reach: Tensor) -> Tensor:
    """`x` is [tokens, heads, width], and `weight` [heads, width, taps], the oldest tap first.

    `reach[t, n]` is 1 if token t has more than n earlier tokens in its document, and else 0.
    """
    return silu(_convolution(x, _taps(weight), reach), inplace=True).to(x.dtype)


def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, reach: Tensor
) -> tuple[Tensor, Tensor]:
    taps = _taps(weight)
    grad = torch.ops.aten.silu_backward(grad.float(), _convolution(x, taps, reach))
    x_grad, tap_grads = grad * taps[0], [(grad * x).sum(0)]
    for back in range(1, len(taps)):
        reaching = grad[back:] * reach[back:, back - 1, None, None]
        x_grad[:-back].addcmul_(reaching, taps[back])
        tap_grads.insert(0, reaching.mul_(x[:-back]).sum(0))
    return x_grad.to(x.dtype), torch.stack(tap_grads, dim=2)


def _taps(weight: Tensor) -> Tensor:
    """[taps, heads, width] in fp32, by how many tokens each looks back."""
    return weight.float().permute(2, 0, 1).flip(0).contiguous()


def _convolution(x: Tensor, taps: Tensor, reach: Tensor) -> Tensor:
    total = x * taps[0]
    for back in range(1, len(taps)):
        total[back:].addcmul_(x[:-back] * reach[back:, back - 1, None, None], taps[back])
    return total


def collect_rows(rows: Tensor, places: Tensor, routed: Tensor | None) -> Tensor:
    """Sum each token's rows. Unlike index_add, this is deterministic and sums in fp32."""
    weights = None if routed is None else routed.to(rows.dtype)
    return embedding_bag(places, rows.detach(), mode="sum", per_sample_weights=weights)


def add_used_groups(totals: Tensor, products: Tensor, ends: Tensor) -> None:
    """Add the products of the groups that have rows. Blackwell leaves the others unwritten."""
    is_empty = ends == pad(ends[:-1], (1, 0))
    totals.add_(products.masked_fill_(is_empty[:, None, None], 0))


def exponentiate(logits: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """exp(logits − top) in fp32, each row's maximum `top`, and its sum. Overwrites fp32 logits."""
    top = logits.amax(-1, keepdim=True).float()
    exponentials = (logits.sub_(top) if logits.dtype == top.dtype else logits - top).exp_()
    return exponentials, top, exponentials.sum(-1, keepdim=True)


def logit_gradient(
    logits: Tensor,
    exponentials: Tensor | None,
    top: Tensor,
    scale: Tensor,
    columns: Tensor,
    target_weights: Tensor,
) -> None:
    """Overwrite `logits` with exp(logits − top) · scale − one-hot(columns) · target_weights."""
    assert exponentials is not None
    # The difference is taken in fp32, as it is small where the model is sure of its target.
    at_targets = exponentials.gather(1, columns).mul_(scale).sub_(target_weights)
    torch.mul(exponentials, scale, out=logits).scatter_(1, columns, at_targets.to(logits.dtype))


def rows_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row scaled by a power of two to just fit, and the scales that undo that."""
    scales = fp8_scales(x)
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    # The division is exact, as bf16 has all of fp32's exponents.
    return torch.div(x, scales.to(x.dtype), out=values), scales


def fp8_scales(x: Tensor) -> Tensor:
    most = torch.finfo(torch.float8_e4m3fn).max
    largest = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True).float()
    # Round up to a power of two: any bit in the mantissa carries into the exponent.
    bits: Tensor = largest.clamp(min=1e-12).div(most).view(torch.int32)
    return ((bits + _MANTISSA) & ~_MANTISSA).view(torch.float32)


def columns_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return rows_to_fp8(x.T)


def add_scaled(total: Tensor, product: Tensor, row_scales: Tensor, column_scales: Tensor) -> None:
    """Add the scaled `product` to `total`. Overwrites `product`."""
    total.addcmul_(product.mul_(row_scales), column_scales)


def log_sums(logits: Tensor, temperature: float) -> Tensor:
    return logits.to(torch.float32, copy=True).div_(temperature).logsumexp(1, keepdim=True)


def divergence(
    logits: Tensor,
    taught: Tensor,
    log_sum: Tensor,
    taught_log_sum: Tensor,
    scales: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """These columns' terms of KL(teacher ‖ student), and `scales` times its gradient by `logits`.

    The teacher may lack the last columns.
    """
    log_q = logits.to(torch.float32, copy=True).div_(temperature).sub_(log_sum)
    log_p = taught.to(torch.float32, copy=True).div_(temperature).sub_(taught_log_sum)
    p, known = log_p.exp(), taught.shape[1]
    terms = log_p.sub_(log_q[:, :known]).mul_(p).sum(1)
    log_q.exp_()[:, :known].sub_(p)
    return terms, log_q.mul_(scales / temperature).to(logits.dtype)
