"""The ranks as one named mesh, and the groups that follow from it."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# The trainer's watchdog ends a stalled job, and says why. A backend's limit must not come first.
NO_TIMEOUT = timedelta(days=7)

# torch 2.13 renamed these two.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Mesh:
    """[pp, dp, tp]: neighbouring ranks share a tp group, and pipeline neighbours lie farthest."""

    def __init__(self, pp: int, dp: int, tp: int, device: torch.device) -> None:
        self.device = device
        self.ranks = torch.arange(pp * dp * tp).view(pp, dp, tp)
        self.pp, self.dp, self.tp = (
            _own_group(self.ranks.movedim(dim, -1).flatten(0, 1).tolist()) for dim in range(3)
        )
        self.named = DeviceMesh.from_group(
            [self.pp, self.dp, self.tp], device.type, self.ranks, mesh_dim_names=("pp", "dp", "tp")
        )

    def across_pipeline(self, pp_ranks: Sequence[int]) -> dist.ProcessGroup:
        """A new group of these ranks of each pipeline. All ranks call this; members use it."""
        return _own_group(self.ranks[list(pp_ranks)].flatten(1).T.tolist())


class HostGroup:
    """All ranks, on gloo, for small JSON messages. One thread at a time may use it."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        message = json.dumps(value).encode()
        longest = torch.tensor(len(message))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.group)
        own = torch.frombuffer(bytearray(message.ljust(int(longest))), dtype=torch.uint8)
        everyone = own.new_empty(self.group.size(), len(own))
        all_gather(everyone.view(-1), own, group=self.group)
        return [json.loads(row.tobytes()) for row in everyone.numpy()]


def _own_group(groups: list[list[int]]) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(groups, timeout=NO_TIMEOUT)[0]
    return group
