"""What the blocks need of tensor parallelism."""

from collections.abc import Callable

from torch import Tensor

from model.parameters import share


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

    Between blocks, each rank holds all tokens or, with sequence parallelism, its own rows.
    """

    rank = 0
    size = 1
    sequence_parallel = False

    def own_tokens(self, tokens: int) -> slice:
        own = share(tokens, self.rank, self.size)
        return slice(own.start, own.stop)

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

    def logsumexp(self, values: Tensor) -> Tensor:
        """The elementwise logsumexp over the ranks."""
        return values

    def reduce(self, partial: Tensor) -> Tensor:
        return self.start_reduce(partial)()
