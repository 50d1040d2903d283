"""A rank's experts, and the way of tokens to them and back."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.microbatch import Microbatch
from model.ops.context import Context
from model.ops.groups import ExchangeGroup
from model.ops.kernels import Kernels
from model.ops.kernels.products import Groups
from model.ops.weight import Weight, WeightModule


class Sorting(NamedTuple):
    """Maps between tokens and rows sorted by expert. A token has a row for each chosen expert."""

    slots: Tensor  # [rows]: which of the flattened [tokens, top_k] choices each row is
    tokens: Tensor  # [rows]: the token that each row belongs to
    places: Tensor  # [tokens, top_k]: the row of each choice
    routed: Tensor | None  # [tokens]: False for padding, which has no rows; None if there is none
    kernels: Kernels

    def spread(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.tokens)

    def collect(self, rows: Tensor) -> Tensor:
        """Sum each token's rows."""
        if not len(rows):
            return rows.new_zeros(len(self.places), rows.shape[1])
        if self.places.shape[1] == 1 and self.routed is None:
            return rows.index_select(0, self.places[:, 0])
        return self.kernels.collect_rows(rows, self.places, self.routed)

    def unsort(self, values: Tensor) -> Tensor:
        """From a number for each row to [tokens, top_k]."""
        if self.routed is None:
            return values[self.places]
        flat = values.new_zeros(self.places.numel()).scatter_(0, self.slots, values)
        return flat.view_as(self.places)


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


class ExpertsModule(nn.Module):
    def __init__(
        self, context: Context, count: int, widths: tuple[int, int], activation: str
    ) -> None:
        """`count` is the number of experts over all ep ranks, and `widths` are outer and inner."""
        super().__init__()
        self.context, self.count, self.widths = context, count, widths
        kernels = context.kernels
        self.glu: Callable[..., Tensor] = kernels.clamped_glu
        self.glu_backward: Callable[..., tuple[Tensor, ...]] = kernels.clamped_glu_backward
        if activation != "clamped_swiglu":
            self.glu = partial(kernels.scaled_glu, activation=activation)
            self.glu_backward = partial(kernels.scaled_glu_backward, activation=activation)
        self.gate_up, self.down = WeightModule(context), WeightModule(context)

    def forward(self, x: Tensor, weights: Tensor, sorting: Sorting, groups: Groups) -> Tensor:
        """For each row of `x`, the outputs of its experts, summed with its row of `weights`."""
        gate_up, down = Weight(self.gate_up, groups), Weight(self.down, groups)
        parameters = *gate_up.parameters, *down.parameters
        output: Tensor = _Experts.apply(x, weights, self, sorting, gate_up, down, *parameters)
        return output


