"""What the routers are told about a micro-batch, and what they note during a step."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
# Takes a router's name, its tokens' places in the step, their biased scores, and the [2, tokens,
# top_k] top experts with and without the bias. Returns those that the router must use.
Observer = Callable[[str, Tensor, Tensor, Tensor], Tensor]


class Usage(NamedTuple):
    """A router's sums over each sample's real tokens, as [samples, experts] in fp32."""

    chosen: Tensor  # how many of this rank's tokens go to the expert
    # How many of all ranks' tokens would without the bias, which the balance loss cannot move.
    favoured: Tensor
    shares: Tensor  # this rank's scores, each token's scaled to sum to 1


class Tally:
    """One rank's expert loads and balance losses in one step. They are added up when it ends."""

    def __init__(self, real_tokens: Callable[[], Tensor]) -> None:
        """`real_tokens` counts each depth's non-padding tokens over all ranks. It may block."""
        self.real_tokens = real_tokens
        self._chosen: dict[str, list[Tensor]] = defaultdict(list)
        self._by_depth: dict[int, list[Usage]] = defaultdict(list)

    def add(self, name: str, depth: int, usage: Usage) -> None:
        self._chosen[name].append(usage.chosen)
        self._by_depth[depth].append(usage)

    def loads(self) -> dict[str, Tensor]:
        """For each router, the number of tokens that each of its experts got."""
        chosen = self._chosen.items()
        return {name: torch.cat(own).sum(0, dtype=torch.int64) for name, own in chosen}

    def balance_losses(self) -> list[Tensor]:
        """This rank's terms of the balance loss. Over all ranks, they sum to all layers' losses.

        In a balanced sample, each token adds 1 before the division by the step's tokens.
        """
        losses = []
        for depth, usages in self._by_depth.items():
            favoured = torch.cat([usage.favoured for usage in usages])
            shares = torch.cat([usage.shares for usage in usages])
            rates = favoured / favoured.sum(1, keepdim=True).clamp(min=1)
            total = (shares * rates).sum() * shares.shape[1]
            losses.append(total / self.real_tokens()[depth].clamp(min=1))
        return losses


@dataclass(frozen=True)
class Routing:
    """A micro-batch's routing state. Outside training it is empty, and routers record nothing."""

    # [depths, tokens]: True where a token is not padding.
    real: Tensor = field(default_factory=lambda: torch.empty(0))
    tally: Tally = field(default_factory=lambda: Tally(lambda: torch.empty(0)))
    recomputes: bool = False
    observer: Observer | None = None
    first_token: int = 0  # the micro-batch's offset among this dp rank's tokens in the step
    # Where this cp rank's tokens lie in the micro-batch.
    places: Tensor = field(default_factory=lambda: torch.empty(0))
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return self.real.dim() == 2

    def of_samples(self, part: slice, own: slice) -> "Routing":
        """Cut one micro-batch out of a step's routing (`real` is [depths, samples, seq_len])."""
        real, first = self.real[:, part].flatten(1)[:, own], part.start * self.real.shape[2]
        places = torch.arange(own.start, own.stop, device=real.device)
        return replace(self, real=real, first_token=first, places=places, _kept={})

    def once(self, key: Hashable, decide: Callable[[], Value]) -> Value:
        """Cache the forward pass's result for recompute, so that no token is counted twice."""
        if key in self._kept:
            kept: Value = self._kept.pop(key)
            return kept
        value = decide()
        if self.recomputes:
            self._kept[key] = value
        return value
