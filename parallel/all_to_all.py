"""The all-to-all of expert and of context parallelism."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model.ops.groups import ExchangeGroup
from parallel.paired_passes import PairedPasses


class AllToAllGroup(ExchangeGroup):
    def __init__(self, group: dist.ProcessGroup, pair: PairedPasses, on_node: int = 1) -> None:
        self._pair, self.on_node = pair, on_node
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, group=self.group)
        return values

    def exchange(self, rows: Tensor) -> Tensor:
        arrived = torch.empty_like(rows)
        dist.all_to_all_single(arrived, rows, group=self.group)
        return arrived

    def start_exchange(
        self, rows: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """Start the all-to-all and return its wait.

        Compute between the two calls overlaps the transfer, in backward too.
        """
        transfer = _Transfer(self.group, self._pair, sent, received)
        return partial(_Wait.apply, _Start.apply(rows, transfer), transfer)


class _Transfer:
    def __init__(
        self, group: dist.ProcessGroup, pair: PairedPasses, sent: list[int], received: list[int]
    ) -> None:
        self._pair = pair
        self._group, self._sizes = group, (received, sent)
        self._under_way: list[tuple[dist.Work, Tensor, int]] = []

    def start(self, rows: Tensor, back: bool) -> Tensor:
        incoming, outgoing = self._sizes[::-1] if back else self._sizes
        arriving = rows.new_empty(sum(incoming), *rows.shape[1:])
        work = dist.all_to_all_single(
            arriving, rows.detach().contiguous(), incoming, outgoing, self._group, async_op=True
        )
        self._under_way.append((work, arriving, self._pair.switches))
        return arriving.detach()

    def wait(self) -> Tensor:
        work, arrived, switches = self._under_way.pop()
        if switches == self._pair.switches:  # no compute has overlapped this transfer yet
            self._pair.pause()
        work.wait()
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.start(rows, back=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.start(grad, back=True)
        return grad, None
