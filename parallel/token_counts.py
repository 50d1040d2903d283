"""A step's numbers of tokens over all dp ranks, by which its losses are divided."""

import torch.distributed as dist
from torch import Tensor

from parallel.activity import ActivityLog


class TokenCounts:
    """The all-reduce queues behind the weights' all-gather, so it is awaited late."""

    def __init__(self, own: Tensor, dp: dist.ProcessGroup, activity: ActivityLog) -> None:
        self._counts, self._activity = own, activity
        self._summing = dist.all_reduce(own, group=dp, async_op=True) if dp.size() > 1 else None

    def wait(self) -> Tensor:
        if self._summing:
            with self._activity.waiting_for("the token counts of the other dp ranks"):
                self._summing.wait()
            self._summing = None
        return self._counts
