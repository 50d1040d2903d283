"""A mixture of experts, in the place of the feed-forward network. It drops no token."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from model.blocks.costs import Effort, Footprint, Load, Workload, in_fp8
from model.blocks.mlp import Activation, GatedMlp, check_activation
from model.blocks.part import Narrowest, Part, check_divides
from model.blocks.projection import Projection
from model.blocks.router import Router
from model.blocks.sublayer import Shortcuts, Sublayer
from model.parameters import Fused, Init, ParameterSpec, Role, Spread
from support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from model.microbatch import Microbatch
    from model.ops.context import Context

_SPREAD = Spread(summed_over=("edp",))


@dataclass(frozen=True)
class Experts(Part):
    """The routed experts. ep gives each rank whole experts, and tp never splits one."""

    hidden: int
    width: int
    count: int
    top_k: int
    activation: Activation | Literal["clamped_swiglu"] = "silu"
    bias: bool = False

    def __post_init__(self) -> None:
        if self.activation != "clamped_swiglu":
            check_activation(self.activation)

    def parameters(self, path: str) -> list[ParameterSpec]:
        def stack(
            stored: str, names: list[str], shape: tuple[int, int], init: Init
        ) -> list[ParameterSpec]:
            kinds: list[tuple[str, tuple[int, ...], Init, Role]]
            kinds = [("weight", shape, init, "matrix"), ("bias", shape[:1], "zeros", "bias")]
            return [
                ParameterSpec(
                    f"{path}.{number}.{name}.{kind}",
                    *(own_shape, own_init, f"{path}.{stored}.{kind}", _SPREAD),
                    called=False,
                    expert=(number, self.count),
                    role=role,
                    fused=Fused(f"{stored}_proj", names.index(name), len(names)),
                )
                for kind, own_shape, own_init, role in kinds[: 1 + self.bias]
                for number in range(self.count)
                for name in names
            ]

        return [
            *stack("gate_up", ["gate_proj", "up_proj"], (self.width, self.hidden), "normal"),
            *stack("down", ["down_proj"], (self.hidden, self.width), "residual"),
        ]

    def flops(self, seq_len: int) -> float:
        return 6 * self.hidden * self.width * self.top_k

    def rows(self, work: Workload) -> int:
        """The rows that the busiest rank computes: one for each token and chosen expert."""
        return math.ceil(work.token_share * self.top_k * min(work.ep_imbalance, work.ep))

    def own_weights(self, work: Workload) -> int:
        return 3 * self.hidden * self.width * self.count // work.ep

    def trains(self, work: Workload) -> bool:
        return work.within("gate_up").trains or work.within("down").trains

    def adapter_size(self, work: Workload) -> int:
        """The parameters of one expert's adapters."""
        return sum(work.within(name).adapter_size for name in ("gate_up", "down")) // self.count

    def are_grouped(self, work: Workload) -> bool:
        return work.grouped_products and not (self.hidden % 8 or self.width % 8)

    def effort(self, work: Workload) -> Effort:
        rows, weights = self.rows(work), self.own_weights(work)
        flops = 6 * self.hidden * self.width * rows
        outer, inner = (rows * width * work.element for width in (self.hidden, self.width))
        loop = self.count / work.ep / 2  # the products of one expert at a time
        calls = 3 if self.are_grouped(work) else 3 + loop
        # Each expert has few rows, so the time to read its weights matters.
        read = weights * work.element
        for_weights = Load(flops, elementwise=4 * outer, accumulated=8 * weights, operations=loop)
        effort = Effort(
            Load(flops, elementwise=4 * outer + 7 * inner, accumulated=read, operations=calls),
            Load(flops, elementwise=4 * outer + 18 * inner, accumulated=read, operations=calls),
            for_weights if self.trains(work) else Load(),
        )
        if work.fp8:
            effort = in_fp8(effort, outer + inner, outer + 2 * inner, weights)
        if not (size := self.adapter_size(work)):
            return effort
        thin = Load(2 * size * rows, elementwise=5 * outer + 9 * inner, operations=2 * calls - 4)
        return effort + Effort(thin, thin + thin)

    def check_degrees(self, work: Workload) -> None:
        check_divides("ep", work.ep, self.count, f"model.moe.experts={self.count}")

    def shrinkable(self) -> dict[str, Narrowest]:
        return {"moe.ffn_size": Narrowest(16), "ffn_size": Narrowest(32)}

    def build(self, context: Context) -> nn.Module:
        from model.ops.experts import ExpertsModule

        return ExpertsModule(context, self.count, (self.hidden, self.width), self.activation)


