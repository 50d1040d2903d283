"""What the blocks need of expert parallelism."""

from collections.abc import Callable

from torch import Tensor


class ExpertGroup:
    """A group of one rank, where nothing moves. parallel/experts.py has the real all-to-all."""

    rank = 0
    size = 1

    def exchange(self, rows: Tensor) -> Tensor:
        """A row for each rank goes out, and one from each comes in."""
        return rows

    def start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """So many rows for and from each rank. Call the result to wait; gradients travel back."""
        return lambda: rows
