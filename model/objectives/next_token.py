"""The language-modelling loss: cross-entropy, with PaLM's z-loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from model.objectives.objective import Objective, Prediction

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class NextTokenLoss(Objective):
    """The z-loss is in the gradient, but not in the loss that is logged."""

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        return [-prediction.logprobs(weight, self.z_weight).sum()]
