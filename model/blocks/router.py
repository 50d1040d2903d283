"""The router: which experts each token goes to, and with what weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from model.balance import BIAS
from model.blocks.costs import Effort, Load, Workload
from model.blocks.part import Part
from model.parameters import ParameterSpec, Spread

if TYPE_CHECKING:
    from torch import nn

    from model.ops.context import Context


@dataclass(frozen=True)
class Router(Part):
    """The bias affects which experts are chosen, but not the weights of their outputs."""

    hidden: int
    experts: int
    top_k: int
    scoring: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    logit_bias: bool = False  # a second bias, which is added to the logits and trains
    logit_scale: float = 1.0  # on the product, before that bias

    def parameters(self, path: str) -> list[ParameterSpec]:
        weight, bias = f"{path}.weight", f"{path}.{BIAS}"
        by_tokens = Spread(summed_over=("dp", "tp"))
        trained = ParameterSpec(f"{path}.bias", (self.experts,), "zeros", f"{path}.bias", by_tokens)
        return [
            ParameterSpec(
                weight, (self.experts, self.hidden), "normal", weight, by_tokens, role="router"
            ),
            *([replace(trained, role="other")] if self.logit_bias else []),
            ParameterSpec(
                bias,
                (self.experts,),
                "zeros",
                bias,
                Spread(trains=False, buffer=True),
                published_in_fp32=True,
            ),
        ]

    def flops(self, seq_len: int) -> float:
        return 2 * self.hidden * self.experts

    def reached(self, stops: int) -> float:
        """How many of `stops` ranks or nodes a token goes to on average, if routing is even."""
        share = self.top_groups / self.groups if stops > self.groups else 1
        allowed, run = round(self.experts * share), self.experts // stops
        missed = math.comb(max(allowed - run, 0), self.top_k) / math.comb(allowed, self.top_k)
        return min(stops * share * (1 - missed), self.top_groups * math.ceil(stops / self.groups))

    def effort(self, work: Workload) -> Effort:
        flops, scores = work.token_share * self.flops(work.seq_len), self.score_bytes(work)
        return Effort(
            Load(flops, elementwise=20 * scores, operations=4),
            Load(flops, elementwise=14 * scores, operations=2),
            Load(flops * work.trains),
        )

    def score_bytes(self, work: Workload) -> int:
        return 4 * work.token_share * self.experts

    def deferred_bytes(self, work: Workload) -> int:
        """The bytes of the logits' gradient. The caller counts the input."""
        return work.token_share * self.experts * work.element

    def build(self, context: Context) -> nn.Module:
        from model.ops.kernels.routing import Rule
        from model.ops.router import RouterModule

        rule = Rule(*(getattr(self, name) for name in Rule._fields))
        return RouterModule(rule, context, self.logit_scale)
