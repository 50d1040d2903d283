"""The way of tokens to their experts and back.

A token goes once to each rank that has any of its experts, with all its weights and choices. If the
ep group spans nodes, it first goes once to each node, to the rank in the same place as its own. At
each stop on the way back, a token's rows are summed.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.microbatch import Microbatch
from model.ops.experts import ExpertsModule, Sorting
from model.ops.kernels.products import Groups

Sizes = tuple[list[int], list[int]]  # the rows that go to each rank, and that come from it


class _Traffic(NamedTuple):
    hops: list[Sizes]
    groups: Groups  # of this rank's experts
    rows: int  # that those get


class _SpreadRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return sorting.spread(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.sorting.collect(grad), None


class _CollectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return sorting.collect(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.sorting.spread(grad), None


def start_experts(
    experts: ExpertsModule, x: Tensor, weights: Tensor, choices: Tensor, batch: Microbatch
) -> Callable[[], Tensor]:
    """`weights` and `choices` are [tokens, top_k]. Call the result for the weighted sums."""
    context, once, top_k = experts.context, batch.routing.once, choices.shape[1]
    ep, routed, rows = context.ep, None, choices.numel()
    if real := batch.real_tokens:  # padding goes to no expert
        routed = context.tp.own(real.on_device)
        rows = int(context.tp.own(torch.from_numpy(real.on_host)).sum()) * top_k
    if ep.size == 1:
        sorted_here = once(
            experts, lambda: _sort_by_expert(experts, choices, routed, rows, x.dtype)
        )
        return lambda: experts(x, weights, *sorted_here)

    traffic = once(experts, lambda: _exchange_counts(experts, choices, routed, rows))
    # Experts' numbers are exact in fp32, so they share an all-to-all with the weights.
    numbers = choices if routed is None else choices.where(routed[:, None], experts.count)
    routes = torch.cat([weights, numbers.to(weights.dtype)], 1)
    on_rank = experts.count // ep.size
    # How many experts lie behind each stop of a token's way.
    spans = [experts.count, *[on_rank * ep.on_node] * (ep.on_node > 1), on_rank, 1]
    sortings: list[Sorting] = []

    def sort(routes: Tensor, rows: int) -> Sorting:
        outer, inner = spans[len(sortings) :][:2]
        first = ep.rank * on_rank // outer * outer
        keys = context.kernels.next_stops(routes.detach(), first, outer, inner)
        sortings.append(_sort_by_key(experts, keys, rows))
        return sortings[-1]

    def start_hop(routes: Tensor, x: Tensor, sizes: Sizes) -> list[Callable[[], Tensor]]:
        sorting = sort(routes, sum(sizes[0]))
        return [ep.start_exchange(_SpreadRows.apply(each, sorting), *sizes) for each in (routes, x)]

    under_way = [start_hop(routes, x, traffic.hops[0])]

    def finish() -> Tensor:
        routes, rows = (wait() for wait in under_way.pop())
        for sizes in traffic.hops[1:]:
            routes, rows = (wait() for wait in start_hop(routes, rows, sizes))
        sums: Tensor = experts(rows, routes[:, :top_k], sort(routes, traffic.rows), traffic.groups)
        del rows
        for sorting, sizes in zip(sortings[-2::-1], traffic.hops[::-1], strict=True):
            sums = _CollectRows.apply(ep.start_exchange(sums, *sizes[::-1])(), sorting)
        return sums

    return finish


def _sort_by_expert(
    experts: ExpertsModule, choices: Tensor, routed: Tensor | None, rows: int, dtype: torch.dtype
) -> tuple[Sorting, Groups]:
    """A counting sort, which takes the fewest kernels where all experts are on this rank."""
    kernels = experts.context.kernels
    chosen = kernels.mark_choices(choices, routed, experts.count)
    counted = chosen.view(-1).cumsum(0, dtype=torch.int32).view_as(chosen)
    slots, tokens, places, ends = kernels.place_choices(choices, routed, counted)
    has_row = None if routed is None else routed[:, None].expand_as(places)
    ranks = [b.shape[1] for b in (experts.gate_up.lora_b, experts.down.lora_b) if b is not None]
    is_grouped = experts.context.products.multiplies_groups(dtype, *experts.widths, *ranks)
    groups = Groups(ends, None if is_grouped else ends.tolist()[:-1])
    return Sorting(slots[:rows], tokens[:rows], places, has_row, kernels), groups


def _sort_by_key(experts: ExpertsModule, keys: Tensor, rows: int) -> Sorting:
    """The choices with the `rows` lowest keys get a row."""
    kernels, order = experts.context.kernels, keys.flatten().argsort(stable=True)
    numbers = torch.arange(len(order), dtype=torch.int32, device=order.device)
    places = torch.empty_like(numbers).scatter_(0, order, numbers).view_as(keys)
    slots, has_row = order[:rows].clone(), places < rows
    return Sorting(slots, slots // keys.shape[1], places.mul_(has_row), has_row, kernels)


def _exchange_counts(
    experts: ExpertsModule, choices: Tensor, routed: Tensor | None, rows: int
) -> _Traffic:
    ep, on_rank = experts.context.ep, experts.count // experts.context.ep.size
    outgoing = experts.context.kernels.count_choices(
        choices, routed, experts.count, ep.size, ep.on_node
    )
    incoming = ep.exchange(outgoing)
    counts = np.array(torch.stack([outgoing, incoming]).tolist())  # the one wait for the device
    node, place = divmod(ep.rank, ep.on_node)
    # Under tools/null_cuda, whose tensors have no values, all rows are lost and then stay here.
    counts[:, ep.rank, [on_rank - 1, on_rank + place, -1]] += rows - counts[0, :, :on_rank].sum()
    (sent, arrived), nodes, places = counts, *np.divmod(np.arange(ep.size), ep.on_node)
    hops = [(sent[:, -1] * (places == place), arrived[:, -1] * (places == place))]
    if ep.on_node > 1:
        passed_on = arrived[places == place, on_rank:-1].sum(0)
        passed_here = arrived[:, on_rank + place].reshape(-1, ep.on_node).sum(0)
        hops.append((passed_on[places] * (nodes == node), passed_here[places] * (nodes == node)))
    *starts, total = accumulate(arrived[:, :on_rank].sum(0).tolist())
    groups = Groups(incoming[:, :on_rank].sum(0).cumsum(0, dtype=torch.int32), starts)
    return _Traffic([(there.tolist(), here.tolist()) for there, here in hops], groups, total)
