"""What losses on preference pairs share. In a row, chosen and rejected documents take turns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.samples import Samples
from model.objectives.objective import Objective, Prediction, Totals, gradient_of

if TYPE_CHECKING:
    from torch import Tensor

REFERENCE = "reference"  # a field that sums, over a document, to its reply's reference logprob


class Replies(NamedTuple):
    """One side of a micro-batch's pairs."""

    total: Tensor  # the sum of a reply's logprobs, or a reward model's score
    length: Tensor
    reference: Tensor  # `total` under the first weights, if the objective `needs_reference`


@dataclass(frozen=True)
class PairObjective(Objective):
    """The mean over a step's pairs. Multi-token layers learn the chosen replies, if at all."""

    terms: ClassVar = "loss", "reward_accuracy", "reward_margin", "trained_tokens"
    reads_pairs: ClassVar = True

    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        raise NotImplementedError

    def rewards(self, replies: Replies) -> Tensor:
        """What the metrics compare."""
        return replies.total - replies.reference

    def counted(self, samples: Samples, depth: int, mask_documents: bool) -> NDArray[np.bool_]:
        counted = super().counted(samples, depth, mask_documents)
        is_chosen = samples.documents[:, :-1] % 2 == 0
        return counted & is_chosen & bool(self.mtp_weight) if depth else counted

    def counts(self, samples: Samples, counted: NDArray[np.bool_]) -> NDArray[np.int64]:
        counts = super().counts(samples, counted)
        counts[:3] = (samples.documents.max(1) + 1).sum() // 2
        return counts

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        """The head runs twice, as a token's weight depends on both whole replies."""
        import torch

        values = prediction.logprobs()
        reference = prediction.fields.get(REFERENCE, torch.zeros_like(values))
        by_token = torch.stack([values, prediction.counted.float(), reference], 1)
        totals, lengths, references = prediction.by_document(by_token).T

        def sides(totals: Tensor) -> list[Replies]:
            return [Replies(totals[n::2], lengths[n::2], references[n::2]) for n in (0, 1)]

        if prediction.trains:
            slopes = gradient_of(lambda totals: self.pair_losses(*sides(totals)), totals)
            prediction.logprobs(-weight * prediction.of_documents(slopes))
        chosen, rejected = sides(totals)
        margins = self.rewards(chosen) - self.rewards(rejected)
        terms = self.pair_losses(chosen, rejected), (margins > 0).float(), margins, values[:0]
        return [term.sum() * prediction.is_first for term in terms]  # all cp ranks have them

    def metrics(self, totals: Totals) -> dict[str, float]:
        return super().metrics(totals) | {"pairs": int(totals.counts[0])}
