"""The `m` block: one depth of DeepSeek-V3's multi-token prediction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from model.blocks.costs import Footprint, Workload
from model.blocks.decoder import DecoderLayer
from model.blocks.norm import Norm
from model.blocks.part import Part
from model.blocks.projection import Projection
from model.blocks.vocabulary import Lookup

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class MultiTokenLayer(Part):
    embedding: Lookup
    layer: DecoderLayer
    depth: int
    # If set, each depth starts from the previous depth's normed state and has its own output norm,
    # as in DeepSeek's and GLM's published models. Otherwise all depths share the norm of `L`.
    final_norm: Norm | None = None

    def parts(self) -> dict[str, Part]:
        hidden, norm = self.embedding.hidden, self.layer.norm
        parts: dict[str, Part] = {
            "embedding": self.embedding,
            "embedding_norm": norm,
            "hidden_norm": norm,
            "proj": Projection(2 * hidden, hidden, None),
            "layer": self.layer,
        }
        if self.final_norm:
            parts |= {"final_norm": self.final_norm} if self.depth == 1 else {}
            parts["output_norm"] = norm
        return parts

    def run(self, own: Any, *inputs: Any) -> Tensor:
        """Compute this depth's hidden state from the previous one and the token `depth` ahead."""
        from torch import cat

        previous, batch = inputs
        if self.final_norm and self.depth == 1:
            previous = own.final_norm(previous)
        ahead = own.embedding_norm(own.embedding(batch.tokens[self.depth]))
        joined = cat([ahead, own.hidden_norm(previous)], dim=-1)
        output: Tensor = own.layer(own.proj(joined), replace(batch, depth=self.depth))
        return own.output_norm(output) if self.final_norm else output

    def footprint(self, work: Workload) -> Footprint:
        layer = self.layer.footprint(work.within("layer"))
        hidden = work.between(self.embedding.hidden)
        joining = 4 * hidden  # the tokens, two norms, the projection
        further_norms = (1 + (self.depth == 1)) * bool(self.final_norm)
        scales = self.layer.norm.scale_bytes(work)
        saved = joining + 2 * scales + further_norms * (hidden + scales)
        return layer._replace(saved=layer.saved + saved, deferred=layer.deferred + joining)
