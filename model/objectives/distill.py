"""Distillation: the forward KL from a teacher over the whole vocabulary, beside cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from model.architecture import Architecture
from model.objectives.objective import Objective, Prediction

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Distill(Objective):
    """As in TRL, the KL is not multiplied by the temperature's square."""

    temperature: float = 1.0
    teacher_weight: float = 0.5
    teacher: Architecture | None = None  # with the student's number of ids, so that tp cuts alike
    teacher_rows: int = 0  # the ids that it really has

    terms: ClassVar = "loss", "teacher_kl", "lm_loss"

    @property
    def taught_by(self) -> Architecture | None:
        return self.teacher

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        share = self.teacher_weight
        logprobs, divergences = prediction.distill(
            weight * (1 - share), self.z_weight, weight * share, self.temperature, self.teacher_rows
        )
        kl, cross_entropy = divergences.sum(), -logprobs.sum()
        return [share * kl + (1 - share) * cross_entropy, kl, cross_entropy]


@dataclass(frozen=True)
class Teach(Objective):
    """The teacher's pass."""

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        prediction.teach()
        return [weight * 0]
