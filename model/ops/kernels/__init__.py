"""The blocks' arithmetic, forward and backward, as plain functions of tensors.

`train.compile` compiles the elementwise ones. Matrix products, attention and collectives stay
outside, so a compiled block splits its backward like any other.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from model.ops import nf4
from model.ops.attention import PortableAttention
from model.ops.kernels import eager, fused, routing
from model.ops.kernels.products import Products

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_STATIC_ROWS = 4  # enough for the tokens and the matrices of one width, all of which fp8 casts
# All layers share a kernel, which is compiled once for each kind of argument. torch raises an error
# at the ninth kind, and a model with several sorts of norm can have more.
_MOST_VARIANTS = 256
_VECTOR_BITS = {"AVX512": 512, "AVX2": 256, "SVE256": 256}


class Kernels(Products):
    """These run on any device. parallel/device/ has a subclass with CUDA's own."""

    native_norm = False  # whether torch's rms_norm is one kernel, and so quicker than ours

    def __init__(self, compiled: bool = False) -> None:
        options = self.compiler_options()
        if torch.are_deterministic_algorithms_enabled():
            # torch sets this for the calling thread alone, and DualPipeV compiles on another.
            options["deterministic"] = True

        def kernel(
            plain: Callable[Arguments, Result],
            formula: Callable[Arguments, Result] | None = None,
            rows_vary: bool = False,  # with the data, and not only with the settings
            **own_options: bool,
        ) -> Callable[Arguments, Result]:
            if not compiled:
                return plain
            run: Callable[..., Result] = _Compiled(
                formula or plain, options | own_options, 0 if rows_vary else _STATIC_ROWS
            )
            return run

        self.compiled = compiled
        self.attention = PortableAttention()
        self.rms_norm = kernel(eager.rms_norm)
        self.rms_norm_backward = kernel(eager.rms_norm_backward)
        self.rotate = kernel(eager.rotate, fused.rotate)
        self.rotate_backward = kernel(eager.rotate_backward, fused.rotate_backward)
        self.glu = kernel(eager.glu)
        self.glu_backward = kernel(eager.glu_backward, fused.glu_backward)
        self.scaled_glu = kernel(eager.scaled_glu, rows_vary=True)
        self.scaled_glu_backward = kernel(
            eager.scaled_glu_backward, fused.scaled_glu_backward, rows_vary=True
        )
        self.clamped_glu = kernel(eager.clamped_glu, rows_vary=True)
        self.clamped_glu_backward = kernel(eager.clamped_glu_backward, rows_vary=True)
        self.gate, self.gate_backward = kernel(eager.gate), kernel(eager.gate_backward)
        self.convolve = kernel(eager.convolve, fused.convolve)
        self.convolve_backward = kernel(eager.convolve_backward, fused.convolve_backward)
        self.exponentiate = kernel(eager.exponentiate, fused.exponentiate, rows_vary=True)
        self.logit_gradient = kernel(eager.logit_gradient, fused.logit_gradient, rows_vary=True)
        self.log_sums = kernel(eager.log_sums, rows_vary=True)
        self.divergence = kernel(eager.divergence, rows_vary=True)
        self.rows_to_fp8 = kernel(eager.rows_to_fp8, fused.rows_to_fp8)
        self.columns_to_fp8 = kernel(eager.columns_to_fp8, fused.columns_to_fp8)
        self.add_scaled = kernel(eager.add_scaled, fused.add_scaled)
        # An online softmax saves a launch, but older versions of torch warn of it on short rows.
        online = torch.__version__ >= "2.13"
        self.choose_experts = kernel(routing.choose_experts, online_softmax=online)
        self.routing_weights = kernel(routing.routing_weights, online_softmax=online)
        self.sum_by_sample = kernel(routing.sum_by_sample, online_softmax=online)
        self.router_backward = kernel(routing.router_backward, online_softmax=online)
        self.mark_choices = kernel(routing.mark_choices)
        self.place_choices = kernel(routing.place_choices)
        self.count_choices = kernel(routing.count_choices)
        self.next_stops = kernel(routing.next_stops, rows_vary=True)
        self.collect_rows = kernel(eager.collect_rows, fused.collect_rows, rows_vary=True)
        self.add_used_groups = kernel(eager.add_used_groups, fused.add_used_groups)
        self._dequantize = kernel(nf4.dequantize, nf4.dequantize_fused)
        self._nf4_pairs = cache(nf4.pair_table)

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        return self._dequantize(packed, self._nf4_pairs(packed.device), dtype)

    def compiler_options(self) -> dict[str, Any]:
        # Stating the vector width puts it in the key of Inductor's cache. Otherwise a CPU may reuse
        # loops that were written for another width, and get wrong values without an error.
        return {"cpp.simdlen": _VECTOR_BITS.get(torch.backends.cpu.get_cpu_capability())}


class _Compiled:
    """A kernel that is compiled for fixed widths. Only its rows may become symbolic.

    Left alone, torch makes each size symbolic that it has seen change, and such code is slower.
    For each set of widths, the first `static_rows` numbers of rows get code of their own, and all
    others share one variant.
    """

    def __init__(
        self, formula: Callable[..., Any], options: dict[str, Any], static_rows: int
    ) -> None:
        compiled = torch.compile(formula, fullgraph=True, dynamic=False, options=options)
        self._run = torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(compiled)
        self._static_rows = static_rows
        self._seen: dict[tuple[torch.Size, ...], set[tuple[int, ...]]] = defaultdict(set)

    @torch.no_grad()
    def __call__(self, *given: Any, **constants: Any) -> Any:
        # Detached, or the compiler would also specialize on the buffers that they are views of.
        arguments = [each.detach() if isinstance(each, Tensor) else each for each in given]
        tensors = [each for each in arguments if isinstance(each, Tensor) and each.dim()]
        shapes = [each.shape for each in tensors]
        seen = self._seen[tuple(shape[1:] for shape in shapes)]
        rows = tuple(shape[0] for shape in shapes)
        if len(seen) < self._static_rows:
            seen.add(rows)
        elif rows not in seen:
            for each in tensors:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return self._run(*arguments, **constants)
