"""One stage's blocks as a module."""

import torch
from torch import Tensor, nn

from model.assembled import Model, stage_parameters
from model.layout import Layout
from model.microbatch import Microbatch
from model.ops.context import Context
from model.ops.linear import Linear
from model.ops.nf4 import stored_dtype
from model.ops.router import RouterModule
from model.ops.weight import WeightModule
from model.parameters import LAYER_WEIGHTS, StoredTensor, stored_tensors
from model.tuning import unpacked_name


class Stage(nn.Module):
    """Its parameters come from the table and start on the meta device, without memory."""

    def __init__(self, model: Model, context: Context, layout: Layout, index: int) -> None:
        super().__init__()
        kinds, blocks = layout.stages[index], layout.blocks[index]
        specs = model.specs
        self.embedding = specs.embedding.build(context) if "E" in kinds else None
        self.layers, self.mtp = (
            nn.ModuleDict(
                {str(b.number): specs[b].build(context) for b in blocks if b.kind in letters}
            )
            for letters in ("taf", "m")
        )
        self.norm = specs.output.norm.build(context) if "L" in kinds else None
        self.lm_head = specs.output.head.build(context) if "L" in kinds else None

        self._norms_each_depth = specs.output.norms_each_depth
        self.routers = {n: m for n, m in self.named_modules() if isinstance(m, RouterModule)}
        for name, router in self.routers.items():
            router.name = name

        parameters, tp, ep = stage_parameters(model, layout, index), context.tp, context.ep
        tensors = stored_tensors(parameters, tp.rank, tp.size, ep.rank, ep.size)
        self.stored = [stored for stored in tensors if not stored.spec.spread.buffer]
        self.stored_buffers = [stored for stored in tensors if stored.spec.spread.buffer]
        for stored in self.stored:
            self._tune(stored, context)
            empty = torch.empty(stored.shape, dtype=stored_dtype(stored.spec), device="meta")
            self.attach(stored.spec.path, nn.Parameter(empty, stored.spec.spread.trains))

    def attach(self, path: str, tensor: Tensor) -> None:
        """Set a parameter, or a buffer.

        A buffer is a plain tensor, so that FSDP leaves it alone.
        """
        module, _, name = path.rpartition(".")
        setattr(self.get_submodule(module), name, tensor)

    def _tune(self, stored: StoredTensor, context: Context) -> None:
        """Tell a layer what model/tuning.py has made of its matrices."""
        spec, tuning = stored.spec, context.tuning
        if spec.role not in LAYER_WEIGHTS:
            return
        module = spec.path.rpartition(".")[0]
        if isinstance(stack := self.get_submodule(module.rpartition(".")[0]), Linear):
            stack.unstack_next()
        layer, start = self.get_submodule(module), 0
        assert isinstance(layer, WeightModule)
        experts = spec.expert[1] // context.ep.size if spec.expert else 1
        for name, box in stored.boxes[: len(stored.boxes) // experts]:
            if unpacked_name(name) in tuning.adapted:
                layer.adapted_columns.append(slice(start, start + box.shape[0]))
            start += box.shape[0]
        if layer.adapted_columns and spec.name in tuning.sharing_a:
            layer.adapted_columns = [slice(0, start)]

    def block_of(self, path: str) -> nn.Module:
        """The outermost module around a parameter that `forward` calls."""
        name, number, *_ = path.split(".")
        child = self.get_submodule(name)
        return child[number] if isinstance(child, nn.ModuleDict) else child

    def forward(self, batch: Microbatch, *hiddens: Tensor) -> tuple[Tensor, ...]:
        """Takes and returns one hidden state per depth so far.

        The last stage returns what the head does.
        """
        if self.embedding is not None:
            hiddens = (self.embedding(batch.tokens[0]),)
        for layer in self.layers.values():
            hiddens = (layer(hiddens[0], batch),)
        for layer in self.mtp.values():
            hiddens = (*hiddens, layer(hiddens[-1], batch))
        if self.norm is not None and self.lm_head is not None:
            count = len(hiddens) if self._norms_each_depth else 1
            hiddens = self.lm_head(batch, *map(self.norm, hiddens[:count]), *hiddens[count:])
        return hiddens
