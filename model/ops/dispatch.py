"""Takes tokens to their experts, on whichever ep rank, and brings the outputs back."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from model.microbatch import Microbatch
from model.ops.exchange_group import ExchangeGroup
from model.ops.experts import ExpertsModule
from model.ops.sorting import CollectRows, Groups, Sorting, SpreadRows


class _Traffic(NamedTuple):
    sent: list[int]  # rows, for each rank
    received: list[int]
    incoming: Tensor  # [source rank, own expert]
    starts: list[int]  # where each local expert's rows start, from the second on


def start_experts(
    experts: ExpertsModule, x: Tensor, weights: Tensor, choices: Tensor, batch: Microbatch
) -> Callable[[], Tensor]:
    """`weights` and `choices` are [tokens, top_k]. Call the result for the weighted sums."""
    ep, once = experts.context.ep, batch.routing.once
    sorting, ends = once((experts, "sorting"), lambda: _sort(choices, experts.spec.count))
    if ep.size == 1:
        groups = once((experts, "groups"), lambda: _own_groups(experts, ends, x.dtype))
        return lambda: experts(x, weights, sorting, groups)

    # Queued before the host waits for the counts, so that the rows can leave right after.
    rows, row_weights = SpreadRows.apply(x, sorting), weights.flatten().gather(0, sorting.slots)
    traffic = once((experts, "traffic"), lambda: _exchange_counts(ends, len(rows), ep))
    sizes = traffic.sent, traffic.received
    arrived_weights, arrived = (ep.start_exchange(each, *sizes) for each in (row_weights, rows))
    groups = Groups(traffic.incoming.sum(0).cumsum(0, dtype=torch.int32), traffic.starts)
    regrouping = _regrouping(traffic.incoming, sum(traffic.received))

    def finish() -> Tensor:
        outputs = experts(arrived(), arrived_weights()[:, None], regrouping, groups)
        returned = ep.start_exchange(outputs, *sizes[::-1])()
        summed: Tensor = CollectRows.apply(returned, sorting)
        return summed

    return finish


def _sort(choices: Tensor, experts: int) -> tuple[Sorting, Tensor]:
    """Sort the choices by expert. Also return where each expert's rows end."""
    # A GPU sorts a byte at a time, so narrow keys are quicker.
    ordered, slots = choices.flatten().to(torch.int16).sort(stable=True)
    numbers = torch.arange(experts, dtype=torch.int16, device=choices.device)
    ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
    return Sorting.of(slots, choices.shape[1]), ends


def _own_groups(experts: ExpertsModule, ends: Tensor, dtype: torch.dtype) -> Groups:
    spec, kernels = experts.spec, experts.context.kernels
    if not experts.context.fp8 and kernels.multiplies_groups(dtype, spec.hidden, spec.width):
        return Groups(ends, None)
    return Groups(ends, ends.tolist()[:-1])


def _exchange_counts(ends: Tensor, rows: int, ep: ExchangeGroup) -> _Traffic:
    outgoing = ends.diff(prepend=ends.new_zeros(1)).view(ep.size, -1)
    incoming = ep.exchange(outgoing)
    by_rank, from_rank = torch.stack([outgoing, incoming]).tolist()  # the one wait for the device
    sent, received = [sum(counts) for counts in by_rank], [sum(counts) for counts in from_rank]
    # Derive the rows that stay from the total, so that the sizes also add up under tools/null_cuda,
    # whose tensors have no values.
    sent[ep.rank] = received[ep.rank] = rows - (sum(sent) - sent[ep.rank])
    starts = list(accumulate(map(sum, zip(*from_rank, strict=True))))[:-1]
    return _Traffic(sent, received, incoming, starts)


def _regrouping(counts: Tensor, rows: int) -> Sorting:
    """Rows arrive ordered by source rank, then expert. Reorder them by expert, then source."""
    arrived_ends = counts.flatten().cumsum(0).view_as(counts).T.flatten()
    sorted_ends = counts.T.flatten().cumsum(0)
    numbers = torch.arange(rows, device=counts.device)
    runs = torch.searchsorted(sorted_ends, numbers, right=True)
    return Sorting.of(numbers + (arrived_ends - sorted_ends)[runs], 1)
