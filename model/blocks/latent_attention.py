"""DeepSeek's multi-head latent attention: queries, keys and values come from narrow latents."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from model.attention_kernels import AttentionKernel, AttentionShape
from model.blocks.attention import Rotary, check_heads_divide
from model.blocks.costs import Effort, Footprint, Load, Workload, elementwise, head_exchanges
from model.blocks.norm import Norm
from model.blocks.part import Narrowest, Part, Table
from model.blocks.projection import Projection
from model.blocks.sublayer import Shortcuts, Sublayer

if TYPE_CHECKING:
    from torch import Tensor

    from model.microbatch import Microbatch
    from model.ops.context import Context

_LATENT_EPS = 1e-6  # fixed, whatever model.norm_eps is


@dataclass(frozen=True)
class LatentAttention(Sublayer):
    """A query or key has a plain part and a RoPE part. All heads share the key's RoPE part.

    tp splits the heads. The latents are split over tp only by sequence parallelism.
    """

    hidden: int
    heads: int
    query_rank: int | None  # None: queries come straight from the input
    kv_rank: int
    plain_dim: int
    rotary: Rotary
    value_dim: int
    scale: float
    interleaved: bool = True  # RoPE rotates adjacent elements, instead of the two halves
    bias: bool = False

    context_parallel: ClassVar = True

    @property
    def key_dim(self) -> int:
        return self.plain_dim + self.rotary.head_dim

    def shape(self, seq_len: int, documents: bool) -> AttentionShape:
        return AttentionShape(self.key_dim, self.value_dim, documents)

    def parts(self) -> dict[str, Part]:
        latents = {"kv_a_proj_with_mqa": self.kv_rank + self.rotary.head_dim}
        norm = Norm(self.kv_rank, _LATENT_EPS)
        queries = Projection(self.query_rank or self.hidden, self.heads * self.key_dim, "column")
        query_parts: dict[str, Part] = {"q_proj": queries}
        if self.query_rank:
            latents["q_a_proj"] = self.query_rank
            query_norm = replace(norm, width=self.query_rank)
            query_parts = {"q_a_layernorm": query_norm, "q_b_proj": queries}
        keys_and_values = self.heads * (self.plain_dim + self.value_dim)
        return {
            "latent_proj": Projection(self.hidden, latents, None, self.bias),
            **query_parts,
            "kv_a_layernorm": norm,
            "kv_b_proj": Projection(self.kv_rank, keys_and_values, "column"),
            "o_proj": Projection(self.heads * self.value_dim, self.hidden, "row", self.bias),
        }

    def forward_with(self, own: Any, x: Tensor, batch: Microbatch, shortcuts: Shortcuts) -> Tensor:
        widths = [self.kv_rank, self.rotary.head_dim, self.query_rank or 0]
        kv_latent, shared_key, query_latent = own.latent_proj(x, shortcuts.remake).split(widths, 1)
        if self.query_rank:
            query = own.q_b_proj(own.q_a_layernorm(query_latent.contiguous()))
        else:
            query = own.q_proj(x, shortcuts.remake)
        kv = own.kv_b_proj(own.kv_a_layernorm(kv_latent.contiguous()))
        mixed = self._attend(query, kv, shared_key, batch, own.context)
        output: Tensor = own.o_proj(mixed, residual=shortcuts.residual)
        return output

    def _attend(
        self, query: Tensor, kv: Tensor, shared_key: Tensor, batch: Microbatch, context: Context
    ) -> Tensor:
        """All are [tokens, heads side by side]. Sequence parallelism still splits `shared_key`."""
        from model.ops.attention import split_by_heads, split_by_tokens
        from model.ops.groups import all_tokens
        from model.ops.rope import with_rotated

        heads, table, cp = self.heads // context.tp.size, batch.table(self.rotary), context.cp
        shared_key = all_tokens(shared_key, context.tp)
        if cp.size > 1:  # trade a share of the tokens for a share of the heads
            kinds = [*(x.unflatten(1, (heads, -1)) for x in (query, kv)), shared_key[:, None]]
            widths = [query.shape[1] // cp.size, kv.shape[1] // cp.size, shared_key.shape[1]]
            query, kv, shared_key = split_by_heads(kinds, cp).split_with_sizes(widths, 1)
            heads //= cp.size
        query, kv = (x.unflatten(1, (heads, -1)) for x in (query, kv))
        plain_query, rotary_query = query.split_with_sizes([self.plain_dim, self.rotary.width], 2)
        plain_key, value = kv.split_with_sizes([self.plain_dim, self.value_dim], 2)
        query = with_rotated(plain_query, rotary_query, table, self.interleaved)
        key = with_rotated(plain_key, shared_key[:, None], table, self.interleaved)
        value = value.contiguous()  # or backward would keep all of `kv`
        mixed = context.kernels.attention(
            query, key, value, batch.samples, batch.documents, scale=self.scale
        )
        return split_by_tokens(mixed, cp)

    def tables(self) -> list[Table]:
        return [self.rotary]

    def check_degrees(self, work: Workload) -> None:
        check_heads_divide(self.heads, work)

    def shrinkable(self) -> dict[str, Narrowest]:
        ranks = dict.fromkeys(["options.q_lora_rank", "options.kv_lora_rank"], Narrowest(16))
        heads = ["head_dim", "options.qk_rope_head_dim", "options.v_head_dim"]
        return ranks | dict.fromkeys(heads, Narrowest(4, multiple=2))

    def flops(self, seq_len: int) -> float:
        return super().flops(seq_len) + seq_len * self.heads * (self.key_dim + self.value_dim)

    def effort(self, work: Workload) -> Effort:
        key_dim, value_dim = self._kernel_widths(work)
        flops = work.tokens * work.seq_len * self.heads * (key_dim + value_dim) / work.tp
        flops /= self._kernel(work).speed
        scores = Effort(Load(attention=flops), Load(attention=2.2 * flops))
        heads = work.split(self.heads * key_dim)
        moved = work.split(self.heads * (self.key_dim + self.plain_dim + 2 * self.value_dim))
        exchanges = head_exchanges(moved + work.cp * work.whole(self.rotary.head_dim), work)
        return super().effort(work) + scores + elementwise(10 * heads, 10 * heads) + exchanges

    def footprint(self, work: Workload) -> Footprint:
        hidden, gathered = work.between(self.hidden), work.gathered(self.hidden)
        keys, padded = (work.split(self.heads * width) for width in self._kernel_widths(work))
        values = work.split(self.heads * self.value_dim)
        latents = 2 * work.between(self.kv_rank + (self.query_rank or 0))  # before and after norms
        scalars = 4 * work.tokens * self.heads // work.tp
        outputs = padded + values * (values < padded or work.cp > 1)
        if work.mask_documents and not self._kernel(work).is_flash:
            outputs += padded  # each document's output is kept besides the concatenation
        inputs = hidden * (work.recompute != "selective") + latents
        saved = inputs + 2 * keys + padded + outputs + scalars
        projected = work.split(self.heads * (self.key_dim + self.plain_dim + self.value_dim))
        # A GPU's backward keeps the queries' gradient in fp32.
        backward = (4 if work.device != "cpu" else 2) * keys + 2 * padded
        backward -= values * (values < padded)
        forward = max(projected, gathered)
        split = backward + values + gathered
        return Footprint(saved, self.deferred_bytes(work), forward, hidden + backward, split)

    def _kernel(self, work: Workload) -> AttentionKernel:
        return work.attention_kernel(self.shape(work.seq_len, work.mask_documents))

    def _kernel_widths(self, work: Workload) -> tuple[int, int]:
        """The widths of keys and of values, with the padding that the kernel needs."""
        widths = self.key_dim, self.value_dim
        return (max(widths), max(widths)) if self._kernel(work).needs_equal_widths else widths
