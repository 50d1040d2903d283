"""What a loop of one's own asks for: logprobs, samples, and losses that are plain sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from data.samples import Samples
from model.objectives.objective import Prediction, TokenObjective, Totals

if TYPE_CHECKING:
    from torch import Tensor

    from model.objectives.objective import Fields


@dataclass(frozen=True)
class Logprobs(TokenObjective):
    """Reports the next tokens' logprobs. Its loss is −Σ weights · logprobs."""

    def counted(self, samples: Samples, depth: int, mask_documents: bool) -> NDArray[np.bool_]:
        return super().counted(samples, depth, mask_documents) & (depth == 0)

    def sums(self, predictions: Sequence[Prediction], counts: Tensor) -> list[Tensor]:
        return super().sums(predictions, counts.clamp(max=1))

    def token_losses(self, logprobs: Tensor, fields: Fields) -> Tensor:
        return -logprobs * fields.get("weights", 1)

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {"loss": totals.sums[0]}


@dataclass(frozen=True)
class PolicyGradient(Logprobs):
    """`ppo` clips the ratio to the sampler's probability on both sides, and `cispo` from above."""

    loss: str = "importance_sampling"
    low: float = 0.8
    high: float = 1.2

    def token_losses(self, logprobs: Tensor, fields: Fields) -> Tensor:
        advantages = fields["advantages"] * fields.get("weights", 1)
        # A prompt's tokens may have any logprob, and infinity times 0 would not be 0.
        ratios = (logprobs - fields["logprobs"]).where(advantages != 0, 0).exp()
        if self.loss == "cispo":
            return -ratios.detach().clamp(max=self.high) * advantages * logprobs
        gains = ratios * advantages
        if self.loss == "ppo":
            gains = gains.minimum(ratios.clamp(self.low, self.high) * advantages)
        return -gains


@dataclass(frozen=True)
class Sampling(Logprobs):
    """Reports a token for each scored target, by the field `draws`."""

    temperature: float = 1.0

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        prediction.report(prediction.sample(self.temperature, prediction.fields["draws"]))
        return [weight * 0]
