"""A reward model: the Bradley-Terry loss on one score for each document."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from data.samples import Samples
from model.objectives.pairs import PairObjective, Replies

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Reward(PairObjective):
    center_weight: float = 0.0
    pad_id: int = -1

    head: ClassVar = "score"
    tuning_rates: ClassVar = 1e-5, 1e-4

    def counted(self, samples: Samples, depth: int, mask_documents: bool) -> NDArray[np.bool_]:
        """Where transformers' classifiers read: at the last token that is not `pad_id`."""
        documents = samples.documents[:, :-1]
        rows, places = np.nonzero((documents >= 0) & (samples.tokens[:, :-1] != self.pad_id))
        is_last = (np.diff(rows, append=-1) != 0) | (
            np.diff(documents[rows, places], append=-1) != 0
        )
        counted = np.zeros(documents.shape, bool)
        counted[rows[is_last], places[is_last]] = True
        return counted

    def pair_losses(self, chosen: Replies, rejected: Replies) -> Tensor:
        from torch.nn.functional import logsigmoid

        off_center = (chosen.total + rejected.total).square()
        return self.center_weight * off_center - logsigmoid(chosen.total - rejected.total)
