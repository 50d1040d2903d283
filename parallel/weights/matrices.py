"""Brings each matrix of directions whole to one rank, and the transformed parts back to all.

A stage's ranks work in rounds. In each, a rank transforms one batch of equal matrices, while the
next round's parts arrive and the last one's leave.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from model.parameters import Box, ParameterSpec
from model.tiles import matrices_at_once
from parallel.optimizers.optimizer import MatrixOptimizer
from parallel.weights.shard import Shard

Part = tuple[str, Box]
Holders = dict[str, dict[Box, list[int]]]  # for each matrix, the ranks that have each of its boxes


class Peers(NamedTuple):
    """The ranks of a stage."""

    group: dist.ProcessGroup
    gather: Callable[[Any], list[Any]]  # of JSON, on the host


class _Route(NamedTuple):
    """The parts of one all-to-all, for each peer."""

    sent: list[list[Part]]
    received: list[list[Part]]


class _Round(NamedTuple):
    batch: list[str]  # the matrices that this rank transforms
    there: _Route
    back: _Route


class WholeMatrices:
    def __init__(
        self,
        optimizer: MatrixOptimizer,
        shards: Sequence[Shard],
        table: Mapping[str, ParameterSpec],
        dtype: torch.dtype,
        device: torch.device,
        peers: Peers | None,
    ) -> None:
        """`shards` are those of the optimizer's matrices. All peers make this together."""
        self._optimizer, self._table, self._dtype, self._device = optimizer, table, dtype, device
        self._group: dist.ProcessGroup | None = peers.group if peers else None
        self._rank = peers.group.rank() if peers else 0
        self._weights = {(p.name, p.box): p.tensor for s in shards for p in s.pieces(s.master)}
        self._directions = {(p.name, p.box): p.tensor for s in shards for p in s.pieces(s.grad)}
        holders: Holders = defaultdict(lambda: defaultdict(list))
        everyone = peers.gather(list(self._weights)) if peers else [self._weights]
        for rank, parts in enumerate(everyone):
            for name, (offsets, shape) in parts:
                holders[name][Box(tuple(offsets), tuple(shape))].append(rank)
        batches = [list(self._batches(own)) for own in self._assign(holders, len(everyone))]
        self._rounds = [self._round(each, holders) for each in zip_longest(*batches, fillvalue=[])]

    def step(self, lr: float) -> None:
        """Take lr times the transformed directions off the weights, without waiting for a GPU."""
        arriving = (self._start(each.there, self._directions) for each in self._rounds)
        coming, leaving = next(arriving, None), None
        for each in self._rounds:
            assert coming
            current, coming = coming, next(arriving, None)
            returning = self._start(each.back, self._transform(each, current()))
            if leaving:
                self._apply(leaving(), lr)
            leaving = returning
        if leaving:
            self._apply(leaving(), lr)

    def _assign(self, holders: Holders, ranks: int) -> list[list[str]]:
        """The costliest first, each to the least loaded of the ranks that have a part of it."""
        owned, loads = [list[str]() for _ in range(ranks)], [0.0] * ranks
        costs = {name: self._optimizer.flops(*self._table[name].shape) for name in holders}
        for name in sorted(holders, key=lambda name: (-costs[name], name)):
            assert sum(math.prod(box.shape) for box in holders[name]) == self._table[name].numel()
            candidates = sorted({rank for own in holders[name].values() for rank in own})
            owner = min(candidates, key=loads.__getitem__)
            owned[owner].append(name)
            loads[owner] += costs[name]
        return owned

    def _batches(self, names: list[str]) -> Iterator[list[str]]:
        alike = defaultdict(list)
        for name in names:
            alike[self._table[name].shape, self._table[name].interleaves].append(name)
        for (shape, _), own in alike.items():
            size = matrices_at_once(math.prod(shape))
            yield from (own[start : start + size] for start in range(0, len(own), size))

    def _round(self, batches: Sequence[list[str]], holders: Holders) -> _Round:
        there, back = (_Route([[] for _ in batches], [[] for _ in batches]) for _ in range(2))

        def send(route: _Route, part: Part, source: int, target: int) -> None:
            if source == self._rank:
                route.sent[target].append(part)
            if target == self._rank:
                route.received[source].append(part)

        for owner, batch in enumerate(batches):
            for name in batch:
                for box, ranks in holders[name].items():  # copies are equal, so one of them sends
                    send(there, (name, box), owner if owner in ranks else ranks[0], owner)
                    for rank in ranks:
                        send(back, (name, box), owner, rank)
        return _Round(batches[self._rank], there, back)

    def _start(
        self, route: _Route, values: Mapping[Part, Tensor]
    ) -> Callable[[], dict[Part, Tensor]]:
        """Start the all-to-all. Call the result for the parts that it brings."""
        outgoing, sizes, views = self._buffer(route.sent)
        if views:
            torch._foreach_copy_(views, [values[part] for own in route.sent for part in own])
        work = None
        if self._group:
            incoming, received, views = self._buffer(route.received)
            work = dist.all_to_all_single(incoming, outgoing, received, sizes, self._group, True)

        def wait() -> dict[Part, Tensor]:
            if work:
                work.wait()
            return dict(zip((part for own in route.received for part in own), views, strict=True))

        return wait

    def _buffer(self, parts: list[list[Part]]) -> tuple[Tensor, list[int], list[Tensor]]:
        """A flat tensor for these parts, its elements for each peer, and a view for each part."""
        sizes = [sum(math.prod(box.shape) for _, box in own) for own in parts]
        flat = torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
        shapes = [box.shape for own in parts for _, box in own]
        runs = flat.split_with_sizes(list(map(math.prod, shapes)))
        return flat, sizes, [run.view(shape) for run, shape in zip(runs, shapes, strict=True)]

    def _transform(self, own: _Round, arrived: dict[Part, Tensor]) -> dict[Part, Tensor]:
        if not own.batch:
            return {}
        spec = self._table[own.batch[0]]
        whole = torch.empty(len(own.batch), *spec.shape, dtype=self._dtype, device=self._device)
        by_name = dict(zip(own.batch, whole, strict=True))
        views = {
            (name, box): by_name[name][tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]
            for name, box in arrived
        }
        torch._foreach_copy_(list(views.values()), list(arrived.values()))
        arrived.clear()
        widths = list(spec.interleaves or spec.shape[:1])
        for rows in whole.unflatten(1, (-1, sum(widths))).split_with_sizes(widths, dim=2):
            rows.copy_(self._optimizer.transform(rows.flatten(1, 2)).reshape_as(rows))
        return views

    def _apply(self, parts: dict[Part, Tensor], lr: float) -> None:
        if parts:
            weights = [self._weights[part] for part in parts]
            torch._foreach_add_(weights, list(parts.values()), alpha=-lr)
