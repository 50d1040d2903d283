"""The arithmetic of routers and of sorting tokens by expert, eager or compiled.

Logits and scores are [tokens, experts] in fp32, and choices are [tokens, top_k]. Each function
makes the scores again from the logits, which costs nothing once it is compiled.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """The fields of a `Router` spec that the kernels read, copied by name when it is built."""

    experts: int
    top_k: int
    scoring: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


class TokenPlace(NamedTuple):
    """Where a rank's tokens lie in a micro-batch whose samples are laid end to end."""

    tokens: Tensor  # the index of each; they need not be consecutive
    samples: int
    seq_len: int


def choose_experts(logits: Tensor, bias: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The biased scores, and [2, tokens, top_k]: the top experts with and without the bias."""
    scores = _scores(logits, rule)
    biased = scores + bias
    both = torch.stack([in_best_groups(biased, rule), scores])
    return biased, both.topk(rule.top_k, sorted=False).indices


def in_best_groups(biased: Tensor, rule: Rule) -> Tensor:
    if rule.top_groups == rule.groups:
        return biased
    grouped = biased.reshape(len(biased), rule.groups, -1)
    best = grouped.topk(2).values.sum(2).topk(rule.top_groups, sorted=False).indices
    return grouped.where(_is_among(best, rule.groups)[:, :, None], -torch.inf).flatten(1)


def routing_weights(logits: Tensor, choices: Tensor, rule: Rule) -> Tensor:
    if rule.normalize and rule.scoring == "softmax":  # the other experts' scores cancel
        return _scaled(logits.gather(1, choices).softmax(1), rule)
    weights = _scores(logits, rule).gather(1, choices)
    return _scaled(weights / _row_sums(weights) if rule.normalize else weights, rule)


def sum_by_sample(
    logits: Tensor, picks: Tensor, real: Tensor, rule: Rule, place: TokenPlace
) -> Tensor:
    """The sums of a `Usage`, stacked. `picks` are those of `choose_experts`."""
    scores = _scores(logits, rule)
    shares = scores / _row_sums(scores) if rule.scoring == "sigmoid" else scores
    chosen, favoured = (_is_among(each, rule.experts).float() for each in picks.unbind())
    terms = torch.stack([chosen, favoured, shares]) * real[:, None]
    if (everyone := place.samples * place.seq_len) > len(logits):  # with other tp or cp ranks
        terms = terms.new_zeros(3, everyone, rule.experts).index_copy_(1, place.tokens, terms)
    return terms.view(3, place.samples, place.seq_len, -1).sum(2)


def router_backward(
    grad: Tensor,
    logits: Tensor,
    choices: Tensor,
    favoured: Tensor,
    real: Tensor,
    step_tokens: Tensor,
    rule: Rule,
    balance_weight: float,
    z_weight: float,
    place: TokenPlace,
    dtype: torch.dtype,
) -> Tensor:
    """The logits' gradient, from the routing weights' and from the balance loss and z-loss.

    Both losses are means over the real tokens of the step, of which all ranks have `step_tokens`.
    """
    scores, grad, is_sigmoid = _scores(logits, rule), _scaled(grad, rule), rule.scoring == "sigmoid"
    if rule.normalize:
        grad = _normalize_backward(grad, scores.gather(1, choices))
    scores_grad = _scattered(grad, choices, rule.experts)
    token_weights = real[:, None] / step_tokens.clamp(min=1)
    if balance_weight:
        samples = place.tokens // place.seq_len
        rates = favoured / favoured.sum(1, keepdim=True).clamp(min=1)
        shares_grad = rates[samples] * token_weights * (balance_weight * rule.experts)
        scores_grad += _normalize_backward(shares_grad, scores) if is_sigmoid else shares_grad
    if is_sigmoid:
        logits_grad = scores_grad * scores * (1 - scores)
    else:
        logits_grad = scores * (scores_grad - (scores_grad * scores).sum(1, keepdim=True))
    if z_weight:
        log_sums = logits.logsumexp(1, keepdim=True)
        logits_grad += 2 * z_weight * token_weights * log_sums * (logits - log_sums).exp()
    return logits_grad.to(dtype)


def mark_choices(choices: Tensor, routed: Tensor | None, experts: int) -> Tensor:
    """[experts, tokens] in int32: 1 where the token goes to the expert."""
    chosen = _is_among(choices, experts).T
    chosen = chosen if routed is None else chosen & routed
    return chosen.to(torch.int32, memory_format=torch.contiguous_format)


def place_choices(
    choices: Tensor, routed: Tensor | None, counted: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A counting sort. `counted` is the running sum of `mark_choices`, expert after expert.

    Returns the tensors of a `Sorting`, the first two with unused entries at their ends, and where
    each expert's rows end.
    """
    size, top_k = choices.numel(), choices.shape[1]
    places = counted.T.gather(1, choices).long() - 1
    targets = places
    if routed is not None:
        targets, places = places.where(routed[:, None], size), places.where(routed[:, None], 0)
    numbers = torch.arange(size, device=choices.device).view_as(choices)
    slots = numbers.new_empty(size + 1).index_put_((targets,), numbers)
    tokens = numbers.new_empty(size + 1).index_put_((targets,), numbers // top_k)
    return slots, tokens, places, counted[:, -1].clone(memory_format=torch.contiguous_format)


def count_choices(
    choices: Tensor, routed: Tensor | None, experts: int, ranks: int, on_node: int
) -> Tensor:
    """For each rank, the tokens for each of its experts, each rank of its node, and that node."""
    chosen = mark_choices(choices, routed, experts).view(ranks, -1, len(choices))
    to_ranks = chosen.amax(1).view(-1, on_node, len(choices))
    of_nodes = torch.cat([to_ranks.sum(2), to_ranks.amax(1).sum(1, keepdim=True)], 1)
    return torch.cat([chosen.sum(2), of_nodes[:, None].expand(-1, on_node, -1).flatten(0, 1)], 1)


def next_stops(routes: Tensor, first: int, outer: int, inner: int) -> Tensor:
    """Which run of `inner` experts each choice is in, among the `outer` from `first` on.

    A choice outside them gets the highest key, as does one whose token goes there already. A row
    of `routes` has a token's weights, and then its choices.
    """
    choices = routes[:, routes.shape[1] // 2 :].int() - first
    stops = (choices // inner).where((choices >= 0) & (choices < outer), outer)
    if inner > 1:
        order = torch.arange(stops.shape[1], device=stops.device)
        repeats = (stops[:, :, None] == stops[:, None]) & (order[:, None] > order)
        stops = stops.masked_fill(repeats.any(2), outer)
    return stops.short()


def _scores(logits: Tensor, rule: Rule) -> Tensor:
    return logits.sigmoid() if rule.scoring == "sigmoid" else logits.softmax(1)


def _scaled(x: Tensor, rule: Rule) -> Tensor:
    return x if rule.scale == 1 else x * rule.scale


def _row_sums(scores: Tensor) -> Tensor:
    return scores.sum(1, keepdim=True) + 1e-20


def _normalize_backward(grad: Tensor, scores: Tensor) -> Tensor:
    sums = _row_sums(scores)
    return (grad - (grad * scores).sum(1, keepdim=True) / sums) / sums


def _is_among(choices: Tensor, count: int) -> Tensor:
    return _scattered(torch.ones_like(choices, dtype=torch.bool), choices, count)


def _scattered(values: Tensor, columns: Tensor, width: int) -> Tensor:
    """[rows, width] with each row's `values` in its distinct `columns`, and zeros elsewhere."""
    if not torch.compiler.is_compiling():
        return values.new_zeros(len(values), width).scatter_(1, columns, values)
    # The compiler fuses comparisons into their neighbours, where a scatter would take two kernels.
    numbers = torch.arange(width, device=values.device)
    pairs = zip(values.split(1, 1), columns.split(1, 1), strict=True)
    spread: Tensor = reduce(torch.add, [value * (column == numbers) for value, column in pairs])
    return spread