class _Experts(torch.autograd.Function):
    """Routing weights scale the activation and the last bias, so backward needs no output.

    The sorted rows and the activation are not saved, as each is cheap to recompute.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        experts: ExpertsModule,
        sorting: Sorting,
        gate_up: Weight,
        down: Weight,
        *parameters: Tensor | None,
    ) -> Tensor:
        ctx.experts, ctx.sorting, ctx.weights = experts, sorting, (gate_up, down)
        scales = weights.flatten().index_select(0, sorting.slots)[:, None]
        projected, gate_up_thin = gate_up.forward(sorting.spread(x))
        inner = experts.glu(projected, scales)
        rows, down_thin = down.forward(inner, bias_scales=scales)
        del inner
        kept = x if gate_up.needs_input else None
        ctx.save_for_backward(scales, projected, kept, gate_up_thin, down_thin)
        return sorting.collect(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        experts: ExpertsModule = ctx.experts
        sorting: Sorting = ctx.sorting
        gate_up, down = ctx.weights
        saved: list[Any] = [each if each is None else each.detach() for each in ctx.saved_tensors]
        scales, projected, x, gate_up_thin, down_thin = saved

        output_grad = sorting.spread(grad)
        inner_grad, down_thin_grad = down.backward_input(output_grad)
        through_bias = down.backward_bias_scales(output_grad)
        del output_grad
        projected_grad, scales_grad, inner = experts.glu_backward(inner_grad, projected, scales)
        scales_grad = scales_grad if through_bias is None else scales_grad + through_bias
        del inner_grad
        rows_grad, gate_up_thin_grad = gate_up.backward_input(projected_grad)
        x_grad = sorting.collect(rows_grad)
        del rows_grad

        gate_up_grads = gate_up.backward_weight(
            lambda: projected_grad, lambda: sorting.spread(x), gate_up_thin, gate_up_thin_grad
        )
        down_grads = down.backward_weight(
            lambda: sorting.spread(grad),
            lambda: inner,
            down_thin,
            down_thin_grad,
            bias_scales=scales,
        )
        weights_grad = sorting.unsort(scales_grad)
        return x_grad, weights_grad, None, None, None, None, *gate_up_grads, *down_grads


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
    sorting, ends = once((experts, "sorting"), lambda: _sort(experts, choices, batch))
    if ep.size == 1:
        groups = once((experts, "groups"), lambda: _own_groups(experts, ends, x.dtype))
        return lambda: experts(x, weights, sorting, groups)

    # Queued before the host waits for the counts, so that the rows can leave right after.
    rows, row_weights = _SpreadRows.apply(x, sorting), weights.flatten().gather(0, sorting.slots)
    traffic = once((experts, "traffic"), lambda: _exchange_counts(ends, len(rows), ep))
    sizes = traffic.sent, traffic.received
    arrived_weights, arrived = (ep.start_exchange(each, *sizes) for each in (row_weights, rows))
    groups = Groups(traffic.incoming.sum(0).cumsum(0, dtype=torch.int32), traffic.starts)
    regrouping = _regrouping(traffic.incoming, sum(traffic.received), experts.context.kernels)

    def finish() -> Tensor:
        outputs = experts(arrived(), arrived_weights()[:, None], regrouping, groups)
        returned = ep.start_exchange(outputs, *sizes[::-1])()
        summed: Tensor = _CollectRows.apply(returned, sorting)
        return summed

    return finish


def _sort(experts: ExpertsModule, choices: Tensor, batch: Microbatch) -> tuple[Sorting, Tensor]:
    """Sort the choices by expert, without padding's. Also return where each expert's rows end."""
    kernels, routed, rows = experts.context.kernels, None, choices.numel()
    if real := batch.real_tokens:
        own = experts.context.tp.own_tokens(len(real.on_host))
        routed, rows = real.on_device[own], int(real.on_host[own].sum()) * choices.shape[1]
    chosen = kernels.mark_choices(choices, routed, experts.count)
    counted = chosen.view(-1).cumsum(0, dtype=torch.int32).view_as(chosen)
    slots, tokens, places, ends = kernels.place_choices(choices, routed, counted)
    return Sorting(slots[:rows], tokens[:rows], places, routed, kernels), ends


def _own_groups(experts: ExpertsModule, ends: Tensor, dtype: torch.dtype) -> Groups:
    factors = experts.gate_up.lora_b, experts.down.lora_b
    ranks = [b.shape[1] for b in factors if b is not None]
    if experts.context.products.multiplies_groups(dtype, *experts.widths, *ranks):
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


def _regrouping(counts: Tensor, rows: int, kernels: Kernels) -> Sorting:
    """Rows arrive ordered by source rank, then expert. Reorder them by expert, then source."""
    arrived_ends = counts.flatten().cumsum(0).view_as(counts).T.flatten()
    sorted_ends = counts.T.flatten().cumsum(0)
    numbers = torch.arange(rows, device=counts.device)
    runs = torch.searchsorted(sorted_ends, numbers, right=True)
    slots = numbers + (arrived_ends - sorted_ends)[runs]
    places = torch.empty_like(slots).scatter_(0, slots, numbers)
    return Sorting(slots, slots, places[:, None], None, kernels)
