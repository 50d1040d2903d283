"""The gated feed-forward network: SwiGLU, or GeGLU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from model.blocks.costs import Effort, Footprint, Workload, elementwise
from model.blocks.part import Narrowest, Part
from model.blocks.projection import Projection
from model.blocks.sublayer import Shortcuts, Sublayer
from support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from model.microbatch import Microbatch

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class GatedMlp(Sublayer):
    hidden: int
    width: int
    activation: Activation = "silu"
    bias: bool = False
    by_tokens: bool = False  # tp splits the tokens, and not the width

    context_parallel: ClassVar = True

    def __post_init__(self) -> None:
        check_activation(self.activation)

    def parts(self) -> dict[str, Part]:
        gate_up = {"gate_proj": self.width, "up_proj": self.width}
        first = Projection(self.hidden, gate_up, "column", self.bias)
        second = Projection(self.width, self.hidden, "row", self.bias)
        if self.by_tokens:
            first = replace(first, split="tokens")
            second = replace(second, split="tokens", ends_sublayer=True)
        return {"gate_up_proj": first, "down_proj": second}

    def forward_with(self, own: Any, x: Tensor, batch: Microbatch, shortcuts: Shortcuts) -> Tensor:
        from model.ops.elementwise import glu

        kernels = own.context.kernels
        slopes = _saves_slopes(own.context.recompute, kernels.compiled)
        activate = partial(glu, activation=self.activation, kernels=kernels, saves_slopes=slopes)
        gate_up = own.gate_up_proj(x, shortcuts.remake)
        output: Tensor = own.down_proj(activate(gate_up), (activate, gate_up), shortcuts.residual)
        return output

    def check_degrees(self, work: Workload) -> None:
        if self.width < work.tp and not self.by_tokens:
            raise UserError(
                f"model.ffn_size is less than parallel.tp={work.tp}\nLower parallel.tp."
            )

    def shrinkable(self) -> dict[str, Narrowest]:
        return {"ffn_size": Narrowest(32)}

    def effort(self, work: Workload) -> Effort:
        inner = work.split(self.width)
        return super().effort(work) + elementwise(6 * inner, 14 * inner)

    def footprint(self, work: Workload) -> Footprint:
        hidden, gathered = work.between(self.hidden), work.gathered(self.hidden)
        inner, slopes = work.split(self.width), _saves_slopes(work.recompute, work.compiled)
        remade = hidden + inner if work.recompute == "selective" else 0  # the projections' inputs
        # Backward's memory peaks in the activation, or at the all-gathers after it.
        activation = inner if slopes else 2 * inner + inner * bool(remade)
        backward = max(activation + gathered * slopes, 2 * gathered + hidden + remade - inner)
        inputs = hidden * work.saves_input_of("gate_up_proj")
        inputs += inner * work.saves_input_of("down_proj")
        return Footprint(
            saved=2 * inner + inputs * (not remade),
            deferred=self.deferred_bytes(work),
            forward_scratch=(remade or hidden + inner - inputs) + 2 * inner * slopes + gathered,
            backward_scratch=backward,
            split_scratch=activation + inner * (not slopes) + gathered,
        )


def check_activation(name: str) -> None:
    if name not in get_args(Activation):
        raise UserError(
            f"the activation {name!r} is not known\nChoose {' or '.join(get_args(Activation))}, "
            "or write a Sublayer that computes it."
        )


def _saves_slopes(recompute: str, compiled: bool) -> bool:
    """Whether the activation saves its derivatives instead of its input.

    Recompute needs the input itself, and a compiled backward is one kernel anyway.
    """
    return recompute == "none" and not compiled
