"""One stage's blocks as a module."""

import torch
from torch import Tensor, nn

from model.context import Context
from model.layout import Layout
from model.microbatch import Microbatch
from model.parameters import stage_parameters, stored_tensors


class Stage(nn.Module):
    """Its parameters come from the table and start on the meta device, without memory."""

    def __init__(self, context: Context, layout: Layout, index: int) -> None:
        super().__init__()
        kinds, blocks = layout.stages[index], layout.blocks[index]
        specs = context.architecture.specs
        self.embedding = specs.embedding.build(context) if "E" in kinds else None
        self.layers, self.mtp = (
            nn.ModuleDict(
                {str(b.number): specs[b].build(context) for b in blocks if b.kind == kind}
            )
            for kind in "tm"
        )
        self.norm = specs.output.norm.build(context) if "L" in kinds else None
        self.lm_head = specs.output.head.build(context) if "L" in kinds else None

        parameters = stage_parameters(context.architecture, layout, index)
        self.stored = stored_tensors(parameters, context.tp.rank, context.tp.size)
        for stored in self.stored:
            empty = torch.empty(stored.shape, device="meta")
            self.attach(stored.spec.path, nn.Parameter(empty, stored.spec.spread.trains))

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
