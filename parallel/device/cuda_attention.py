"""Attention on CUDA: cuDNN where torch gives it a shape, and else the newest FlashAttention.

The delta rule runs on flash-linear-attention, if that is installed.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from model.attention_kernels import (
    FLA,
    AttentionKernel,
    AttentionKernels,
    AttentionShape,
    check_fla,
    newer_flash,
    offers_fla,
    prefers_cudnn,
)
from model.microbatch import Documents
from model.ops.attention import PortableAttention
from model.tiles import DELTA_CHUNK

_CUDNN_PREFERRED_AFTER = 91500  # torch avoids older ones, which fail at some lengths
_TRIAL_TOKENS, _TRIAL_WINDOW = 256, 8
_TRIAL_TOLERANCE = 0.05  # bf16's rounding gives 0.01, and a window one key too wide 0.3


def major_capability() -> int:
    """AMD's GPUs count as the oldest that have FlashAttention 2."""
    return 8 if torch.version.hip else torch.cuda.get_device_capability()[0]


class CudaAttention(PortableAttention):
    _offered = AttentionKernels(capability=8)  # until `choose_kernels` finds more

    def choose_kernels(
        self, shapes: frozenset[AttentionShape], dtype: torch.dtype, device: torch.device
    ) -> str | None:
        bf16 = dtype == torch.bfloat16
        linear, failures = frozenset(shape for shape in shapes if shape.linear), []
        if bf16:
            failures = self._offer_fastest(shapes - linear, device)
            failures += self._offer_fla(linear, device)
        names = self._offered.names(shapes, bf16)
        return " ".join([f"Attention runs on {names}.", *failures]) if names else None

    def kernel(self, shape: AttentionShape, dtype: torch.dtype) -> AttentionKernel:
        return self._offered.choose(shape, dtype == torch.bfloat16)

    def delta_rule(
        self, heads: Sequence[Tensor], samples: int, documents: Documents | None
    ) -> Tensor:
        _, key, value, *_ = heads
        shape = AttentionShape(key.shape[2], value.shape[2], linear=True)
        if self.kernel(shape, key.dtype) is not FLA:
            return super().delta_rule(heads, samples, documents)
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        packed = {}
        if documents:  # they are one sequence with edges
            chunks = _chunks_of(documents.lengths, key.device)
            samples, packed = 1, {"cu_seqlens": documents.edges, "chunk_indices": chunks}
        inputs = (x.unflatten(0, (samples, -1)) for x in heads)
        mixed: Tensor
        mixed, _ = chunk_gated_delta_rule(
            *inputs, use_qk_l2norm_in_kernel=True, chunk_size=DELTA_CHUNK, **packed
        )
        return mixed.flatten(0, 1)

    def _attend(
        self,
        kernel: AttentionKernel,
        qkv: list[Tensor],
        sinks: Tensor | None,
        samples: int,
        documents: Documents | None,
        window: int | None,
        scale: float | None,
    ) -> Tensor:
        query, key, value = qkv
        # FlashAttention takes these four only through torch's operators for packed sequences.
        is_special = documents or window or key.shape != value.shape or sinks is not None
        # AMD's kernel lays out its log-sums otherwise, and the sinks need those.
        if kernel.is_flash and is_special and not (torch.version.hip and sinks is not None):
            if documents:
                edges, longest = documents.edges, max(documents.lengths)
            else:
                longest = len(query) // samples
                edges = torch.arange(0, len(key) + 1, longest, dtype=torch.int32, device=key.device)
            earlier = window - 1 if window and window < longest else -1  # keys; -1 means all
            mixed: Tensor
            if sinks is None:
                mixed = self._varlen_attention(
                    *qkv, edges, edges, longest, longest, scale=scale, window_size=(earlier, 0)
                )
            else:
                mixed = _FlashWithSinks.apply(*qkv, sinks, edges, longest, earlier, scale)
            return mixed
        return super()._attend(kernel, qkv, sinks, samples, documents, window, scale)

    def _offer_fastest(self, shapes: frozenset[AttentionShape], device: torch.device) -> list[str]:
        """Activate a newer FlashAttention for what cuDNN leaves. Returns any failures."""
        capability, deterministic = major_capability(), torch.are_deterministic_algorithms_enabled()
        tries_cudnn = prefers_cudnn(capability, deterministic)
        cudnn = frozenset(shape for shape in shapes if tries_cudnn and _cudnn_takes(shape, device))
        failures = []
        for version in newer_flash(capability, deterministic, shapes - cudnn):
            self._offered = AttentionKernels(capability, cudnn, version)
            try:
                attention.activate_flash_attention_impl(f"FA{version}")
                for shape in sorted(shapes - cudnn):
                    self._check_values(shape, device)
            except Exception as error:  # any release of that package, under any release of torch
                failures.append(_failure(f"FlashAttention {version}", error))
            else:
                return failures
        if failures and attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
        self._offered = AttentionKernels(capability, cudnn)
        return failures

    def _offer_fla(self, shapes: frozenset[AttentionShape], device: torch.device) -> list[str]:
        if not (shapes and offers_fla(torch.are_deterministic_algorithms_enabled())):
            return []
        check_fla(self._offered.capability)
        self._offered = replace(self._offered, fla=True)
        try:
            for shape in sorted(shapes):
                self._check_values(shape, device)
        except Exception as error:  # any release of that package, under any release of Triton
            self._offered = replace(self._offered, fla=False)
            return [_failure(FLA.name, error)]
        return []

    @torch.enable_grad()
    def _check_values(self, shape: AttentionShape, device: torch.device) -> None:
        """Raise unless the output and gradients of a small case are those of the portable code."""
        draw = partial(torch.randn, _TRIAL_TOKENS, generator=torch.Generator().manual_seed(0))
        queries, values = (1, 2) if shape.linear else (2, 1)
        given = [
            draw(queries, shape.key_dim),
            draw(1, shape.key_dim),
            draw(values, shape.value_dim),
        ]
        given += [draw(2).abs() / -10, draw(2).sigmoid()] if shape.linear else []
        given += [draw()[:2] + 2] if shape.sinks else []
        grad, window = draw(2 * shape.value_dim), _TRIAL_WINDOW if shape.window else None

        def results(attend: PortableAttention, **where: Any) -> list[Tensor]:
            inputs = [x.to(**where, copy=True).requires_grad_() for x in given]
            query, key, value, *others = inputs
            lengths, documents = [3, _TRIAL_TOKENS - 3], None
            if shape.documents:
                documents = Documents.of(lengths, partial(torch.as_tensor, device=key.device))
            if shape.linear:
                log_decay, beta = others
                mixed = attend.delta_rule([*inputs[:3], log_decay.float(), beta], 1, documents)
            else:
                mixed = attend(query, key, value, 1, documents, window, None, *others)
            gradients = torch.autograd.grad(mixed.flatten(1), inputs, grad.to(mixed))
            return [x.detach().float().cpu() for x in (mixed, *gradients)]

        found = results(self, device=device, dtype=torch.bfloat16)
        for own, expected in zip(found, results(PortableAttention()), strict=True):
            if not (own - expected).norm() <= _TRIAL_TOLERANCE * expected.norm():
                raise ValueError("it gives wrong values in a trial")

    @cached_property
    def _varlen_attention(self) -> Callable[..., Any]:
        from torch.nn.attention.varlen import varlen_attn  # slow to import

        # torch 2.11 accepts grouped-query heads by default. Later versions need enable_gqa.
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            return partial(varlen_attn, enable_gqa=True)
        return varlen_attn


