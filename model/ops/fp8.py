"""The decoder's matrix products in fp8.

Each row of a factor has its own scale, a power of two. Such a scale changes only exponents, so a
value is rounded alike whichever rows share its micro-batch or its rank, unless it underflows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from model.ops.kernels import Kernels
from model.ops.kernels.products import Groups, Products

_ALIGNMENT = 16  # a GPU's fp8 product needs sizes that are multiples of this


class _Cast(NamedTuple):
    values: Tensor  # [rows, columns] in fp8, padded with zeros
    scales: Tensor  # [rows, 1] in fp32; values · scales is the original


class Fp8Products(Products):
    def __init__(self, kernels: Kernels, keeps_weights: bool) -> None:
        self._kernels, self._keeps_weights = kernels, keeps_weights
        self._weights: dict[object, _Cast] = {}

    def forget_weights(self) -> None:
        """Drop the cached fp8 weights. Call this whenever the weights may have changed."""
        self._weights.clear()

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        output = self._times(self._cast(x), weight, out)
        return output if bias is None else output.add_(bias)

    def add_product(self, total: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
        """Scale after the product: a GPU returns fp32 only from a product without row scales."""
        left, right = self._cast(output_grad.T), self._cast(inputs.T, pads_rows=True)
        one, width = left.scales.new_ones(()), total.shape[1]
        product = torch._scaled_mm(left.values, right.values.T, one, one, out_dtype=total.dtype)
        self._kernels.add_scaled(total, product[:, :width], left.scales, right.scales[:width].T)

    def project_groups(self, rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        if not len(rows):
            return rows.new_empty(0, weights.shape[1])
        casts = map(_Cast, *map(groups.split, self._cast(rows)))
        pairs = zip(casts, weights, strict=True)
        return torch.cat([self._times(x, weight) for x, weight in pairs if len(x.values)])

    def _times(self, x: _Cast, weight: Tensor, out: Tensor | None = None) -> Tensor:
        key = weight.data_ptr(), weight.stride()
        cast = self._weights.get(key) or self._cast(weight, pads_rows=True)
        if self._keeps_weights:
            self._weights[key] = cast
        # An expert's scales are cut from those of all rows, and cuBLAS needs them on 16 bytes.
        scales = x.scales.clone() if x.scales.data_ptr() % 16 else x.scales
        factors = x.values, cast.values.T, scales, cast.scales.T
        if len(cast.values) == len(weight):
            return torch._scaled_mm(*factors, out_dtype=weight.dtype, out=out)
        output = torch._scaled_mm(*factors, out_dtype=weight.dtype)[:, : len(weight)]
        return output.clone() if out is None else out.copy_(output)

    def _cast(self, x: Tensor, pads_rows: bool = False) -> _Cast:
        rows, columns = (-length % _ALIGNMENT for length in x.shape)
        rows = rows if pads_rows else 0
        if x.stride(1) == 1:
            return _Cast(*self._kernels.rows_to_fp8(_padded(x, rows, columns)))
        # Padding the transposed view would turn an expert's tokens into the kernel's width, and
        # each width is compiled anew.
        return _Cast(*self._kernels.columns_to_fp8(_padded(x.T, columns, rows)))


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    return pad(x.detach(), (0, columns, 0, rows)) if rows or columns else x.detach()
