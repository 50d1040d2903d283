"""The `m` block: one depth of DeepSeek-V3's multi-token prediction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from model.blocks.costs import Footprint, Workload
from model.blocks.decoder import DecoderLayer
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

    def parts(self) -> dict[str, Part]:
        hidden, norm = self.embedding.hidden, self.layer.norm
        return {
            "embedding": self.embedding,
            "embedding_norm": norm,
            "hidden_norm": norm,
            "proj": Projection(2 * hidden, hidden, None),
            "layer": self.layer,
        }

    def run(self, own: Any, *inputs: Any) -> Tensor:
        """From the previous depth's hidden state and the token `depth` ahead, this depth's."""
        from torch import cat

        previous, batch = inputs
        ahead = own.embedding_norm(own.embedding(batch.tokens[self.depth]))
        joined = cat([ahead, own.hidden_norm(previous)], dim=-1)
        output: Tensor = own.layer(own.proj(joined), batch)
        return output

    def footprint(self, work: Workload) -> Footprint:
        layer = self.layer.footprint(work)
        joining = 4 * work.between(self.embedding.hidden)  # the tokens, two norms, the projection
        saved = joining + 2 * self.layer.norm.scale_bytes(work)
        return layer._replace(saved=layer.saved + saved, deferred=layer.deferred + joining)
