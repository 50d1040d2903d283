"""The `E` and `L` blocks, whose matrices tp splits by vocabulary."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from model.blocks.costs import Effort, Footprint, Load, Workload
from model.blocks.norm import Norm
from model.blocks.part import Narrowest, Part
from model.parameters import EMBEDDING, SCORE, ParameterSpec, Spread, aligned
from model.tiles import head_chunk_tokens
from support.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from model.ops.context import Context


@dataclass(frozen=True)
class _Vocabulary(Part):
    vocab_size: int
    hidden: int

    def _weight(self, name: str, path: str) -> ParameterSpec:
        """The rows are padded, because an unaligned number would slow the head's products."""
        spread = Spread(0, ("dp", "pp") if name == EMBEDDING else ("dp",))
        shape = self.vocab_size, self.hidden
        return ParameterSpec(
            name, shape, "normal", f"{path}.weight", spread, padded=True, role="embedding"
        )

    def check_degrees(self, work: Workload) -> None:
        if self.vocab_size < work.tp:
            raise UserError(
                f"model.vocab_size is less than parallel.tp={work.tp}\nLower parallel.tp."
            )

    def shrinkable(self) -> dict[str, Narrowest]:
        return {"hidden_size": Narrowest(32), "vocab_size": Narrowest(256)}


@dataclass(frozen=True)
class Lookup(_Vocabulary):
    """The token embedding."""

    scale: float = 1.0

    def parameters(self, path: str) -> list[ParameterSpec]:
        return [self._weight(EMBEDDING, path)]

    def effort(self, work: Workload) -> Effort:
        rows = Load(elementwise=6 * work.whole(self.hidden), operations=1.6)
        return Effort(rows + Load(tp_sums=1), Load(operations=0.8), rows if work.trains else Load())

    def footprint(self, work: Workload) -> Footprint:
        rows = work.whole(self.hidden)
        return Footprint(0, work.between(self.hidden), rows, rows * 4 // work.element)

    def build(self, context: Context) -> nn.Module:
        from model.ops.embedding import Embedding

        return Embedding(context, self.scale)


@dataclass(frozen=True)
class Logits(_Vocabulary):
    """The head with its loss, for one depth. Its forward pass does backward's products too."""

    tied: bool = False
    scale: float = 1.0
    cap: float | None = None  # the logits become cap · tanh(logits / cap)

    def parameters(self, path: str) -> list[ParameterSpec]:
        return [self._weight(EMBEDDING if self.tied else f"{path}.weight", path)]

    def flops(self, seq_len: int) -> float:
        return 2 * self.hidden * self.vocab_size

    def own_rows(self, work: Workload) -> int:
        return aligned(math.ceil(self.vocab_size / work.tp))

    def effort(self, work: Workload) -> Effort:
        scored = math.ceil(work.tokens * work.scored_share)
        weights, logits = self.own_rows(work) * self.hidden, scored * self.own_rows(work)
        chunks = math.ceil(scored / head_chunk_tokens(work.tokens, bool(work.teacher_width)))
        forward = Load(
            products=(6 if work.trains else 4) * scored * weights,
            elementwise=4 * logits * (18 if self.cap else 9),
            accumulated=8 * chunks * weights * work.trains,
            operations=7,
            tp_sums=1,
        )
        if work.scores_first:
            forward += Load(2 * scored * weights, elementwise=20 * logits, operations=7)
        if work.teacher_width:
            forward += Load(2 * logits * work.teacher_width, elementwise=120 * logits, operations=4)
        return Effort(forward, Load(operations=1.4))

    def chunk_bytes(self, work: Workload) -> int:
        per_logit = work.element * (2 if self.cap else 1)  # a soft cap also keeps its derivatives
        if work.element == 2 and not work.compiled:  # fp32 exponentials, and a CPU's casts
            per_logit += 8 if work.device == "cpu" else 4
        if taught := bool(work.teacher_width):  # its logits, and the divergence's temporaries
            per_logit += 2 * work.element if work.compiled else 2 * work.element + 8
        return head_chunk_tokens(work.tokens, taught) * self.own_rows(work) * per_logit

    def build(self, context: Context) -> nn.Module:
        from model.ops.head import Head

        return Head(context, self.scale, self.cap)


@dataclass(frozen=True)
class RewardHead(Logits):
    """A reward model's head, which has a single row."""

    def parameters(self, path: str) -> list[ParameterSpec]:
        shape, spread = (1, self.hidden), Spread(summed_over=("dp",))
        return [ParameterSpec(SCORE, shape, "normal", f"{path}.weight", spread, role="embedding")]

    def check_degrees(self, work: Workload) -> None:
        """tp does not split it."""

    def build(self, context: Context) -> nn.Module:
        from model.ops.head import ScoreHead

        return ScoreHead(context)


@dataclass(frozen=True)
class Output(Part):
    """The `L` block. Each prediction depth goes through the one head."""

    norm: Norm
    head: Logits
    depths: int = 1
    norms_each_depth: bool = True  # else the `m` blocks norm their own outputs

    def parts(self) -> dict[str, Part]:
        return {"norm": self.norm, "lm_head": self.head}

    def flops(self, seq_len: int) -> float:
        return self.depths * super().flops(seq_len)

    def effort(self, work: Workload) -> Effort:
        return sum([super().effort(work)] * self.depths, Effort())

    def footprint(self, work: Workload) -> Footprint:
        head, hidden = self.head, work.between(self.head.hidden)
        saved = self.depths * (hidden + self.norm.scale_bytes(work))
        if work.fully_sharded and work.within("lm_head").trains:
            # The weight's gradient waits for backward to reach FSDP.
            saved += 4 * head.own_rows(work) * head.hidden
        forward = head.chunk_bytes(work) + 2 * work.gathered(head.hidden) + self.depths * hidden
        return Footprint(saved, 0, forward, 3 * hidden, 3 * hidden)
