"""The `m` block: one depth of DeepSeek-V3's multi-token prediction."""

import torch
from torch import Tensor, nn

from model.blocks.decoder import DecoderLayer
from model.context import Context
from model.microbatch import Microbatch
from model.ops.embedding import Embedding
from model.ops.linear import Linear
from model.ops.norm import RMSNorm


class MultiTokenLayer(nn.Module):
    def __init__(self, context: Context, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.embedding = Embedding(context)
        self.embedding_norm = RMSNorm(context)
        self.hidden_norm = RMSNorm(context)
        self.proj = Linear(context, None)
        self.layer = DecoderLayer(context)

    def forward(self, previous: Tensor, batch: Microbatch) -> Tensor:
        """From the previous depth's hidden state and the token `depth` ahead, this depth's."""
        ahead = self.embedding_norm(self.embedding(batch.tokens[self.depth]))
        joined = torch.cat([ahead, self.hidden_norm(previous)], dim=-1)
        output: Tensor = self.layer(self.proj(joined), batch)
        return output
