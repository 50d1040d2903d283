"""What the routers are told about a micro-batch, and what they note during a step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
# Is shown a router's name, which of the step's tokens it has, their biased scores, and its
# [2, tokens, top_k] choices and favourites. Gives those that the router is to use.
Observer = Callable[[str, slice, Tensor, Tensor], Tensor]


class Tally:
    """Of one rank in one step, by the routers' names."""

    def __init__(self, real_tokens: Callable[[], Tensor]) -> None:
        """`real_tokens` gives their number at each depth, over all ranks. It may have to wait."""
        self._real_tokens = real_tokens
        self.loads: dict[str, Tensor] = {}
        self._losses: dict[int, Tensor] = {}

    def add(self, name: str, depth: int, load: Tensor, balance_loss: Tensor) -> None:
        self.loads[name] = load + self.loads.get(name, 0)
        self._losses[depth] = balance_loss + self._losses.get(depth, 0)

    def share_of(self, depth: int) -> Callable[[], Tensor]:
        """What one token counts in the step's mean."""
        return lambda: self._real_tokens()[depth].clamp(min=1).reciprocal()

    def balance_losses(self) -> list[Tensor]:
        """Summed over ranks, these are the sum of all layers' losses."""
        return [loss * self.share_of(depth)() for depth, loss in self._losses.items()]


@dataclass(frozen=True)
class Routing:
    """Outside training it is empty, and routers only choose."""

    real: Tensor = field(default_factory=lambda: torch.empty(0))  # [depths, tokens]: no padding
    tally: Tally = field(default_factory=lambda: Tally(lambda: torch.empty(0)))
    recomputes: bool = False
    observer: Observer | None = None
    first_token: int = 0  # among those that this dp rank has in the step
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return self.real.dim() == 2

    def of_samples(self, part: slice, own: slice) -> "Routing":
        """From a step's, whose `real` is [depths, samples, seq_len], a micro-batch's `own`."""
        real, first = self.real[:, part].flatten(1)[:, own], part.start * self.real.shape[2]
        return replace(self, real=real, first_token=first + own.start, _kept={})

    def once(self, key: Hashable, decide: Callable[[], Value]) -> Value:
        """Recompute gets what the forward pass has decided, and so counts no token again."""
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
