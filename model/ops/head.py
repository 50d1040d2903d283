"""The head, which hands the objective a `Prediction` for each depth.

The objective states each token's weight while the head has its logits, so the forward pass also
computes the input's and the weight's gradients.
"""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from model.microbatch import Lesson, Microbatch
from model.ops.context import Context
from model.ops.embedding import VocabularyMatrix
from model.ops.kernels.products import project
from model.ops.prediction import HeadPrediction, ScorePrediction, TokenPrediction
from model.ops.weight_gradients import gradient_buffer


class Head(VocabularyMatrix):
    prediction: type[HeadPrediction] = TokenPrediction

    def __init__(self, context: Context, scale: float = 1.0, cap: float | None = None) -> None:
        """The logits are multiplied by `scale`, and then softly capped."""
        super().__init__(context)
        self.scale, self.cap = scale, cap

    def logits(self, x: Tensor, weight: Tensor, adds_delta: bool = True) -> Tensor:
        """The logits of this rank's part of the vocabulary, including its padding."""
        x = x if self.scale == 1 else x * self.scale
        logits = project(x, weight)
        if adds_delta and self.token_delta is not None:
            own, columns = self.own_tuned
            logits.index_add_(1, columns, x @ self.token_delta[own].T)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def slopes(self, logits: Tensor) -> Tensor | float | None:
        """The derivative of the scaled and capped logits by the raw ones, or None if it is 1."""
        if self.cap:
            return logits.square().mul_(-self.scale / self.cap**2).add_(self.scale)
        return None if self.scale == 1 else self.scale

    def lesson(self, hidden: Tensor) -> Lesson:
        return Lesson(hidden, partial(self.logits, weight=self._lasting_weight, adds_delta=False))

    @cached_property
    def _lasting_weight(self) -> Tensor:
        """A teacher's never changes, and is read outside its own forward pass."""
        if self.token_delta is not None:
            own, rows = self.own_tuned
            return self.weight.index_add(0, rows, self.token_delta[own])
        return self.weight.clone() if self.context.frees_weights else self.weight.detach()

    def forward(self, batch: Microbatch, *hiddens: Tensor) -> tuple[Tensor, Tensor]:
        """The objective's sums, and an empty tensor from which backward starts.

        The gradients are fixed by then. So the sums take none, and the other has no element that
        a loss could be built on.
        """
        if not torch.is_grad_enabled():
            sums = _sums(
                batch, [self.prediction(self, batch, *each) for each in enumerate(hiddens)]
            )
            return sums, sums[:0]
        trained = self.weight if self.token_delta is None else self.token_delta
        outputs: tuple[Tensor, Tensor] = _HeadWithGradients.apply(trained, self, batch, *hiddens)
        return outputs


class ScoreHead(Head):
    """A reward model's: one row, which every tp rank has."""

    prediction = ScorePrediction


class _HeadWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, trained: Tensor, head: Head, batch: Microbatch, *hiddens: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight_grad, for_autograd = (
            gradient_buffer(trained) if trained.requires_grad else (None, None)
        )
        predictions = [
            head.prediction(head, batch, depth, hidden, True, weight_grad)
            for depth, hidden in enumerate(hiddens)
        ]
        sums = _sums(batch, predictions)
        assert all(each.hidden_grad is not None for each in predictions), "no weights were given"
        ctx.save_for_backward(for_autograd, *(each.hidden_grad for each in predictions))
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return sums, sums.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        weight_grad, *hidden_grads = ctx.saved_tensors
        return weight_grad, None, None, *hidden_grads


def _sums(batch: Microbatch, predictions: list[HeadPrediction]) -> Tensor:
    assert batch.loss is not None
    return torch.stack(batch.loss.objective.sums(predictions, batch.loss.counts()))
