"""Transfers between pipeline ranks: one channel per direction, matched by order, without tags."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.device import platform_of
from parallel.mesh import NO_TIMEOUT, Mesh
from parallel.schedule.program import SEND_PASSES


class Links:
    def __init__(self, mesh: Mesh, stage_ranks: Sequence[int]) -> None:
        self.rank = mesh["pp"].rank()
        # NCCL gives each pair in a group one stream. Two groups keep the directions apart.
        everyone, platform = range(mesh["pp"].size()), platform_of(mesh.device.type)
        self._upward, self._downward = (
            mesh.across_pipeline(everyone, platform.link_options(NO_TIMEOUT)) for _ in range(2)
        )
        # Gloo reports the end of a send only to a thread that waits for it.
        self._waiters: dict[int, ThreadPoolExecutor] = {}
        self._waited: list[Future[bool]] = []
        # On an accelerator: each send, with the number of the pass that waits for it.
        self._in_flight: deque[tuple[int, dist.Work, Tensor]] = deque()
        self._next_pass = 0

        # NCCL connects a pair on first use and blocks meanwhile, so all connect now, in one order.
        pairs = {(a, b) for a, b in pairwise(stage_ranks) if a != b}
        for source, target in sorted(pairs | {(b, a) for a, b in pairs}):
            if self.rank == source:
                self.send(torch.zeros(1, device=mesh.device), target).wait()
                if mesh.device.type == "cpu":
                    self._waiters[target] = ThreadPoolExecutor(1, "send")
            elif self.rank == target:
                self.receive(torch.empty(1, device=mesh.device), source).wait()

    def receive(self, buffer: Tensor, peer: int) -> dist.Work:
        work = dist.irecv(buffer, group=self._channel(peer, self.rank), group_src=peer)
        assert work is not None
        return work

    def send(self, tensor: Tensor, peer: int) -> dist.Work:
        work = dist.isend(tensor, group=self._channel(self.rank, peer), group_dst=peer)
        assert work is not None
        return work

    def send_and_release(self, tensor: Tensor, peer: int) -> None:
        """Send without waiting. The tensor is held until the send has ended."""
        work = self.send(tensor, peer)
        if peer in self._waiters:
            self._waited.append(self._waiters[peer].submit(work.wait))
        else:
            self._in_flight.append((self._next_pass + SEND_PASSES, work, tensor))

    def release_sent(self, before_waiting: Callable[[], None] = lambda: None) -> None:
        """Call before each pass: the device waits for the sends that are SEND_PASSES passes old.

        The host runs far ahead, so polling would free the tensors much later than the planner
        assumes. The wait cannot deadlock, because every program also runs with blocking transfers.
        """
        while self._in_flight and self._in_flight[0][0] <= self._next_pass:
            before_waiting()
            self._in_flight.popleft()[1].wait()
        self._next_pass += 1

    def finish_sends(self) -> None:
        for future in self._waited:
            future.result()
        self._waited = []
        while self._in_flight:
            self._in_flight.popleft()[1].wait()

    def _channel(self, source: int, target: int) -> dist.ProcessGroup:
        return self._upward if source < target else self._downward
