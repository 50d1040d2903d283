"""What the blocks need of expert and of context parallelism."""

from collections.abc import Callable

from torch import Tensor


class ExchangeGroup:
    """A group of one rank, where nothing moves. parallel/all_to_all.py has the real one."""

    rank = 0
    size = 1

    def sum(self, values: Tensor) -> Tensor:
        """Over ranks, in place."""
        return values

    def exchange(self, rows: Tensor) -> Tensor:
        """A row for each rank goes out, and one from each comes in."""
        return rows

    def start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """So many rows for and from each rank. Call the result to wait; gradients travel back."""
        return lambda: rows
