"""One stage's blocks as a module."""

import torch
from torch import Tensor, nn

from model.blocks.decoder import DecoderLayer
from model.blocks.mtp import MultiTokenLayer
from model.context import Context
from model.layout import Layout
from model.microbatch import Microbatch
from model.ops.embedding import Embedding
from model.ops.head import Head
from model.ops.norm import RMSNorm
from model.parameters import stage_parameters, stored_tensors


class Stage(nn.Module):
    """Its parameters come from the table and start on the meta device, without memory."""

    def __init__(self, context: Context, layout: Layout, index: int) -> None:
        super().__init__()
        kinds, blocks = layout.stages[index], layout.blocks[index]
        self.embedding = Embedding(context) if "E" in kinds else None
        self.layers = nn.ModuleDict(
            {str(number): DecoderLayer(context) for kind, number in blocks if kind == "t"}
        )
        self.mtp = nn.ModuleDict(
            {str(n): MultiTokenLayer(context, depth=n + 1) for kind, n in blocks if kind == "m"}
        )
        self.norm = RMSNorm(context) if "L" in kinds else None
        self.lm_head = Head(context) if "L" in kinds else None

        specs = stage_parameters(context.architecture, layout, index)
        self.stored = stored_tensors(specs, context.tp.rank, context.tp.size)
        for stored in self.stored:
            self.attach(stored.spec.path, nn.Parameter(torch.empty(stored.shape, device="meta")))

    def attach(self, path: str, parameter: nn.Parameter) -> None:
        module, _, name = path.rpartition(".")
        self.get_submodule(module).register_parameter(name, parameter)

    def block_of(self, path: str) -> nn.Module:
        """The outermost module around a parameter that `forward` calls."""
        name, number, *_ = path.split(".")
        child = self.get_submodule(name)
        return child[number] if isinstance(child, nn.ModuleDict) else child

    def forward(self, batch: Microbatch, *hiddens: Tensor) -> tuple[Tensor, ...]:
        """Takes and gives a hidden state for each depth so far. `L` gives the losses instead."""
        if self.embedding is not None:
            hiddens = (self.embedding(batch.tokens[0]),)
        for layer in self.layers.values():
            hiddens = (layer(hiddens[0], batch),)
        for layer in self.mtp.values():
            hiddens = (*hiddens, layer(hiddens[-1], batch))
        if self.norm is not None and self.lm_head is not None:
            return (self.lm_head(batch, *map(self.norm, hiddens)),)
        return hiddens
