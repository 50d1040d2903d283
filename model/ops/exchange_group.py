"""What the blocks need of expert and of context parallelism."""

from collections.abc import Callable

from torch import Tensor


class ExchangeGroup:
    """A group of one rank, where nothing moves. parallel/all_to_all.py has the real one."""

    rank = 0
    size = 1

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
