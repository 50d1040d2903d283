"""Data parallelism on flat buckets: `parallel.shard=none`, and `optimizer` (ZeRO-1)."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import nn

from model.ops.nf4 import stored_dtype
from model.parameters import Box, StoredTensor, aligned
from model.pieces import PADDING
from model.stage import Stage
from parallel.activity import ActivityLog
from parallel.mesh import Mesh, all_gather, reduce_scatter
from parallel.optimizers.optimizer import Optimizer
from parallel.weights.shard import Shard, Weights

_BUCKET_ELEMENTS = 1 << 25


class _Bucket:
    """Weights and their fp32 gradients are views of two flat tensors, so nothing is ever packed.

    Each tensor, and each rank's share, starts at an aligned offset.
    """

    def __init__(
        self, tensors: list[StoredTensor], mesh: Mesh, dtype: torch.dtype, split: bool
    ) -> None:
        self.group = mesh[tensors[0].spec.spread.data_axis]
        self.split = split and self.group.size() > 1
        parts, part = (self.group.size(), self.group.rank()) if split else (1, 0)
        offsets = list(accumulate((aligned(tensor.numel) for tensor in tensors), initial=0))
        length = aligned(math.ceil(offsets[-1] / parts))
        dtype = stored_dtype(tensors[0].spec, dtype)
        self.weights = torch.zeros(length * parts, dtype=dtype, device=mesh.device)
        self.trains = tensors[0].spec.spread.trains
        self.grads = self.weights.new_zeros(len(self.weights) * self.trains, dtype=torch.float32)
        self.gathering: dist.Work | None = None

        self.parameters: dict[str, nn.Parameter] = {}
        boxes: list[tuple[str, Box]] = []
        for tensor, (offset, following) in zip(tensors, pairwise(offsets), strict=True):
            place = slice(offset, offset + tensor.numel)
            parameter = nn.Parameter(self.weights[place].view(tensor.shape), self.trains)
            if self.trains:
                parameter.grad_dtype = None  # autograd then adds bf16 to fp32 without a cast first
                parameter.grad = self.grads[place].view(tensor.shape)
            self.parameters[tensor.spec.name] = parameter
            gap = following - offset - sum(math.prod(box.shape) for _, box in tensor.boxes)
            boxes += [*tensor.boxes, (PADDING, Box((0,), (gap,)))]

        own = slice(part * length, (part + 1) * length)
        self.own_weights = self.weights[own]
        # In fp32, float() returns the same memory. Frozen weights need no fp32 master copy.
        master = self.own_weights.float() if self.trains else self.own_weights
        self.shard = Shard(master, self.grads[own], tensors[0].spec, tuple(boxes), own.start)

    def start_reduction(self) -> dist.Work:
        work: dist.Work
        if self.split:
            work = reduce_scatter(self.shard.grad, self.grads, group=self.group, async_op=True)
        else:
            work = dist.all_reduce(self.grads, group=self.group, async_op=True)
        return work

    def start_all_gather(self) -> None:
        if self.shard.master is not self.own_weights:
            self.own_weights.copy_(self.shard.master)
        if self.split:
            self.gathering = all_gather(
                self.weights, self.own_weights, group=self.group, async_op=True
            )


class BucketedWeights(Weights):
    def __init__(
        self,
        stages: dict[int, Stage],
        mesh: Mesh,
        dtype: torch.dtype,
        split: bool,
        optimizer: Optimizer,
        activity: ActivityLog,
    ) -> None:
        self._activity = activity
        filled = _fill_buckets(stages, optimizer)
        self._buckets = [_Bucket(tensors, mesh, dtype, split) for tensors in filled]
        self.shards = [bucket.shard for bucket in self._buckets]
        self._reductions: list[dist.Work] = []
        self._finished: set[int] = set()

        holder = {name: bucket for bucket in self._buckets for name in bucket.parameters}
        self._users: dict[_Bucket, set[int]] = defaultdict(set)  # in the order of first use
        needs: dict[nn.Module, list[_Bucket]] = defaultdict(list)
        for index, stage in sorted(stages.items()):
            for spec in (stored.spec for stored in stage.stored):
                stage.attach(spec.path, holder[spec.name].parameters[spec.name])
                self._users[holder[spec.name]].add(index)
                needs[stage.block_of(spec.path)].append(holder[spec.name])
        if any(bucket.split for bucket in self._buckets):
            for block, buckets in needs.items():
                block.register_forward_pre_hook(partial(self._await, buckets))

    def zero_gradients(self) -> None:
        self._finished.clear()
        for bucket in self._buckets:
            bucket.grads.zero_()

    def stage_finished(self, stage: int) -> None:
        self._finished.add(stage)
        for bucket, users in self._users.items():
            is_complete = stage in users and users <= self._finished
            if is_complete and bucket.trains and bucket.group.size() > 1:
                self._reductions.append(bucket.start_reduction())

    def finish_reduction(self) -> None:
        for stage in sorted(set().union(*self._users.values()) - self._finished):
            self.stage_finished(stage)
        while self._reductions:
            self._reductions.pop(0).wait()

    def start_all_gather(self, frozen_too: bool = False) -> None:
        for bucket in self._users:
            if bucket.trains or frozen_too:
                bucket.start_all_gather()

    def wait_for_all_gather(self) -> None:
        self._await(self._buckets)

    def _await(self, buckets: list[_Bucket], *hook_arguments: object) -> None:
        for bucket in buckets:
            if bucket.gathering:
                with self._activity.waiting_for("the updated weights of the other ranks"):
                    bucket.gathering.wait()
                bucket.gathering = None


def _fill_buckets(stages: dict[int, Stage], optimizer: Optimizer) -> Iterator[list[StoredTensor]]:
    """A bucket holds tensors of one stage that are treated alike.

    A shared parameter has its own bucket, so that all ranks with a copy shard it alike.
    """
    alike: dict[object, list[StoredTensor]] = defaultdict(list)
    for index, stage in stages.items():
        for stored in stage.stored:
            spec, spread = stored.spec, stored.spec.spread
            if spread.shared:
                alike[spec.name] = [stored]
            else:
                summed = spread.split_over, spread.summed_over
                updated = spread.trains, spec.decays, optimizer.state(spec.role)
                alike[index, summed, updated, stored_dtype(spec)].append(stored)
    for tensors in alike.values():
        bucket: list[StoredTensor] = []
        for stored in tensors:
            if sum(tensor.numel for tensor in bucket) >= _BUCKET_ELEMENTS:
                yield bucket
                bucket = []
            bucket.append(stored)
        yield bucket
