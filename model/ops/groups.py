"""What the blocks need of tensor, context and expert parallelism."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from model.parameters import share

# Maps each row on its own. It writes its result to the second tensor, if it is given one.
RowWise = Callable[[Tensor, Tensor | None], Tensor]


class Gathering:
    """A gather that may be started before its result is needed. This base class is a no-op."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def start(self) -> None:
        """Start the all-gather, unless it has started already."""

    def wait(self) -> Tensor:
        return self.rows


class TensorGroup:
    """A group of one rank, where nothing moves. parallel/tensor.py has the real collectives.

    Between blocks, each rank holds all tokens or, with sequence parallelism, its `own` rows.
    """

    rank = 0
    size = 1
    sequence_parallel = False

    def own(self, values: Tensor) -> Tensor:
        """This rank's rows of all tokens. With sequence parallelism, they may not be one run."""
        own = share(len(values), self.rank, self.size)
        return values[own.start : own.stop]

    def sum(self, values: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        return values

    def gather(self, rows: Tensor) -> Tensor:
        """All-gather the tokens, if sequence parallelism splits them."""
        return rows

    def gathering(self, rows: Tensor) -> Gathering:
        """Like `gather`, but it can overlap other work."""
        return Gathering(rows)

    def start_reduce(self, partial: Tensor) -> Callable[[], Tensor]:
        """Start an all-reduce, or a reduce-scatter with sequence parallelism. Returns its wait."""
        return lambda: partial

    def gather_for(self, product: RowWise, rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """`gather`, and the product of its result, which has this width. The two overlap."""
        whole = self.gather(rows)
        return whole, product(whole, None)

    def start_reduce_of(self, product: RowWise, x: Tensor, width: int) -> Callable[[], Tensor]:
        """`start_reduce` for the product of `x`, which has this width. The two overlap."""
        return self.start_reduce(product(x, None))

    def stack(self, values: Tensor) -> Tensor:
        """All-gather along a new first dimension."""
        return values[None]

    def reduce(self, partial: Tensor) -> Tensor:
        return self.start_reduce(partial)()


class ExchangeGroup:
    """A group of one rank, where nothing moves. parallel/all_to_all.py has the real one."""

    rank = 0
    size = 1
    on_node = 1  # if the group spans nodes, how many consecutive ranks share one

    def sum(self, values: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        return values

    def exchange(self, rows: Tensor) -> Tensor:
        """Send one row to each rank, and receive one from each."""
        return rows

    def start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """Start an all-to-all with these row counts per rank.

        Call the result to wait for it. It is differentiable.
        """
        return lambda: rows


def own_share(x: Tensor, tp: TensorGroup) -> Tensor:
    """This rank's near-equal share of the tokens. With sequence parallelism, that is `x` itself."""
    if tp.size == 1 or tp.sequence_parallel:
        return x
    share: Tensor = _OwnShare.apply(x, tp)
    return share


def join_shares(share: Tensor, tokens: int, tp: TensorGroup) -> Tensor:
    if tp.size == 1 or tp.sequence_parallel:
        return share
    joined: Tensor = _Join.apply(share, tokens, tp)
    return joined


def all_tokens(x: Tensor, tp: TensorGroup) -> Tensor:
    """Give each tp rank all tokens, for its own heads. Backward sums over the ranks."""
    if tp.size == 1:
        return x
    gathered: Tensor = _AllTokens.apply(x, tp)
    return gathered


def summed(x: Tensor, tp: TensorGroup) -> Tensor:
    """The sum over the tp ranks, of which each uses another part. So backward sums too."""
    total: Tensor = _Summed.apply(x, tp)
    return total


def _among_zeros(rows: Tensor, tokens: int, tp: TensorGroup) -> Tensor:
    """All tokens, with this rank's in their place. Only for tp without sequence parallelism."""
    own = share(tokens, tp.rank, tp.size)
    return pad(rows, (0, 0, own.start, tokens - own.stop))


class _OwnShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: TensorGroup) -> Tensor:
        ctx.tokens, ctx.tp = len(x), tp
        return tp.own(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.reduce(_among_zeros(grad, ctx.tokens, ctx.tp)), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, tokens: int, tp: TensorGroup) -> Tensor:
        ctx.tp = tp
        return tp.reduce(_among_zeros(share, tokens, tp))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.tp.own(grad), None, None


class _AllTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: TensorGroup) -> Tensor:
        ctx.tp = tp
        return tp.gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.reduce(grad.clone(memory_format=torch.contiguous_format)), None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: TensorGroup) -> Tensor:
        ctx.tp = tp
        return tp.sum(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.sum(grad.clone(memory_format=torch.contiguous_format)), None
