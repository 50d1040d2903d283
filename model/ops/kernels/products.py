"""The model's matrix products. On a CPU, they use oneDNN where that is faster than MKL."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

# Below this many multiplications, oneDNN's call costs more than it saves.
_ONEDNN_FROM = 1 << 22
# oneDNN cannot add in place, so a gradient is made in bands of rows that stay in the cache.
_BAND_ROWS = 256
# From Zen 5 on, AVX-512 doubles the speed. That pays for the copies that oneDNN needs.
_ZEN_5 = 26


class Groups(NamedTuple):
    """Which rows are each expert's."""

    ends: Tensor  # int32
    starts_on_host: list[int] | None  # of all experts but the first, if the host knows them

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        assert self.starts_on_host is not None
        return rows.tensor_split(self.starts_on_host)

    def of_rows(self, count: int) -> Tensor:
        """The expert of each row."""
        rows = torch.arange(count, dtype=self.ends.dtype, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True)

    def one_hot(self, rows: Tensor, scales: Tensor | None) -> Tensor:
        """[rows, experts] in the dtype of `rows`: 1, or the row's scale, at its expert."""
        chosen = self.of_rows(len(rows))[:, None] == torch.arange(
            len(self.ends), device=rows.device
        )
        return (chosen if scales is None else chosen * scales).to(rows.dtype)


class Products:
    """The portable products. fp8 and CUDA have subclasses. A weight may be a transposed view."""

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return project(x, weight, bias) if out is None else project_into(out, x, weight, bias)

    def add_product(self, total: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
        add_product(total, output_grad, inputs)

    def add_thin_product(self, total: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
        """`add_product` for a factor with few columns, for which oneDNN is slower."""
        total.addmm_(output_grad.T.float(), inputs.float())

    def project_in_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        return project(x.float(), weight.float())

    def multiplies_groups(self, dtype: torch.dtype, *widths: int) -> bool:
        """Whether grouped products take all experts in one call, and need no sizes on the host."""
        return False

    def project_groups(self, rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        """Multiply each expert's rows by its matrix in `weights`, [experts, outputs, inputs]."""
        output = rows.new_empty(len(rows), weights.shape[1])
        for own, x, weight in zip(groups.split(output), groups.split(rows), weights, strict=True):
            if len(x):
                project_into(own, x, weight)
        return output

    def add_group_products(
        self, totals: Tensor, output_grad: Tensor, inputs: Tensor, groups: Groups
    ) -> None:
        """`add_product` for each expert."""
        each = zip(totals, groups.split(output_grad), groups.split(inputs), strict=True)
        for total, grad, x in each:
            if len(x):
                self.add_product(total, grad, x)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias, where the bias may also have a row for each of `x`."""
    if not _suits_onednn(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if bias is not None and bias.dim() == 2:
        return project(x, weight).add_(bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return output


def project_into(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x, weight) and _amd_family() >= _ZEN_5:
        return output.copy_(project(x, weight, bias))
    if bias is None:
        return torch.mm(x, weight.T, out=output)
    return torch.addmm(bias, x, weight.T, out=output)


def add_product(total: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    """total += output_gradᵀ · inputs, summed in fp32 whatever the factors' precision."""
    if _suits_onednn(inputs, total) and _amd_family() >= _ZEN_5:
        bands = zip(total.split(_BAND_ROWS), output_grad.T.split(_BAND_ROWS), strict=True)
        for band, band_grad in bands:
            band.add_(project(band_grad, inputs.T))
    else:
        total.addmm_(output_grad.T.float(), inputs.float())


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """On a CPU torch multiplies fp32 with MKL, which uses AVX-512 only on Intel's processors."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and len(x) * weight.numel() >= _ONEDNN_FROM
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and _amd_family() > 0
    )


@cache
def _amd_family() -> int:
    """The processor's generation, or 0 if it is not AMD's."""
    facts = Path("/proc/cpuinfo")
    found = facts.exists() and re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", facts.read_text())
    return int(found[1]) if found else 0
