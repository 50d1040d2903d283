"""The blocks' arithmetic, forward and backward, as plain functions of tensors.

`train.compile` compiles the elementwise ones. Matrix products, attention and collectives stay
outside, so a compiled block splits its backward like any other.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from model.microbatch import Documents
from model.ops.banded_attention import BandedAttention, suits_bands
from model.ops.kernels import eager, fused
from model.ops.products import add_product

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Kernels:
    """These run on any device. parallel/device/ has a subclass with CUDA's own."""

    native_norm = False  # whether torch's rms_norm is one kernel, and so quicker than ours

    def __init__(self, compiled: bool = False) -> None:
        def kernel(
            plain: Callable[Arguments, Result], formula: Callable[Arguments, Result] | None = None
        ) -> Callable[Arguments, Result]:
            if not compiled:
                return plain
            return torch.compile(formula or plain, fullgraph=True, options=self.compiler_options())

        self.compiled = compiled
        self.rms_norm = kernel(eager.rms_norm)
        self.rms_norm_backward = kernel(eager.rms_norm_backward)
        self.rotate = kernel(eager.rotate, fused.rotate)
        self.rotate_backward = kernel(eager.rotate_backward, fused.rotate_backward)
        self.swiglu = kernel(eager.swiglu)
        self.swiglu_backward = kernel(eager.swiglu_backward, fused.swiglu_backward)
        self.exponentiate = kernel(eager.exponentiate, fused.exponentiate)
        self.logit_gradient = kernel(eager.logit_gradient, fused.logit_gradient)

    def compiler_options(self) -> dict[str, Any]:
        return {}

    def add_product(self, total: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
        add_product(total, output_grad, inputs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Causal attention. All are [samples, heads, tokens, width]."""
        if suits_bands(query):
            mixed: Tensor = BandedAttention.apply(query, key, value)
            return mixed
        grouped = query.shape != key.shape
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=grouped)

    def attend_within(
        self, documents: Documents, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """The same inside each document, without a mask. All are [tokens, heads, width]."""
        split = (x.transpose(0, 1)[None].split(documents.lengths, 2) for x in (query, key, value))
        return torch.cat([self.attend(*own)[0].transpose(0, 1) for own in zip(*split, strict=True)])
