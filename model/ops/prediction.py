"""What the head computes for an objective. Logits exist for one chunk of tokens at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from model.microbatch import NO_TARGET, Microbatch
from model.objectives.objective import Prediction
from model.ops.embedding import own_rows, own_vocabulary
from model.ops.groups import TensorGroup
from model.ops.kernels.products import project
from model.parameters import share
from model.tiles import head_chunk_tokens

if TYPE_CHECKING:
    from model.objectives.objective import Weights


class HeadPrediction(Prediction):
    """What all heads share: only scored tokens are computed, and each tp rank has all of them."""

    def __init__(
        self,
        head: Any,
        batch: Microbatch,
        depth: int,
        hidden: Tensor,
        trains: bool = False,
        weight_grad: Tensor | None = None,
    ) -> None:
        """It adds to `weight_grad`: the gradient of the head's weight, or of its `token_delta`."""
        self.head, self.context, self.batch, self.hidden = head, head.context, batch, hidden
        self.targets = batch.targets[depth]
        self.counted = self.targets != NO_TARGET
        self.fields = batch.fields | {"targets": self.targets}
        self.scored = batch.scored[depth] if batch.scored else None
        self.trains, self.weight_grad, self.is_first = trains, weight_grad, not self.context.cp.rank
        self.hidden_grad: Tensor | None = None

    @cached_property
    def x(self) -> Tensor:
        return self.of_scored(self.context.tp.gather(self.hidden))

    def of_scored(self, values: Tensor) -> Tensor:
        return values if self.scored is None else values.index_select(0, self.scored)

    def for_all_tokens(self, values: Tensor) -> Tensor:
        if self.scored is None:
            return values
        everyone = values.new_zeros(len(self.targets), *values.shape[1:])
        return everyone.index_copy_(0, self.scored, values)

    def by_document(self, values: Tensor) -> Tensor:
        assert self.batch.numbering
        numbers, count = self.batch.numbering
        sums = values.new_zeros(count + 1, values.shape[1], dtype=self.context.sum_dtype)
        total: Tensor = self.context.cp.sum(sums.index_add_(0, numbers, values.to(sums.dtype)))
        return total[:count].float()

    def of_documents(self, values: Tensor) -> Tensor:
        assert self.batch.numbering
        return pad(values, (0, 1))[self.batch.numbering.of_tokens]

    def report(self, values: Tensor) -> None:
        self.batch.reports.append(values)

    def teach(self) -> None:
        self.batch.lessons.append(self.head.lesson(self.hidden))

    def distill(
        self, weights: Tensor, z_weight: float, kl_weight: Tensor, temperature: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def sample(self, temperature: float, draws: Tensor) -> Tensor:
        raise NotImplementedError


class ScorePrediction(HeadPrediction):
    def logprobs(self, weights: Weights | None = None, z_weight: float = 0.0) -> Tensor:
        x, row, tp = self.x.float(), self.head.weight.float(), self.context.tp
        if self.trains and weights is not None:
            assert isinstance(weights, Tensor)
            grad = -self.of_scored(self.counted * weights)[:, None]
            x_grad = (grad * row * (tp.rank == 0)).to(self.hidden.dtype)  # the ranks' are summed
            self.hidden_grad = tp.reduce(self.for_all_tokens(x_grad))
            if self.weight_grad is not None:
                self.weight_grad.addmm_(grad.T, x)
        scores: Tensor = self.for_all_tokens(x @ row[0]) * self.counted
        return scores


class _Backward(NamedTuple):
    """What a chunk of tokens needs to make its gradients."""

    input_grad: Tensor  # to fill
    token_weights: Callable[[Tensor], Tensor]  # from the chunk's logprobs
    z_weight: float


# From a chunk and its logits to what a second loss adds to their gradient.
_Beside = Callable[[slice, Tensor], Tensor]


class TokenPrediction(HeadPrediction):
    def logprobs(self, weights: Weights | None = None, z_weight: float = 0.0) -> Tensor:
        return self._run(weights, z_weight)

    def distill(
        self, weights: Tensor, z_weight: float, kl_weight: Tensor, temperature: float, rows: int
    ) -> tuple[Tensor, Tensor]:
        (lesson,), tp, kernels = self.batch.lessons, self.context.tp, self.context.kernels
        taught_x, counted = self.of_scored(tp.gather(lesson.hidden)), self.of_scored(self.counted)
        own, divergences = own_vocabulary(self.context), kl_weight.new_empty(len(taught_x))

        def divergence(chunk: slice, logits: Tensor) -> Tensor:
            known = len(range(own.start, min(own.stop, rows)))
            both = logits[:, : len(own)], lesson.logits(taught_x[chunk])[:, :known]
            log_sums = torch.stack([kernels.log_sums(each, temperature) for each in both])
            scales = counted[chunk, None] * kl_weight
            found: tuple[Tensor, Tensor] = kernels.divergence(
                *both, *tp.stack(log_sums).logsumexp(0), scales, temperature
            )
            divergences[chunk], grad = found
            return grad

        logprobs = self._run(weights, z_weight, divergence)
        return logprobs, self.for_all_tokens(tp.sum(divergences) * counted)

    def sample(self, temperature: float, draws: Tensor) -> Tensor:
        """On the host and in fp64, so that neither tp nor the device changes the sums."""
        tp, size = self.context.tp, self.context.architecture.vocab_size
        widths = [len(share(size, rank, tp.size)) for rank in range(tp.size)]
        chosen, draws = [torch.empty(0)], self.of_scored(draws).cpu()
        for chunk in self._chunks(64):
            own = self.head.logits(self.x[chunk], self.head.weight)[:, : widths[tp.rank]]
            parts = tp.stack(pad(own, (0, max(widths) - own.shape[1]))).cpu()
            logits = torch.cat([p[:, :n] for p, n in zip(parts, widths, strict=True)], 1).double()
            if temperature:
                below = (logits / temperature).softmax(1).cumsum(1) <= draws[chunk, None]
                chosen.append(below.sum(1).clamp(max=size - 1))
            else:
                chosen.append(logits.argmax(1))
        return self.for_all_tokens(torch.cat(chosen).to(self.x.device, torch.float32))

    def _chunks(self, size: int) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, len(self.x), size))

    def _run(
        self, weights: Weights | None, z_weight: float, beside: _Beside | None = None
    ) -> Tensor:
        x, counted = self.x, self.of_scored(self.counted)
        trains = self.trains and weights is not None
        rows, present = own_rows(self.of_scored(self.targets), self.context)
        x_grad = torch.empty_like(x if trains else x[:0])
        logprobs = x.new_empty(len(x), 1, dtype=torch.float32)
        if isinstance(weights, Tensor):
            known = self.of_scored(self.counted * weights)
        elif trains:
            fields = {name: self.of_scored(values) for name, values in self.fields.items()}

        def token_weights(own: slice, logprobs: Tensor) -> Tensor:
            if not callable(weights):
                return known[own, None]
            found = weights(logprobs[:, 0], {name: values[own] for name, values in fields.items()})
            return found.where(counted[own], 0)[:, None]

        size = head_chunk_tokens(len(self.targets), taught=bool(beside))
        for own in self._chunks(size):
            backward = _Backward(x_grad[own], partial(token_weights, own), z_weight)
            self._run_chunk(
                *(x[own], rows[own, None], present[own], logprobs[own]),
                backward if trains else None,
                partial(beside, own) if beside else None,
            )
        if trains:
            self.hidden_grad = self.context.tp.reduce(self.for_all_tokens(x_grad))
            del self.x  # the other depths need its room
        return self.for_all_tokens(logprobs[:, 0].mul_(counted))

    def _run_chunk(
        self,
        x: Tensor,
        columns: Tensor,
        present: Tensor,
        logprobs: Tensor,
        backward: _Backward | None,
        beside: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """Fill `logprobs`. A target is in this tp rank's `columns` if it is `present`."""
        head, context = self.head, self.context
        logits = head.logits(x, head.weight)
        slopes = head.slopes(logits) if backward else None
        added = beside(logits) if beside else None
        if (vocabulary := len(own_vocabulary(context))) < len(head.weight):  # the rest is padding
            logits[:, vocabulary:].fill_(-math.inf)
        target_logits = logits.gather(1, columns)
        exponentials, top, total = context.kernels.exponentiate(logits)
        target_logits, normalizer = _over_vocabulary(target_logits, present, top, total, context.tp)
        torch.sub(target_logits - top, normalizer, out=logprobs)
        if not backward:
            return
        scale = backward.token_weights(logprobs)
        target_weights = scale * present
        if backward.z_weight:  # the gradient of log Z is also the softmax
            scale = scale * (1 + 2 * backward.z_weight * (top + normalizer))
        scale = scale / normalizer.exp_()
        context.kernels.logit_gradient(logits, exponentials, top, scale, columns, target_weights)
        if added is not None:
            logits[:, :vocabulary].add_(added)
        self._backward(x, logits if slopes is None else logits.mul_(slopes), backward.input_grad)

    def _backward(self, x: Tensor, logits_grad: Tensor, input_grad: Tensor) -> None:
        head = self.head
        input_grad.copy_(project(logits_grad, head.weight.T))
        if self.weight_grad is None:
            return
        if head.token_delta is None:
            head.context.kernels.add_product(self.weight_grad, logits_grad, x)
            return
        tuned, columns = head.own_tuned
        tuned_grad = logits_grad.index_select(1, columns)
        input_grad.addmm_(tuned_grad, head.token_delta[tuned])
        self.weight_grad[tuned].addmm_(tuned_grad.T.float(), x.float())


def _over_vocabulary(
    target_logits: Tensor, present: Tensor, top: Tensor, total: Tensor, tp: TensorGroup
) -> tuple[Tensor, Tensor]:
    """The targets' logits, and the logsumexp over all tp ranks minus this rank's largest logit."""
    if tp.size == 1:
        return target_logits, total.log()
    own = torch.stack([target_logits.float() * present, top + total.log()])
    all_target_logits, log_sums = tp.stack(own).unbind(1)
    return all_target_logits.sum(0), log_sums.logsumexp(0) - top
