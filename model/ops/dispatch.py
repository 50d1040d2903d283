"""Takes tokens to their experts, on whichever ep rank, and brings the outputs back."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from model.microbatch import Microbatch
from model.ops.expert_group import ExpertGroup
from model.ops.experts import ExpertsModule
from model.ops.sorting import CollectRows, Groups, Sorting, SpreadRows


class _Route(NamedTuple):
    sorting: Sorting  # of this rank's tokens, by expert
    groups: Groups  # of this rank's experts
    regrouping: Sorting  # of the rows that these are given
    sent: list[int]
    received: list[int]


def start_experts(
    experts: ExpertsModule, x: Tensor, weights: Tensor, choices: Tensor, batch: Microbatch
) -> Callable[[], Tensor]:
    """`weights` and `choices` are [tokens, top_k]. Call the result for the weighted sums."""
    ep = experts.context.ep
    route = batch.routing.once(experts, lambda: _route(experts, choices, x.dtype))
    if ep.size == 1:
        return lambda: experts(x, weights, route.sorting, route.groups)

    sizes = route.sent, route.received
    row_weights = ep.start_exchange(weights.flatten().gather(0, route.sorting.slots), *sizes)
    rows = ep.start_exchange(SpreadRows.apply(x, route.sorting), *sizes)

    def finish() -> Tensor:
        outputs = experts(rows(), row_weights()[:, None], route.regrouping, route.groups)
        returned = ep.start_exchange(outputs, *sizes[::-1])()
        summed: Tensor = CollectRows.apply(returned, route.sorting)
        return summed

    return finish


def _route(experts: ExpertsModule, choices: Tensor, dtype: torch.dtype) -> _Route:
    spec, context = experts.spec, experts.context
    # A GPU sorts a byte at a time, so narrow keys are quicker.
    ordered, slots = choices.flatten().to(torch.int16).sort(stable=True)
    sorting = Sorting.of(slots, spec.top_k)
    numbers = torch.arange(spec.count, dtype=torch.int16, device=choices.device)
    ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
    if context.ep.size > 1:
        return _across_ranks(sorting, ends, context.ep)
    grouped = context.kernels.multiplies_groups(dtype, spec.hidden, spec.width)
    return _Route(sorting, Groups(ends, None if grouped else ends.tolist()[:-1]), sorting, [], [])


def _across_ranks(sorting: Sorting, ends: Tensor, ep: ExpertGroup) -> _Route:
    outgoing = ends.diff(prepend=ends.new_zeros(1)).view(ep.size, -1)
    incoming = ep.exchange(outgoing)  # [source rank, own expert]
    by_rank, from_rank = torch.stack([outgoing, incoming]).tolist()  # the one wait for the device
    sent, received = [sum(counts) for counts in by_rank], [sum(counts) for counts in from_rank]
    # What is not sent away stays. So the sizes add up on the null runtime too, which has no values.
    sent[ep.rank] = received[ep.rank] = len(sorting.slots) - (sum(sent) - sent[ep.rank])
    starts = list(accumulate(map(sum, zip(*from_rank, strict=True))))[:-1]
    groups = Groups(incoming.sum(0).cumsum(0, dtype=torch.int32), starts)
    return _Route(sorting, groups, _regrouping(incoming, sum(received)), sent, received)


def _regrouping(counts: Tensor, rows: int) -> Sorting:
    """Rows arrive by source and then by expert. Their runs are put in the opposite order."""
    arrived_ends = counts.flatten().cumsum(0).view_as(counts).T.flatten()
    sorted_ends = counts.T.flatten().cumsum(0)
    numbers = torch.arange(rows, device=counts.device)
    runs = torch.searchsorted(sorted_ends, numbers, right=True)
    return Sorting.of(numbers + (arrived_ends - sorted_ends)[runs], 1)
