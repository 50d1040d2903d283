"""Causal grouped-query attention with RoPE, over whole samples, windows or packed documents."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from conf.schema import RopeConfig
from model.attention_kernels import AttentionKernel, AttentionShape
from model.blocks.costs import Effort, Footprint, Load, Workload, elementwise, head_exchanges
from model.blocks.norm import Norm
from model.blocks.part import Narrowest, Part, Table, check_divides, divisors
from model.blocks.projection import Projection
from model.blocks.sublayer import Shortcuts, Sublayer
from model.parameters import ParameterSpec, Spread, share
from model.tiles import SINK_COLUMNS, heads_of_a_rank, window_band
from support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from model.microbatch import Microbatch


@dataclass(frozen=True)
class Rotary:
    """The spec of a RoPE table."""

    head_dim: int
    rope: RopeConfig = field(hash=False)
    share: float = 1.0  # the leading fraction of each head that RoPE rotates
    turning: float = 1.0  # the share of those pairs whose frequency is not zero, as in Gemma 4

    @property
    def width(self) -> int:
        return int(self.head_dim * self.share)

    def build(self, positions: Tensor) -> Tensor:
        from model.ops.rope import rotation_table

        return rotation_table(self.rope, self.width, positions, self.turning)

    def bytes(self, work: Workload) -> int:
        return work.cp * work.whole(2 * self.width)


@dataclass(frozen=True)
class Attention(Sublayer):
    hidden: int
    heads: int
    kv_heads: int
    rotary: Rotary
    window: int | None = None  # how many tokens each token attends to, itself included
    scale: float | None = None  # multiplies the scores; None means 1 / sqrt(head_dim)
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: Norm | None = None  # on each query and key
    value_norm: bool = False  # values are normed too, without a weight
    keys_are_values: bool = False  # one projection gives both, before their norms
    gated: bool = False  # `q_proj` also gives each head a gate for its output
    sinks: bool = False  # each head's softmax has one more logit, which trains
    head_dim_key: str = field(default="head_dim", compare=False)  # the `model` key that sets it

    context_parallel: ClassVar = True

    @property
    def head_dim(self) -> int:
        return self.rotary.head_dim

    def shape(self, seq_len: int, documents: bool) -> AttentionShape:
        has_window = bool(self.window and self.window < seq_len)
        return AttentionShape(self.head_dim, self.head_dim, documents, has_window, self.sinks)

    def parts(self) -> dict[str, Part]:
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv = {"q_proj": query * (1 + self.gated), "k_proj": key}
        qkv |= {} if self.keys_are_values else {"v_proj": key}
        with_gate = {"q_proj": (self.head_dim,) * 2} if self.gated else {}
        first = Projection(self.hidden, qkv, "column", self.qkv_bias, interleaves=with_gate)
        parts: dict[str, Part] = {"qkv_proj": first}
        if self.head_norm:
            parts["q_norm"] = replace(self.head_norm, heads=self.heads)
            parts["k_norm"] = replace(self.head_norm, heads=self.kv_heads)
        return parts | {"o_proj": Projection(query, self.hidden, "row", self.output_bias)}

    def parameters(self, path: str) -> list[ParameterSpec]:
        name = f"{path}.sinks"
        sinks = ParameterSpec(name, (self.heads,), "zeros", name, Spread(tp_dim=0))
        return [*super().parameters(path), *([sinks] if self.sinks else [])]

    def forward_with(self, own: Any, x: Tensor, batch: Microbatch, shortcuts: Shortcuts) -> Tensor:
        from model.ops.attention import own_heads, split_by_heads, split_by_tokens
        from model.ops.elementwise import gated
        from model.ops.rope import rotate_heads

        tp, cp, kernels = own.context.tp.size, own.context.cp, own.context.kernels
        counts = [self.heads // tp, *[heads_of_a_rank(self.kv_heads, tp)] * 2]
        qkv, gate = own.qkv_proj(x, shortcuts.remake), None
        if self.head_norm or self.gated or self.keys_are_values or tp > self.kv_heads:
            qkv, gate = self._finish_heads(own, qkv)
        # Now it is [tokens, query, key and value heads side by side].
        if cp.size > 1:  # trade a share of the tokens for a share of the heads
            qkv = split_by_heads(qkv.unflatten(1, (-1, self.head_dim)).split(counts, 1), cp)
            counts = [heads_of_a_rank(count, cp.size) for count in counts]
        # Queries, keys and values as [tokens, heads, head_dim].
        heads = rotate_heads(qkv, counts, partial(batch.table, self.rotary), kernels)
        sinks = own_heads(own.sinks, cp) if self.sinks else None
        mixed = kernels.attention(
            *heads, batch.samples, batch.documents, self.window, self.scale, sinks
        )
        mixed = split_by_tokens(mixed, cp)
        if gate is not None:
            mixed = gated(mixed.view(gate.shape), gate, "sigmoid", kernels).flatten(1)
        output: Tensor = own.o_proj(mixed, residual=shortcuts.residual)
        return output

    def _finish_heads(self, own: Any, projected: Tensor) -> tuple[Tensor, Tensor | None]:
        """Whole and normed heads side by side, and the gates as [tokens, heads, head_dim]."""
        import torch

        from model.ops.attention import own_whole_head

        tp, width, gate = own.context.tp, self.head_dim, None
        columns = [len(share(self.kv_heads * width, tp.rank, tp.size))] * (2 - self.keys_are_values)
        query, *kv = projected.split_with_sizes([projected.shape[1] - sum(columns), *columns], 1)
        if tp.size > self.kv_heads:
            kv = list(own_whole_head(kv, self.kv_heads, width, tp).unbind(1))
        query = query.unflatten(1, (self.heads // tp.size, -1))
        key, value = (each.unflatten(1, (-1, width)) for each in (kv[0], kv[-1]))
        if self.gated:
            query, gate = query.chunk(2, dim=2)
        if self.head_norm:
            query, key = own.q_norm(query), own.k_norm(key)
            if self.value_norm:
                value = torch.rms_norm(value, (width,), eps=self.head_norm.eps)
        return torch.cat([query, key, value], dim=1).flatten(1), gate

    def tables(self) -> list[Table]:
        return [self.rotary]

    def check_degrees(self, work: Workload) -> None:
        degrees = [n for n in divisors(self.heads) if not (n % self.kv_heads and self.kv_heads % n)]
        if work.tp not in degrees:
            raise UserError(
                f"parallel.tp={work.tp} cannot split model.num_heads={self.heads} with "
                f"{self.kv_heads} key and value head(s)\n"
                f"Set parallel.tp to one of {', '.join(map(str, degrees))}."
            )
        check_heads_divide(self.heads, work)

    def shrinkable(self) -> dict[str, Narrowest]:
        window = {"sliding_window": Narrowest(4)} if self.window else {}
        pairs = Fraction(self.rotary.width, 2 * self.head_dim)  # must stay a whole number
        return {self.head_dim_key: Narrowest(4, multiple=pairs.denominator), **window}

    def flops(self, seq_len: int) -> float:
        return super().flops(seq_len) + self._score_flops(seq_len)

    def effort(self, work: Workload) -> Effort:
        flops = work.tokens * self._score_flops(work.seq_len) / work.tp / self._kernel(work).speed
        scores = Effort(Load(attention=flops), Load(attention=2.2 * flops))
        query, qkv = work.split(self.heads * self.head_dim), self._qkv_bytes(work)
        exchanges = head_exchanges(qkv + query, work)
        effort = super().effort(work) + scores + elementwise(6 * qkv, 7 * qkv) + exchanges
        if self.gated or self.sinks:
            effort += elementwise(5 * query, 9 * query)
        if work.tp > self.kv_heads:
            sums = Load(operations=1, tp_sums=2 * self.kv_heads * self.head_dim / self.hidden)
            effort += Effort(sums, sums)
        return effort

    def footprint(self, work: Workload) -> Footprint:
        hidden, gathered = work.between(self.hidden), work.gathered(self.hidden)
        query, qkv = work.split(self.heads * self.head_dim), self._qkv_bytes(work)
        head_scalars = 4 * work.tokens * self.heads // work.tp
        keeps_input = work.recompute != "selective" and work.saves_input_of("qkv_proj")
        saved = qkv + query + head_scalars + hidden * keeps_input
        keys, kernel = work.split(self.kv_heads * self.head_dim), self._kernel(work)
        if self.head_norm:  # all that was projected
            saved += query + (2 - self.keys_are_values) * keys + 2 * head_scalars
        if self.gated:
            saved += query + query * work.saves_input_of("o_proj")
        elif work.cp > 1 and work.saves_input_of("o_proj"):
            saved += query  # the output, before and after its exchange
        if kernel.repeats_keys and self.kv_heads < self.heads:
            saved += 2 * query  # keys and values, repeated for each query head
        if not kernel.is_flash:  # documents and windows go piece by piece
            window = self.window if self.window and self.window < work.seq_len else 0
            if work.mask_documents or window or self.sinks:
                saved += query  # the pieces that are concatenated
            band = window_band(window)
            if self.sinks:  # wider copies, and in a window each band's own keys and mask
                kv, seen = qkv - query, min(band + window, (band + work.seq_len) / 2)
                copies = 2 * query + kv * (seen / band if window else 1)
                saved += int(copies * (1 + SINK_COLUMNS / self.head_dim)) - qkv - query
                saved += int(bool(window) * work.seq_len * seen * work.element)
            elif window:
                saved += band * (band + window) * work.element  # the mask
        # A GPU's backward keeps the queries' gradient in fp32, and repeats heads.
        backward = max(5 * query * (work.device != "cpu") + qkv, 2 * qkv)
        split = backward + (gathered + hidden if gathered else 0)
        return Footprint(saved, self.deferred_bytes(work), qkv + gathered, hidden + backward, split)

    def _kernel(self, work: Workload) -> AttentionKernel:
        return work.attention_kernel(self.shape(work.seq_len, work.mask_documents))

    def _qkv_bytes(self, work: Workload) -> int:
        """The bytes of queries, keys and values, including the heads that cp repeats."""
        kv_heads = work.cp * heads_of_a_rank(self.kv_heads, work.tp * work.cp)
        return work.whole((self.heads // work.tp + 2 * kv_heads) * self.head_dim)

    def _score_flops(self, seq_len: int) -> float:
        """Two products over the keys that a token sees on average."""
        window = min(self.window or seq_len, seq_len)
        return 4 * (window - window**2 / (2 * seq_len)) * self.heads * self.head_dim


def check_heads_divide(heads: int, work: Workload, key: str = "num_heads") -> None:
    """tp splits the heads, and cp those of each tp rank."""
    own, named = heads // work.tp, f"model.{key}={heads}"
    check_divides("tp", work.tp, heads, named)
    if work.tp > 1:
        named = f"the {own} head(s) that parallel.tp={work.tp} leaves a rank of {named}"
    check_divides("cp", work.cp, own, named)
