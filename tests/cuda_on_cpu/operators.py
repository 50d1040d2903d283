"""CPU stand-ins for the operators that only CUDA has.

Each asserts what the real kernel demands of its arguments, and leaves NaN where it writes nothing.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch

# The dispatcher leaves out arguments that are at their defaults, so the stand-ins have the same.
_REGISTERED = {
    "addmm.dtype_out": "addmm",
    "mm.dtype": "mm",
    "_grouped_mm": "grouped_mm",
    "_flash_attention_forward": "flash_forward",
    "_flash_attention_backward": "flash_backward",
}


class Operators:
    def __init__(self, calls: Counter, half: torch.dtype, capability: tuple[int, int]):
        """`half` is the dtype that the bf16-only kernels take."""
        self.calls, self.half, self.capability = calls, half, capability

    @contextmanager
    def installed(self):
        with (
            torch.library._scoped_library("aten", "IMPL") as aten,
            patch("torch._scaled_mm", self._counted("scaled_mm")),
        ):
            for operator, name in _REGISTERED.items():
                aten.impl(operator, self._counted(name), "CPU")
            yield

    def _counted(self, name):
        def counted(*arguments, **options):
            self.calls[name] += 1
            return getattr(self, name)(*arguments, **options)

        return counted

    def mm(self, a, b, out_dtype):
        assert a.dtype == b.dtype == self.half and out_dtype == torch.float32
        return a.float() @ b.float()

    def addmm(self, total, a, b, out_dtype, *, beta=1, alpha=1, out):
        assert total.dtype == out.dtype == out_dtype
        product = alpha * self.mm(a, b, out_dtype)
        return out.copy_(product + beta * total if beta else product)

    def scaled_mm(self, a, b, a_scales, b_scales, *, out_dtype, out=None):
        assert a.dtype == b.dtype == torch.float8_e4m3fn
        assert a.is_contiguous() and b.T.is_contiguous(), "cuBLAS wants rows times columns"
        assert len(a) and b.shape[0] % 16 == b.shape[1] % 16 == 0
        for scales in (a_scales, b_scales):
            assert scales.dtype == torch.float32 and scales.is_contiguous()
        if a_scales.dim():
            assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
            assert out_dtype == torch.bfloat16, "row scales allow no other result"
        for tensor in (a, b, a_scales, b_scales):
            assert tensor.data_ptr() % 16 == 0, "a factor or its scales are not on 16 bytes"
        product = ((a.float() * a_scales) @ (b.float() * b_scales)).to(out_dtype)
        assert out is None or (out.is_contiguous() and out.data_ptr() % 16 == 0)
        return product if out is None else out.copy_(product)

    def grouped_mm(self, a, b, ends):
        for factor in (a, b):
            self._check_half(factor if factor.stride(-1) == 1 else factor.mT)
        assert a.dim() == 2 and ends.dtype == torch.int32 and len(ends) < 1024
        groups = _spans([0, *ends.tolist()])
        if b.dim() == 3:
            assert len(b) == len(groups) and ends[-1] <= len(a) and a.stride(1) == 1
            output = a.new_full((len(a), b.shape[2]), torch.nan)
            for rows, matrix in zip(groups, b, strict=True):
                output[rows] = a[rows].float() @ matrix.float()
            return output
        assert ends[-1] <= len(b) == a.shape[1]
        assert a.stride(0) == b.stride(1) == 1, "each group would have to start on 16 bytes"
        output = a.new_full((len(groups), len(a), b.shape[1]), torch.nan)
        for own, rows in zip(output, groups, strict=True):
            if rows.stop > rows.start or self.capability[0] == 9:  # Blackwell skips an empty group
                own.copy_(a[:, rows].float() @ b[rows].float())
        return output

    def flash_forward(self, query, key, value, *settings, **options):
        *settings, wants_debug_mask = settings
        assert not wants_debug_mask
        scores, _ = self._scores(query, key, value, *settings, **options)
        log_sums = scores.logsumexp(-1)
        mixed = (scores - log_sums[..., None]).exp() @ _by_head(value, query)
        return _by_token(mixed, query), log_sums, *(torch.empty(0) for _ in range(3))

    def flash_backward(self, grad, query, key, value, output, log_sums, *settings, **options):
        """Like the kernel, it trusts the saved output and log-sums."""
        assert grad.dtype == output.dtype == query.dtype and log_sums.dtype == torch.float32
        assert log_sums.shape == (query.shape[1], len(query)) and log_sums.is_contiguous()
        scores, scale = self._scores(query, key, value, *settings[:-2], **options)
        grad, q, k, v, output = (_by_head(x, query) for x in (grad, query, key, value, output))
        odds = (scores - log_sums[..., None]).exp()
        slopes = odds * (grad @ v.mT - (grad * output).sum(-1, keepdim=True)) * scale
        gradients = slopes @ k, slopes.mT @ q, odds.mT @ grad
        return tuple(map(_by_token, gradients, (query, key, value)))

    def _scores(
        self,
        query,
        key,
        value,
        edges,
        key_edges,
        longest,
        longest_keys,
        dropout,
        causal,
        *,
        scale=None,
        window_size_left=-1,
        window_size_right=-1,
    ):
        """[heads, tokens, tokens], with −inf for the keys that a query does not see."""
        for x in (query, key, value):
            self._check_half(x)
        tokens, heads, width = query.shape
        assert width % 8 == 0 and width <= 256 and heads % key.shape[1] == 0
        assert key.shape == (tokens, value.shape[1], width) and len(value) == tokens and not dropout
        is_newer = torch.nn.attention.current_flash_attention_impl() in ("FA3", "FA4")
        assert value.shape[2] == width or (is_newer and (width, value.shape[2]) == (192, 128))
        assert edges.dtype == key_edges.dtype == torch.int32 and edges.is_contiguous()
        assert edges.equal(key_edges) and (edges[0], edges[-1]) == (0, tokens)
        assert edges.diff().max() <= min(longest, longest_keys), "the kernel would skip tokens"

        seen = torch.zeros(tokens, tokens, dtype=torch.bool)
        for document in _spans(edges.tolist()):
            seen[document, document] = True
        if causal or window_size_right >= 0:
            seen = seen.tril(0 if causal else window_size_right)
        if window_size_left >= 0:
            seen = seen.triu(-window_size_left)
        scale = width**-0.5 if scale is None else scale
        scores = _by_head(query, query) @ _by_head(key, query).mT * scale
        return scores.masked_fill(~seen, -torch.inf), scale

    def _check_half(self, x):
        """Its rows are dense, and each starts on eight elements, which in bf16 are 16 bytes."""
        assert x.dtype == self.half and x.stride(-1) == 1
        steps = [x.data_ptr() // x.itemsize, *x.stride()[:-1]]
        assert not any(step % 8 for step in steps), "a row is not on 16 bytes"


def _spans(edges):
    assert edges == sorted(edges)
    return [slice(*pair) for pair in pairwise(edges)]


def _by_head(x, query):
    """[heads, tokens, width] in fp32, with a copy of a grouped head for each head of `query`."""
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1).transpose(0, 1)


def _by_token(x, like):
    summed = x.unflatten(0, (like.shape[1], -1)).sum(1)
    return summed.transpose(0, 1).to(like.dtype).contiguous()
