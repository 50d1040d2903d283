"""The kernels that torch has for CUDA alone."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from model.microbatch import Documents
from model.ops.kernels import Kernels


class CudaKernels(Kernels):
    def __init__(self, compiled: bool = False) -> None:
        super().__init__(compiled)
        self.native_norm = not compiled

    def compiler_options(self) -> dict[str, Any]:
        # Inductor's own launcher holds the GIL, and on a hung GPU would stop the watchdog too.
        return {"use_static_cuda_launcher": False}

    def add_product(self, total: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
        if inputs.dtype == total.dtype:
            total.addmm_(output_grad.T, inputs)
        else:
            torch.addmm(total, output_grad.T, inputs, out_dtype=total.dtype, out=total)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.dtype == torch.float32:
            # The only fp32 kernel that avoids the full score matrix takes no grouped heads.
            group = query.shape[1] // key.shape[1]
            key, value = (x.repeat_interleave(group, 1) for x in (key, value))
        return super().attend(query, key, value)

    def attend_within(
        self, documents: Documents, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        width = query.shape[-1]
        if query.dtype != torch.bfloat16 or width % 8 or width > 256:
            return super().attend_within(documents, query, key, value)
        edges, longest = documents.edges, max(documents.lengths)
        mixed: Tensor = self._causal_flash(query, key, value, edges, edges, longest, longest)
        return mixed

    @cached_property
    def _causal_flash(self) -> Callable[..., Any]:
        from torch.nn.attention.varlen import varlen_attn  # slow to import

        options: dict[str, Any] = {"window_size": (-1, 0)}
        # torch 2.11 takes grouped heads as they are. Later ones want to be told.
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            options["enable_gqa"] = True
        return partial(varlen_attn, **options)
