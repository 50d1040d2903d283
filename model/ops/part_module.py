"""The module of a part that is made of other parts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from model.context import Context

if TYPE_CHECKING:
    from model.blocks.part import Part


class PartModule(nn.Module):
    def __init__(self, part: "Part", context: Context) -> None:
        super().__init__()
        self.part, self.context = part, context
        for name, inner in part.parts().items():
            self.add_module(name, inner.build(context))

    def forward(self, *inputs: Any) -> Tensor:
        return self.part.run(self, *inputs)


def recomputed(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Call `function` under activation checkpointing: backward recomputes what it would save."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output
