"""The `t` block, or its halves `a` and `f`: attention and a feed-forward network, as residuals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from model.blocks.costs import Effort, Footprint, Load, Workload, in_sequence
from model.blocks.norm import Norm
from model.blocks.part import Part
from model.blocks.sublayer import Shortcuts, Sublayer
from model.parameters import ParameterSpec, Spread
from support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from model.microbatch import Microbatch


class _Branch(NamedTuple):
    """A sublayer and its norms, under the module names that transformers uses."""

    norm_before: str | None
    name: str
    sublayer: Sublayer
    norm_after: str | None = None


@dataclass(frozen=True)
class DecoderLayer(Part):
    attention: Sublayer
    mlp: Sublayer
    norm: Norm
    sandwich: bool = False  # a norm also follows each sublayer, as in Gemma
    residual_scale: float = 1.0  # multiplies each branch's output
    attention_name: str = "self_attn"
    has_scalar: bool = False  # a stored number, which never trains, multiplies the layer's output
    halves: str = "af"  # the branches that it has: attention, feed-forward, or both

    def half(self, kind: str) -> DecoderLayer:
        """The block `a` or `f`, for a layout that cuts the layer between its branches."""
        return replace(self, halves=kind, has_scalar=self.has_scalar and kind == "f")

    @cached_property
    def _branches(self) -> tuple[_Branch, ...]:
        first = _Branch("input_layernorm", self.attention_name, self.attention)
        second = _Branch("post_attention_layernorm", "mlp", self.mlp)
        if self.sandwich:
            first = first._replace(norm_after="post_attention_layernorm")
            second = _Branch(
                "pre_feedforward_layernorm", "mlp", self.mlp, "post_feedforward_layernorm"
            )
        return tuple(
            each._replace(norm_before=None) if each.sublayer.norms_its_input else each
            for kind, each in zip("af", (first, second), strict=True)
            if kind in self.halves
        )

    def parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for before, name, sublayer, after in self._branches:
            parts |= {before: replace(self.norm, branches=True)} if before else {}
            parts |= {name: sublayer} | ({after: self.norm} if after else {})
        return parts

    def parameters(self, path: str) -> list[ParameterSpec]:
        name = f"{path}.layer_scalar"
        scalar = ParameterSpec(name, (1,), "ones", name, Spread(trains=False, buffer=True))
        return [*super().parameters(path), *([scalar] if self.has_scalar else [])]

    def run(self, own: Any, *inputs: Any) -> Tensor:
        if own.context.recompute != "full" or not _needs_backward(own, inputs[0]):
            return self._compute(own, *inputs)
        from model.ops.part_module import recomputed

        return recomputed(self._compute, own, *inputs)

    def _compute(self, own: Any, x: Tensor, batch: Microbatch) -> Tensor:
        for before, name, _, after in self._branches:
            sublayer, normed, residual, remake = getattr(own, name), x, x, None
            if before:
                norm = getattr(own, before)
                (normed, residual), remake = norm.branch(x), (norm.function(), x)
            if not after and self.residual_scale == 1:
                x = sublayer(normed, batch, Shortcuts(remake, residual))
                continue
            output = sublayer(normed, batch, Shortcuts(remake, None))
            output = getattr(own, after)(output) if after else output
            x = residual.add(output, alpha=self.residual_scale)
        return x * own.layer_scalar[0] if self.has_scalar else x

    def check_degrees(self, work: Workload) -> None:
        for sublayer in (self.attention, self.mlp):
            if work.cp > 1 and not sublayer.context_parallel:
                raise UserError(
                    f"parallel.cp={work.cp} would show {type(sublayer).__name__} only a share of "
                    "each sample\nSet parallel.cp=1. If the part treats each token alone, give its "
                    "class `context_parallel = True`."
                )

    def effort(self, work: Workload) -> Effort:
        effort = super().effort(work)
        cheap = Load(elementwise=effort.forward.elementwise / 2)
        again = {"none": Load(), "selective": cheap, "full": effort.forward}[work.recompute]
        return effort + Effort(backward_input=again)

    def footprint(self, work: Workload) -> Footprint:
        hidden, scales = work.between(self.norm.width), self.norm.scale_bytes(work)
        norms = scales + (hidden + scales) * self.sandwich
        steps = [each.sublayer.footprint(work.within(each.name)) for each in self._branches]
        steps = [step._replace(saved=step.saved + norms) for step in steps]
        saved, deferred, forward, backward, split, _ = in_sequence(steps, hidden)
        again = 0
        if work.recompute == "full":  # forward frees a branch's tensors when the branch ends
            forward = hidden + max(step.saved + step.forward_scratch for step in steps)
            saved, again = 0, saved
        passing = hidden + again  # the output's gradient, and what is computed again
        return Footprint(saved, deferred, hidden + forward, passing + backward, passing + split)


def _needs_backward(own: Any, x: Tensor) -> bool:
    """A checkpoint would save its input even if no backward pass came to read it."""
    return x.requires_grad or any(weight.requires_grad for weight in own.parameters())