@dataclass(frozen=True)
class Mixture(Sublayer):
    """Each tp rank routes its own share of the tokens."""

    router: Router
    experts: Experts
    shared: GatedMlp | None = None  # the expert that all tokens go to
    gates_shared: bool = False  # scale the shared expert by a sigmoid gate, as in Qwen2-MoE

    context_parallel: ClassVar = True

    def parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {"gate": self.router, "experts": self.experts}
        if self.shared:
            parts["shared_experts"] = replace(self.shared, by_tokens=True)
            if self.gates_shared:
                parts["shared_expert_gate"] = Projection(
                    self.router.hidden, 1, "tokens", is_gate=True
                )
        return parts

    def forward(self, own: Any, x: Tensor, batch: Microbatch) -> Tensor:
        from model.ops.dispatch import start_experts
        from model.ops.groups import join_shares, own_share

        tp, tokens = own.context.tp, len(batch.own_tokens)
        x = own_share(x, tp)
        weights, choices = own.gate(x, batch)
        finish_experts = start_experts(own.experts, x, weights, choices, batch)
        if not self.shared:
            return join_shares(finish_experts(), tokens, tp)
        shared = own.shared_experts(x, batch, Shortcuts(None, None))  # overlaps the all-to-all
        if self.gates_shared:
            shared = shared * own.shared_expert_gate(x).sigmoid()
        return join_shares(finish_experts() + shared, tokens, tp)

    def check_degrees(self, work: Workload) -> None:
        if work.tokens < work.tp:
            raise UserError(
                f"a micro-batch has fewer tokens to route than parallel.tp={work.tp}\n"
                "Raise train.seq_len, or lower parallel.tp."
            )

    def shrinkable(self) -> dict[str, Narrowest]:
        return {"moe.shared_ffn_size": Narrowest(16)}

    def effort(self, work: Workload) -> Effort:
        effort = self.router.effort(work.within("gate"))
        effort += self.experts.effort(work.within("experts"))
        if self.shared:
            effort += replace(self.shared, by_tokens=True).effort(_one_rank(work))
        joins = work.tp > 1 and not work.sequence_parallel
        each = Load(elementwise=6 * work.between(self.router.hidden), operations=2, tp_sums=joins)
        if work.ep > 1:
            far, near = (self._sent(work, stops) for stops in (work.ep // work.ep_on_node, work.ep))
            each += Load(elementwise=4 * far, operations=6, ep_exchanges=3, ep_bytes=2 * far)
            if work.ep_on_node > 1:
                each += Load(
                    elementwise=4 * near, operations=6, ep_exchanges=3, node_bytes=2 * near
                )
            effort += Effort(Load(ep_exchanges=1))  # the all-to-all of the token counts
        return effort + Effort(each, each)

    def _sent(self, work: Workload, stops: int) -> float:
        """The bytes of the busiest rank's tokens, once for each of the `stops` that they reach."""
        row = self.router.hidden * work.element + 8 * self.router.top_k
        return self.experts.rows(work) * row * self.router.reached(stops) / self.router.top_k

    def footprint(self, work: Workload) -> Footprint:
        """At worst, no two of a token's experts share a rank."""
        experts, has_ep = self.experts, work.ep > 1
        hidden, own = work.between(experts.hidden), _one_rank(work).between(experts.hidden)
        # A row for each token and chosen expert: outside the experts, inside them, and its indices.
        rows = experts.rows(work)
        outer, inner = (rows * width * work.element for width in (experts.hidden, experts.width))
        indices = rows * (56 + 5 * experts.top_k + 24 * (work.ep_on_node > 1) if has_ep else 48)
        received = outer if has_ep else 0  # by the all-to-all: inputs, or the outputs' gradient
        output_grad = received or own

        saved = hidden + self.router.score_bytes(work) + indices + 2 * inner
        forward = outer + max(inner, output_grad)
        fused, eager = (5, 9) if experts.activation == "clamped_swiglu" else (4, 5)
        activating = fused if work.compiled else eager  # tensors of the activation's backward
        split = received + max(activating * inner, 3 * inner + outer + output_grad)
        backward, deferred = split, 0
        if experts.trains(work.within("experts")):
            saved += received
            deferred = hidden + self.router.deferred_bytes(work) + received + output_grad
            deferred += 3 * inner + indices // 2
            if experts.are_grouped(work) and not has_ep:  # gate_up's gradient comes in bf16 first
                product = 2 * experts.own_weights(work) * work.element // 3
                backward = max(split, 3 * inner + outer + product)
        elif experts.adapter_size(work.within("experts")):
            saved += received
            if experts.are_grouped(work):  # a grouped product cannot add to its output
                forward += outer
                backward = split = max(split, received + 3 * inner + 2 * outer)
        if self.shared:
            shared = self.shared.footprint(_one_rank(work))
            # Its input is the router's, which is counted above.
            saved += shared.saved if work.recompute == "selective" else shared.saved - own
            saved += own if self.gates_shared else 0
            deferred += max(shared.deferred - 2 * own, 0)
            forward += own
        return Footprint(saved, deferred, forward, backward, split)


def _one_rank(work: Workload) -> Workload:
    """The shared expert's workload: one tp rank's share of the tokens, with no parallelism."""
    work = work.within("shared_experts")
    return replace(work, samples=1, seq_len=work.token_share, tp=1, cp=1, sequence_parallel=False)
