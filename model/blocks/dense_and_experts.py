"""Gemma 4's feed-forward network: a dense MLP beside routed experts, each between two norms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from model.blocks.costs import Effort, Footprint, Workload
from model.blocks.experts import Mixture
from model.blocks.mlp import GatedMlp
from model.blocks.norm import Norm
from model.blocks.part import Part
from model.blocks.sublayer import Shortcuts, Sublayer
from model.parameters import ParameterSpec, Spread

if TYPE_CHECKING:
    from torch import Tensor

    from model.microbatch import Microbatch

_NORMS = ("dense_norm", "dense_output_norm", "router_norm", "experts_norm", "experts_output_norm")


@dataclass(frozen=True)
class DenseAndExperts(Sublayer):
    """tp splits the dense MLP's width, and the experts' tokens."""

    dense: GatedMlp
    mixture: Mixture  # only its router and its routed experts
    norm: Norm

    context_parallel: ClassVar = True
    norms_its_input: ClassVar = True

    def parts(self) -> dict[str, Part]:
        return {"dense": self.dense, **self.mixture.parts(), **dict.fromkeys(_NORMS, self.norm)}

    def parameters(self, path: str) -> list[ParameterSpec]:
        name, by_tokens = f"{path}.expert_scales", Spread(summed_over=("dp", "tp"))
        scales = ParameterSpec(name, (self.mixture.experts.count,), "ones", name, by_tokens)
        return [*super().parameters(path), scales]

    def forward(self, own: Any, x: Tensor, batch: Microbatch) -> Tensor:
        from model.ops.dispatch import start_experts
        from model.ops.groups import join_shares, own_share

        tp = own.context.tp
        weights, choices = own.gate(own_share(own.router_norm(x), tp), batch)
        weights = weights * own.expert_scales.float().expand(len(choices), -1).gather(1, choices)
        routed = own_share(own.experts_norm(x), tp)
        finish_experts = start_experts(own.experts, routed, weights, choices, batch)
        shortcuts = Shortcuts((own.dense_norm.function(), x), None)
        dense = own.dense(own.dense_norm(x), batch, shortcuts)  # overlaps the all-to-all
        routed = join_shares(finish_experts(), len(batch.own_tokens), tp)
        output: Tensor = own.dense_output_norm(dense) + own.experts_output_norm(routed)
        return output

    def check_degrees(self, work: Workload) -> None:
        self.mixture.check_degrees(work)

    def effort(self, work: Workload) -> Effort:
        norms = [self.norm.effort(work)] * len(_NORMS)
        return sum(norms, self.dense.effort(work.within("dense")) + self.mixture.effort(work))

    def footprint(self, work: Workload) -> Footprint:
        dense, routed = self.dense.footprint(work.within("dense")), self.mixture.footprint(work)
        # The router has an input of its own, and each of the two last norms.
        hidden = work.between(self.norm.width)
        norms = 3 * hidden + len(_NORMS) * self.norm.scale_bytes(work)
        scratch = (max(pair) + hidden for pair in zip(dense[2:5], routed[2:5], strict=True))
        deferred = dense.deferred + routed.deferred + hidden
        return Footprint(dense.saved + routed.saved + norms, deferred, *scratch)
