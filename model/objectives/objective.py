"""What an objective gets from the head, and what the engine and the trainer ask of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from data.samples import Samples, ahead
from model.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

    Fields = dict[str, Tensor]
    # One number, one for each target, or a function of a chunk's logprobs and fields.
    Weights = Tensor | Callable[[Tensor, Fields], Tensor]


class Prediction(Protocol):
    """The head's view of one depth of a micro-batch. Depth k predicts the token k + 1 ahead.

    Tensors have an entry for each of this cp rank's targets, which is 0 where that does not count.
    A reward model's head gives its score in the place of a logprob.
    """

    trains: bool  # else nothing needs a gradient
    counted: Tensor
    fields: Fields  # those of the samples, and `targets`
    is_first: bool  # of the cp ranks

    def logprobs(self, weights: Weights | None = None, z_weight: float = 0.0) -> Tensor:
        """Give `weights` in one call, for the gradient of Σ weights · (z_weight · log²Z − logprob).

        The logits exist for one chunk at a time, so that is made here and not by autograd.
        """
        ...

    def distill(
        self, weights: Tensor, z_weight: float, kl_weight: Tensor, temperature: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        """`logprobs`, and KL(teacher ‖ model), which the gradient has `kl_weight` times.

        The teacher knows the first `rows` ids.
        """
        ...

    def by_document(self, values: Tensor) -> Tensor:
        """From [tokens, n] to each document's sums over all cp ranks. It needs `reads_pairs`."""
        ...

    def of_documents(self, values: Tensor) -> Tensor:
        """Each token's document's value."""
        ...

    def sample(self, temperature: float, draws: Tensor) -> Tensor:
        """The id at which the cumulated probability passes each draw, or at 0 the likeliest."""
        ...

    def report(self, values: Tensor) -> None:
        """Leave a number for each token in the micro-batch, for the engine's caller."""

    def teach(self) -> None:
        """Leave in the micro-batch what a student needs to compute these logits."""


class Totals(NamedTuple):
    """An objective's terms over all ranks and micro-batches. The first term's mean is the loss."""

    sums: list[float]
    counts: list[float]

    @property
    def means(self) -> list[float]:
        return [total / max(count, 1) for total, count in zip(*self, strict=True)]


@dataclass(frozen=True)
class Objective:
    """A loss made of terms, each a sum over micro-batches divided by a count.

    The counts cover the samples of all ranks, so no split of the samples changes the result. Its
    own terms are followed by one for each multi-token layer, whose cross-entropies are averaged and
    added `mtp_weight` times. A subclass's fields are its keys under `objective`.
    """

    mtp_weight: float = 0.1
    z_weight: float = 0.0

    terms: ClassVar[tuple[str, ...]] = ("loss",)  # as metrics name their means
    reads_pairs: ClassVar[bool] = False
    head: ClassVar[str] = "tokens"  # the value of `model.head`
    tuning_rates: ClassVar[tuple[float, float]] = 2e-5, 3e-4  # for all weights, and for LoRA

    @property
    def needs_reference(self) -> bool:
        """Whether the samples need a field with each reply's logprob under the first weights."""
        return False

    @property
    def taught_by(self) -> Architecture | None:
        return None

    def num_terms(self, depths: int) -> int:
        return len(self.terms) + depths - 1

    def counted(self, samples: Samples, depth: int, mask_documents: bool) -> NDArray[np.bool_]:
        """[samples, seq_len]: whether the target of each position carries a loss."""
        exists = samples.has_token_ahead(depth + 1, mask_documents)
        return exists if samples.scored is None else exists & ahead(samples.scored, depth + 1)

    def counts(self, samples: Samples, counted: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Each term's count in one dp rank's samples. `counted` is [depths, samples, seq_len]."""
        first, *deeper = counted.sum((1, 2))
        return np.array([*[first] * len(self.terms), *deeper])

    def sums(self, predictions: Sequence[Prediction], counts: Tensor) -> list[Tensor]:
        """Each term's sum in a micro-batch."""
        (first, *deeper), weights = predictions, counts.clamp(min=1).float().reciprocal_()
        if deeper:
            weights[len(self.terms) :] *= self.mtp_weight / len(deeper)
        return self.own_sums(first, weights[0]) + [
            -prediction.logprobs(weight, self.z_weight).sum()
            for prediction, weight in zip(deeper, weights[len(self.terms) :], strict=True)
        ]

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        """The sums of `terms`. It must give the prediction the gradient of `weight` · the first."""
        raise NotImplementedError

    def metrics(self, totals: Totals) -> dict[str, float]:
        """What the run logs."""
        own, means = len(self.terms), totals.means
        metrics = dict(zip(self.terms, means, strict=False))
        metrics["trained_tokens"] = int(totals.counts[own - 1])
        return metrics | {"mtp_loss": fmean(means[own:])} if any(totals.counts[own:]) else metrics


@dataclass(frozen=True)
class TokenObjective(Objective):
    """The mean of a loss that each token has by itself."""

    def token_losses(self, logprobs: Tensor, fields: Fields) -> Tensor:
        raise NotImplementedError

    def own_sums(self, prediction: Prediction, weight: Tensor) -> list[Tensor]:
        def weights(logprobs: Tensor, fields: Fields) -> Tensor:
            return -weight * gradient_of(lambda own: self.token_losses(own, fields), logprobs)

        prediction.report(logprobs := prediction.logprobs(weights))
        return [self.token_losses(logprobs, prediction.fields).where(prediction.counted, 0).sum()]


def gradient_of(losses: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """The gradient of the losses' sum. Its small graph must not join what a stage offloads."""
    import torch

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        values = values.detach().requires_grad_()
        return torch.autograd.grad(losses(values).sum(), values)[0]