class _FlashWithSinks(torch.autograd.Function):
    """A sink only enlarges the softmax's sum. So the kernel's output is scaled down afterwards.

    Its backward pass is right if it gets that output and the larger sum. Autograd cannot do this,
    because it takes no gradient for the kernel's log-sums, and says nothing.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *qkv, sinks, edges, longest, earlier, scale = inputs
        ctx.settings = edges, edges, longest, longest, 0.0, earlier < 0
        ctx.options = {"scale": scale, "window_size_left": earlier, "window_size_right": 0}
        kernel = torch.ops.aten._flash_attention_forward
        mixed, log_sums, *ctx.unused_state, _ = kernel(*qkv, *ctx.settings, False, **ctx.options)
        with_sinks = log_sums.logaddexp(sinks.float()[:, None])  # [heads, tokens]
        output: Tensor = mixed.mul_((log_sums - with_sinks).exp_().T[:, :, None])
        ctx.save_for_backward(*qkv, output, with_sinks, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, output, log_sums, sinks = ctx.saved_tensors
        along = (grad * output).sum(2, dtype=torch.float32).T
        sinks_grad = -((sinks.float()[:, None] - log_sums).exp_() * along).sum(1)
        tensors = grad.contiguous(), *qkv, output, log_sums
        kernel = torch.ops.aten._flash_attention_backward
        grads = kernel(*tensors, *ctx.settings, *ctx.unused_state, **ctx.options)
        return *grads, sinks_grad, None, None, None, None


def _chunks_of(lengths: list[int], device: torch.device) -> Tensor:
    """Each chunk's document, and its number in it. Left to fla, this makes the host wait."""
    counts = (math.ceil(length / DELTA_CHUNK) for length in lengths)
    pairs = [(document, n) for document, count in enumerate(counts) for n in range(count)]
    on_host = torch.tensor(pairs, dtype=torch.int32, pin_memory=device.type != "cpu")
    return on_host.to(device, non_blocking=True)


def _failure(package: str, error: Exception) -> str:
    cause = str(error).partition("\n")[0] or type(error).__name__
    return f"{package} is installed, but fails: {cause}"


@torch.enable_grad()
def _cudnn_takes(shape: AttentionShape, device: torch.device) -> bool:
    """Whether torch would train this shape on cuDNN."""
    if not shape.is_plain or (torch.backends.cudnn.version() or 0) <= _CUDNN_PREFERRED_AFTER:
        return False
    query, key, value = (
        torch.empty(1, 1, 128, width, dtype=torch.bfloat16, device=device, requires_grad=True)
        for width in (shape.key_dim, *shape.widths)
    )
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, False)
    return torch.backends.cuda.can_use_cudnn_attention(call)
