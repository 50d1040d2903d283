"""What the routers are told about a micro-batch, and what they note during a step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
# Takes a router's name, its slice of the step's tokens, their biased scores, and the [2, tokens,
# top_k] top experts with and without the bias. Returns those that the router must use.
Observer = Callable[[str, slice, Tensor, Tensor], Tensor]


class Tally:
    """One rank's expert loads and balance losses in one step."""

    def __init__(self, real_tokens: Callable[[], Tensor]) -> None:
        """`real_tokens` counts each depth's non-padding tokens over all ranks. It may block."""
        self._real_tokens = real_tokens
        self.loads: dict[str, Tensor] = {}
        self._losses: dict[int, Tensor] = {}

    def add(self, name: str, depth: int, load: Tensor, balance_loss: Tensor) -> None:
        self.loads[name] = load + self.loads.get(name, 0)
        self._losses[depth] = balance_loss + self._losses.get(depth, 0)

    def share_of(self, depth: int) -> Callable[[], Tensor]:
        """A function that returns the weight of one token in the step's mean."""
        return lambda: self._real_tokens()[depth].clamp(min=1).reciprocal()

    def balance_losses(self) -> list[Tensor]:
        """This rank's terms of the balance loss. Over all ranks, they sum to all layers' losses."""
        return [loss * self.share_of(depth)() for depth, loss in self._losses.items()]


@dataclass(frozen=True)
class Routing:
    """A micro-batch's routing state. Outside training it is empty, and routers record nothing."""

    # [depths, tokens]: True where a token is not padding.
    real: Tensor = field(default_factory=lambda: torch.empty(0))
    tally: Tally = field(default_factory=lambda: Tally(lambda: torch.empty(0)))
    recomputes: bool = False
    observer: Observer | None = None
    first_token: int = 0  # the offset among this dp rank's tokens in the step
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return self.real.dim() == 2

    def of_samples(self, part: slice, own: slice) -> "Routing":
        """Cut one micro-batch out of a step's routing (`real` is [depths, samples, seq_len])."""
        real, first = self.real[:, part].flatten(1)[:, own], part.start * self.real.shape[2]
        return replace(self, real=real, first_token=first + own.start, _kept={})

    def once(self, key: Hashable, decide: Callable[[], Value]) -> Value:
        """Cache the forward pass's result for recompute, so that no token is counted twice."""
        if key in self._kept:
            kept: Value = self._kept.pop(key)
            return kept
        value = decide()
        if self.recomputes:
            self._kept[key] = value
        return value

    def observe(self, name: str, own: slice, scores: Tensor, *picks: Tensor) -> tuple[Tensor, ...]:
        assert self.observer
        tokens = slice(self.first_token + own.start, self.first_token + own.stop)
        return self.observer(name, tokens, scores, torch.stack(picks)).unbind()
