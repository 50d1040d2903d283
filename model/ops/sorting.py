"""Maps between tokens and rows sorted by expert. A token has one row per chosen expert."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class Sorting(NamedTuple):
    slots: Tensor  # [rows]: which of the flattened [tokens, top_k] choices each row is
    tokens: Tensor  # [rows]: the token that each row belongs to
    places: Tensor  # [tokens, top_k]: the row of each choice

    @classmethod
    def of(cls, slots: Tensor, top_k: int) -> Self:
        rows = torch.arange(len(slots), device=slots.device)
        places = torch.empty_like(slots).scatter_(0, slots, rows)
        return cls(slots, slots // top_k if top_k > 1 else slots, places.view(-1, top_k))

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def collect(self, rows: Tensor) -> Tensor:
        """Sum each token's rows. Unlike index_add, this is deterministic and sums in fp32."""
        if self.places.shape[1] == 1:
            return rows.index_select(0, self.places[:, 0])
        return embedding_bag(self.places, rows.detach(), mode="sum")


class Groups(NamedTuple):
    """Which rows are each expert's."""

    ends: Tensor  # int32
    starts_on_host: list[int] | None  # of all experts but the first, if the host knows them

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        assert self.starts_on_host is not None
        return rows.tensor_split(self.starts_on_host)


class SpreadRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return sorting.spread(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.sorting.collect(grad), None


class CollectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return sorting.collect(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.sorting.spread(grad), None
