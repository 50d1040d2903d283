"""Reads what a process asked of the null runtime."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace as Call  # `kind`, and the fields that its stand-in logs

COMPUTE_STREAM = 0
OPTIMIZER_KERNEL = "FusedOptimizer"
_ATTENTION_KERNELS = ("flash_fwd(_splitkv)?_kernelI", "flash_bwd_dq_dk_dv")


def read(path: Path) -> list[Call]:
    calls = []
    for line in path.read_text().splitlines():
        kind, *fields = line.split()
        pairs = (field.split("=", 1) for field in fields)
        calls.append(Call(kind=kind, **{k: int(v) if v.isdigit() else v for k, v in pairs}))
    return calls


def read_ranks(folder: Path) -> list[list[Call]]:
    """The calls of each rank of a job, in the ranks' order."""
    ranks = {}
    for calls in map(read, folder.glob("*.log")):
        if connections := of_kind(calls, "connect"):
            ranks[max(connections, key=lambda call: call.ranks).rank] = calls
    return [ranks[rank] for rank in range(len(ranks))]


def of_kind(calls: list[Call], kind: str, **fields: object) -> list[Call]:
    return [call for call in calls if call.kind == kind and fields.items() <= vars(call).items()]


def launches(calls: list[Call]) -> list[Call]:
    """The work that the GPU is given, collectives aside."""
    return [call for call in calls if call.kind in ("kernel", "product", "copy")]


def steps(calls: list[Call]) -> list[list[Call]]:
    """The calls from the start of each optimizer step to the start of the next."""
    starts, computed = [], False
    for index, call in enumerate(calls):
        computed |= call.kind == "product"
        if computed and call.kind == "kernel" and OPTIMIZER_KERNEL in call.name:
            starts.append(index)
            computed = False
    return [calls[start:end] for start, end in pairwise(starts)]


def launches_per_layer(calls: list[Call]) -> int:
    """In a decoder layer's forward and backward: from one layer's attention to the next one's.

    Some stage must have two layers.
    """
    names = [getattr(call, "name", "") for call in launches(calls)]
    total = 0
    for attention in _ATTENTION_KERNELS:
        places = [index for index, name in enumerate(names) if re.search(attention, name)]
        total += min(later - earlier for earlier, later in pairwise(places))
    return total


def overlaps(calls: list[Call], kind: str, **fields: object) -> Iterator[tuple[Call, int]]:
    """Each such call, and how many products are queued before the compute must wait for it.

    A collective also ends its overlap when the compute waits for a later one of its communicator.
    """
    for index, call in enumerate(calls):
        if of_kind([call], kind, **fields):
            yield call, _products_beside(call, calls[index + 1 :])


def _products_beside(call: Call, later: list[Call]) -> int:
    if call.stream == COMPUTE_STREAM:
        return 0
    products, events = 0, set()
    for other in later:
        if other.kind == "record":
            (events.add if other.stream == call.stream else events.discard)(other.event)
        if getattr(other, "stream", None) != COMPUTE_STREAM:
            continue
        queued_behind = other.kind == call.kind == "collective" and (
            other.communicator == call.communicator
        )
        if queued_behind or (other.kind == "wait" and other.event in events):
            break
        products += other.kind == "product"
    return products
