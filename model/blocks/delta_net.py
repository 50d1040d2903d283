"""Gated DeltaNet, the linear attention of Qwen3.5: a short convolution, then the delta rule."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from model.attention_kernels import FLA, AttentionShape
from model.blocks.attention import check_heads_divide
from model.blocks.costs import Effort, Footprint, Load, Workload, elementwise, head_exchanges
from model.blocks.norm import Norm
from model.blocks.part import Narrowest, Part, Table
from model.blocks.projection import Projection
from model.blocks.sublayer import Shortcuts, Sublayer
from model.parameters import ParameterSpec, Spread
from model.tiles import DELTA_CHUNK, DELTA_SPAN

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from model.microbatch import Microbatch


@dataclass(frozen=True)
class Reach:
    """The table that keeps a convolution inside a document: which earlier tokens a token has."""

    taps: int

    def build(self, positions: Tensor) -> Tensor:
        return positions[:, None] > positions.new_tensor(range(self.taps - 1))

    def bytes(self, work: Workload) -> int:
        return work.cp * work.whole(self.taps - 1)


@dataclass(frozen=True)
class DeltaNet(Sublayer):
    """tp and cp split the key heads, each with the group of value heads that share it.

    So the rows of each parameter go key head by key head: its query, its key, then its values.
    """

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    fused: bool = False  # two input matrices, as in Qwen3-Next, in the place of four

    context_parallel: ClassVar = True

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def qkv_widths(self) -> list[int]:
        """Those of one key head."""
        return [self.key_dim, self.key_dim, self.group * self.value_dim]

    @property
    def _inputs(self) -> dict[str, list[int]]:
        """Each input matrix, with the widths that a key head has in it."""
        qkv, z, gate = sum(self.qkv_widths), self.qkv_widths[2], self.group
        if self.fused:
            return {"in_proj_qkvz": [qkv, z], "in_proj_ba": [gate, gate]}
        return {"in_proj_qkv": [qkv], "in_proj_z": [z], "in_proj_b": [gate], "in_proj_a": [gate]}

    def shape(self, seq_len: int, documents: bool) -> AttentionShape:
        return AttentionShape(self.key_dim, self.value_dim, documents, linear=True)

    def parts(self) -> dict[str, Part]:
        inputs = {name: self.key_heads * sum(widths) for name, widths in self._inputs.items()}
        qkv = tuple(self.qkv_widths)
        each = {"in_proj_qkv": qkv, "in_proj_qkvz": (*qkv, qkv[2]), "in_proj_ba": (self.group,) * 2}
        return {
            "in_proj": Projection(self.hidden, inputs, "column", interleaves=each),
            "norm": self._norm,
            "out_proj": Projection(self.value_heads * self.value_dim, self.hidden, "row"),
        }

    def parameters(self, path: str) -> list[ParameterSpec]:
        by_heads, heads = Spread(tp_dim=0), (self.value_heads,)
        taps = self.key_heads * sum(self.qkv_widths), 1, self.taps
        specs = [
            *super().parameters(path),
            ParameterSpec(f"{path}.conv1d.weight", taps, "fan_in", f"{path}.taps", by_heads),
            ParameterSpec(f"{path}.A_log", heads, _log_rates, f"{path}.A_log", by_heads),
            ParameterSpec(f"{path}.dt_bias", heads, _step_biases, f"{path}.dt_bias", by_heads),
        ]
        in_fp32 = f"{path}.A_log", f"{path}.norm.weight"
        return [replace(spec, published_in_fp32=spec.name in in_fp32) for spec in specs]

    def forward_with(self, own: Any, x: Tensor, batch: Microbatch, shortcuts: Shortcuts) -> Tensor:
        from torch.nn.functional import softplus

        from model.ops.attention import own_heads, split_by_heads, split_by_tokens
        from model.ops.elementwise import convolved, gated

        cp, kernels = own.context.cp, own.context.kernels
        heads = self.key_heads // own.context.tp.size
        qkv, z, b, a = _by_head(own.in_proj(x, shortcuts.remake), heads, *self._inputs.values())
        if cp.size > 1:  # trade a share of the tokens for a share of the heads
            heads, widths = heads // cp.size, [[each.shape[2]] for each in (qkv, b, a)]
            qkv, b, a = _by_head(split_by_heads([qkv, b, a], cp), heads, *widths)
            z = z.contiguous()  # or backward would keep all that was projected

        taps, log_rate, step_bias = (own_heads(p, cp) for p in (own.taps, own.A_log, own.dt_bias))
        qkv = convolved(
            qkv, taps.view(heads, -1, self.taps), batch.table(Reach(self.taps)), kernels
        )
        query, key, value = qkv.split_with_sizes(self.qkv_widths, 2)
        log_decay = -log_rate.float().exp() * softplus(a.flatten(1).float() + step_bias)
        inputs = (
            query.contiguous(),
            key.contiguous(),
            value.contiguous().view(len(qkv), -1, self.value_dim),
        )
        del qkv, query, key, value
        gates = log_decay, b.flatten(1).sigmoid()
        mixed = kernels.attention.delta_rule([*inputs, *gates], batch.samples, batch.documents)

        normed = own.norm(split_by_tokens(mixed.flatten(1), cp).unflatten(1, (-1, self.value_dim)))
        opened = gated(normed.view(z.shape), z, "silu", kernels)
        output: Tensor = own.out_proj(opened.flatten(1), residual=shortcuts.residual)
        return output

    def tables(self) -> list[Table]:
        return [Reach(self.taps)]

    def check_degrees(self, work: Workload) -> None:
        check_heads_divide(self.key_heads, work, "options.linear_num_key_heads")

    def shrinkable(self) -> dict[str, Narrowest]:
        keys = ["options.linear_key_head_dim", "options.linear_value_head_dim"]
        return dict.fromkeys(keys, Narrowest(16))

    def flops(self, seq_len: int) -> float:
        """A token reads a state twice and writes it once."""
        return super().flops(seq_len) + 6 * self.value_heads * self.key_dim * self.value_dim

    def effort(self, work: Workload) -> Effort:
        qkv, values = self._qkv_bytes(work), work.split(self.value_heads * self.value_dim)
        around = elementwise(20 * qkv + 4 * values, 44 * qkv + 10 * values)
        if work.compiled:  # the convolution's taps fuse further than most kernels do
            around = elementwise(8 * qkv + 6 * values, 14 * qkv + 10 * values)
        exchanges = head_exchanges(qkv + values, work)
        return super().effort(work) + around + self._rule_effort(work) + exchanges

    def footprint(self, work: Workload) -> Footprint:
        hidden, gathered = work.between(self.hidden), work.gathered(self.hidden)
        qkv, values = self._qkv_bytes(work), work.split(self.value_heads * self.value_dim)
        scalars = self._norm.scale_bytes(work)
        keeps_input = work.recompute != "selective" and work.saves_input_of("in_proj")
        # Before and after the convolution; z, and the outputs before the norm and the gate.
        saved = hidden * keeps_input + 2 * qkv + 3 * values + 6 * scalars
        saved += values * work.saves_input_of("out_proj")
        states = 4 * self.value_heads * self.key_dim * self.value_dim // (work.tp * work.cp)
        if self._uses_fla(work):
            saved += scalars * DELTA_CHUNK * work.element // 4  # each chunk's inverse
            chunks = work.samples * math.ceil(work.seq_len / DELTA_CHUNK)
            forward, backward = 3 * values + chunks * states // 2, 9 * values + chunks * states
        else:
            chunk, heads = min(DELTA_CHUNK, work.seq_len), self.value_heads // (work.tp * work.cp)
            chunks = work.samples * math.ceil(work.seq_len / chunk)
            saved += chunks * 4 * heads * chunk**2
            saved += work.samples * math.ceil(work.seq_len / DELTA_SPAN) * states
            at_once = work.samples * math.ceil(min(work.seq_len, DELTA_SPAN) / chunk)
            span = at_once * (4 * chunk * heads * self._span_elements(chunk) + states)
            forward, backward = span, 2 * span
        # The gate's tensors are made after the rule's forward pass, and freed before its backward.
        in_fp32 = qkv * 4 // work.element
        convolving = qkv + in_fp32 if work.compiled else 3 * in_fp32 + (in_fp32 > qkv) * qkv
        forward = max(forward - 2 * values, qkv, gathered)
        backward = max(max(backward + qkv, convolving) - values, 3 * values)
        split = backward + values + (gathered + hidden if gathered else 0)
        return Footprint(saved, self.deferred_bytes(work), forward, hidden + backward, split)

    @property
    def _norm(self) -> Norm:
        return Norm(self.value_dim, self.eps, heads=self.value_heads)

    def _qkv_bytes(self, work: Workload) -> int:
        return work.split(self.key_heads * sum(self.qkv_widths))

    def _uses_fla(self, work: Workload) -> bool:
        return work.attention_kernel(self.shape(work.seq_len, work.mask_documents)) is FLA

    def _span_elements(self, seq_len: int) -> int:
        """What the portable rule's forward pass holds for a token and a value head."""
        chunk = min(DELTA_CHUNK, seq_len)
        shared = 2 * (chunk + self.key_dim) // self.group
        return shared + 2 * chunk + 2 * self.key_dim + 3 * self.value_dim

    def _rule_effort(self, work: Workload) -> Effort:
        """Backward computes the forward pass again, as flash-linear-attention's does."""
        heads = work.tokens * self.value_heads / work.tp
        within_chunks = 2 * DELTA_CHUNK * (3 * self.key_dim + 2 * self.value_dim)
        flops = heads * (6 * self.key_dim * self.value_dim + within_chunks)
        if self._uses_fla(work):  # its kernels are bound by memory, and pass the states through it
            states = 4 * heads * self.key_dim * self.value_dim / DELTA_CHUNK
            moved = 16 * heads * (self.key_dim + self.value_dim) + states
            forward = Load(attention=flops, elementwise=2 * moved, operations=6)
        else:  # a Python loop over the chunks, so a GPU mostly waits for the host
            moved = 24 * heads * self._span_elements(work.seq_len)
            steps = work.seq_len / DELTA_CHUNK + 8 * math.ceil(work.seq_len / DELTA_SPAN)
            slowdown = 1.5 if work.device == "cpu" or work.element == 4 else 8  # it is all in fp32
            moved *= 1 + work.compiled  # it is never compiled, so undo the planner's halving
            forward = Load(attention=slowdown * flops, elementwise=moved, operations=steps)
        return Effort(forward, forward + forward + forward)


def _by_head(joined: Tensor, heads: int, *matrices: list[int]) -> list[Tensor]:
    """Views [tokens, heads, width] of matrices' outputs, in which a head has these widths."""
    outputs = joined.split_with_sizes([heads * sum(widths) for widths in matrices], 1)
    by_head = [output.unflatten(1, (heads, -1)) for output in outputs]
    return [
        part
        for own, widths in zip(by_head, matrices, strict=True)
        for part in (own.split_with_sizes(widths, 2) if len(widths) > 1 else [own])
    ]


def _log_rates(shape: tuple[int, ...], generator: Generator) -> Tensor:
    """This and the next are Mamba-2's start, with which heads remember 1 to 1,000 tokens."""
    import torch

    return torch.empty(shape).uniform_(1, 16, generator=generator).log()


def _step_biases(shape: tuple[int, ...], generator: Generator) -> Tensor:
    import torch

    steps = torch.empty(shape).uniform_(math.log(1e-3), math.log(0.1), generator=generator).exp()
    return steps.expm1().log()  # which softplus undoes
