"""The ranks as one named mesh, and the groups that follow from it."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parallel.device import platform_of
from parallel.grid import Grid

# The trainer's watchdog ends a stalled job, and says why. The backend must not time out before it.
NO_TIMEOUT = timedelta(days=7)

_DATA_AXES = {"dp", "dp_cp", "edp", "stage"}

# torch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Mesh:
    """This rank's process group along each axis of a grid, as in `mesh["dp"]`.

    `dp_cp` is the group of ranks that hold the same weights and work on different tokens.
    """

    def __init__(
        self,
        grid: Grid,
        device: torch.device,
        expert_grid: Grid | None = None,
        whole_stage: bool = False,
    ) -> None:
        self.grid, self.expert_grid, self.device = grid, expert_grid, device
        assert dist.group.WORLD is not None
        self.groups = [dist.group.WORLD]  # every group that this rank belongs to
        members = {axis: grid.groups(axis) for axis in grid.sizes}
        members["dp_cp"] = grid.groups("dp", "cp")
        if expert_grid:
            members |= {axis: expert_grid.groups(axis) for axis in ("ep", "edp")}
        if whole_stage:
            members["stage"] = grid.groups("dp", "cp", "tp")
        self._along: dict[str, dist.ProcessGroup] = {}
        for axis, own in members.items():
            # Axes with the same ranks share a communicator, as each takes GPU memory. But a pass's
            # collectives get their own, or they would queue behind the gradient all-reduces.
            alone = len(own[0]) == 1
            alike = (each for each in self._along if members[each] == own)
            same = next((each for each in alike if alone or {axis, each} <= _DATA_AXES), None)
            self._along[axis] = self[same] if same else self._own_group(own)

    @property
    def within_stage(self) -> list[dist.ProcessGroup]:
        return list(dict.fromkeys(group for axis, group in self._along.items() if axis != "pp"))

    def __getitem__(self, axis: str) -> dist.ProcessGroup:
        return self._along[axis]

    def is_first(self, *axes: str) -> bool:
        return all(self[axis].rank() == 0 for axis in axes)

    def across_pipeline(self, pp_ranks: Sequence[int], options: Any = None) -> dist.ProcessGroup:
        """A new group of these ranks of each pipeline. All ranks call this; members use it."""
        groups = [[ranks[at] for at in pp_ranks] for ranks in self.grid.groups("pp")]
        return self._own_group(groups, options)

    def connect(self, *groups: dist.ProcessGroup | None) -> None:
        """Connect the world group and these groups now, before the weights fill the device.

        NCCL allocates each algorithm's buffers on its first use, and by then cannot take the memory
        that torch has cached. So each group runs the collectives that a step will ask of it.
        """
        platform = platform_of(self.device.type)
        dist.all_reduce(torch.zeros(1, device=self.device))
        for group in (group for group in groups if group and group.size() > 1):
            axes = {axis for axis, own in self._along.items() if own is group}
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            for size in platform.warm_up_bytes:
                _warm_up(group, axes, size, self.device)
            platform.release_memory(self.device)

    def _own_group(self, groups: list[list[int]], options: Any = None) -> dist.ProcessGroup:
        own: dist.ProcessGroup
        own, _ = dist.new_subgroups_by_enumeration(groups, NO_TIMEOUT, pg_options=options)
        if own:
            self.groups.append(own)
        return own


def _warm_up(group: dist.ProcessGroup, axes: set[str], size: int, device: torch.device) -> None:
    parts = torch.zeros(group.size(), max(1, size // 4 // group.size()), device=device)
    if exchanging := axes & {"ep", "cp", "stage"}:
        dist.all_to_all_single(torch.empty_like(parts), parts, group=group)
        if exchanging == axes:
            return
    dist.all_reduce(parts, group=group)
    if axes:  # the others only sum the gradients of weights that stages share
        reduce_scatter(parts[group.rank()], parts.view(-1), group=group)
        all_gather(parts.view(-1), parts[group.rank()], group=group)


class HostGroup:
    """All ranks, on gloo, for small JSON messages. One thread at a time may use it."""

    def __init__(self, groups: list[list[int]] | None = None) -> None:
        """With `groups`, it is this rank's among them."""
        groups = groups or [list(range(dist.get_world_size()))]
        self.group: dist.ProcessGroup
        self.group, _ = dist.new_subgroups_by_enumeration(groups, NO_TIMEOUT, "gloo")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        message = json.dumps(value).encode()
        longest = torch.tensor(len(message))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.group)
        own = torch.frombuffer(bytearray(message.ljust(int(longest))), dtype=torch.uint8)
        everyone = own.new_empty(self.group.size(), len(own))
        all_gather(everyone.view(-1), own, group=self.group)
        return [json.loads(row.tobytes()) for row in everyone.numpy()]

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's message, which must not be empty, on every rank."""
        dist.broadcast(length := torch.tensor(len(message)), src=0, group=self.group)
        content = bytearray(message.ljust(int(length)))
        dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), src=0, group=self.group)
        return bytes(content)

    def all_arrive(self, seconds: float) -> bool:
        """Whether all ranks call this within that time. If not, the group is of no further use."""
        arrival = dist.all_reduce(torch.zeros(1), group=self.group, async_op=True)
        try:
            return bool(arrival.wait(timedelta(seconds=seconds)))
        except RuntimeError:
            return False

    def gather_numbers(self, own: Sequence[float]) -> list[list[float]]:
        """Like `gather`, but fast enough for every step.

        It goes through rank 0, because gloo's all-gather takes one hop per rank.
        """
        row = torch.tensor(own, dtype=torch.float64)
        table = row.new_empty(self.group.size(), len(row))
        dist.gather(row, None if self.group.rank() else list(table), dst=0, group=self.group)
        dist.broadcast(table, src=0, group=self.group)
        return table.tolist()
