"""What the blocks need of tensor parallelism."""

from collections.abc import Callable

from torch import Tensor

from model.parameters import share


class Gathering:
    """A gather that may be started before its result is needed. In this one nothing moves."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def start(self) -> None:
        """Does nothing the second time."""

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
        """Over ranks, in place."""
        return values

    def gather(self, rows: Tensor) -> Tensor:
        """From the form between blocks to all tokens."""
        return rows

    def gathering(self, rows: Tensor) -> Gathering:
        """The same, beside other work."""
        return Gathering(rows)

    def start_reduce(self, partial: Tensor) -> Callable[[], Tensor]:
        """Sum over ranks into the form between blocks. Call the result to wait for it."""
        return lambda: partial

    def logsumexp(self, values: Tensor) -> Tensor:
        """Elementwise over ranks."""
        return values

    def reduce(self, partial: Tensor) -> Tensor:
        return self.start_reduce(partial)()
