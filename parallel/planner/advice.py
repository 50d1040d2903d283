"""Explains a plan that is over the memory limit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from conf.schema import FsdpConfig
from parallel.fsdp_units import choose_units
from parallel.planner.costs import CostModel
from parallel.planner.estimate import Plan, estimate
from parallel.planner.splits import balanced_splits, layout_of, pieces_of
from parallel.schedule import Schedule
from parallel.schedule.schedules import find_schedule
from parallel.setup import Setup
from support.text import format_bytes

LimitOf = Callable[[Setup], int | None]  # FSDP lowers a default limit by its own reserve


class _Remedy(NamedTuple):
    setting: str
    changes: dict[str, Any]  # fields of `Setup`, and perhaps "layout" or "schedule"


def explain_overflow(
    setup: Setup, plan: Plan, limit: int, schedule: Schedule, limit_of: LimitOf
) -> str:
    """Say which rank is over the limit and what would help."""
    way_out = _way_out(setup, plan, schedule, limit, limit_of)
    rank = max(range(setup.pp), key=lambda rank: plan.memory[rank].peak)
    memory = plan.memory[rank]
    has_reserve = setup.shard == "full" and setup.device != "cpu"
    reserve = "; unset, it leaves out a reserve for FSDP's largest unit" if has_reserve else ""
    kinds = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in memory._asdict().items())
    return (
        f"pipeline rank {rank} needs about {format_bytes(memory.peak)}, which is "
        f"{format_bytes(memory.peak - limit)} over the limit of {format_bytes(limit)} "
        f"(parallel.memory_limit_gib{reserve})\n"
        f"  {plan.layout} with {plan.schedule}: {kinds}\n{way_out}"
    )


def explain_closest(setup: Setup, plan: Plan) -> str:
    """Describe the closest plan of a search in which nothing fits."""
    assert plan.memory_limit is not None
    return (
        f"no plan fits on {setup.world_size:,} rank(s): the closest, with {setup.named_degrees}, "
        f"needs about {format_bytes(plan.peak_bytes)} on one, and the limit is "
        f"{format_bytes(plan.memory_limit)}\nUse more GPUs or larger ones, fix fewer settings, or "
        "shorten train.seq_len."
    )


def _way_out(setup: Setup, plan: Plan, schedule: Schedule, limit: int, limit_of: LimitOf) -> str:
    """Suggest only what the planner has found to fit: each remedy alone, then in combination."""
    remedies = list(_remedies(setup, plan, schedule, limit))
    trials = [[remedy] for remedy in remedies]
    trials += [remedies[:count] for count in range(2, len(remedies) + 1)]
    lowest, start = plan.peak_bytes, ""
    for trial in trials:
        peak, own_limit = _tried(setup, plan, schedule, limit_of, trial)
        if peak <= own_limit:
            return f"It fits with {_settings(trial)}."
        if peak < 0.95 * lowest:
            lowest, start = peak, f"With {_settings(trial)} it still needs {format_bytes(peak)}. "
    experts = "parallel.ep, " if setup.architecture.specs.routed_blocks else ""
    return (
        f"{start}Spread the model over more ranks: raise {experts}parallel.pp or parallel.tp, "
        "or raise parallel.dp with parallel.shard=full. parallel=auto tries them all."
    )


def _settings(remedies: list[_Remedy]) -> str:
    words = " ".join(remedy.setting for remedy in remedies).split()
    # If a key is set twice, its last value wins.
    return " ".join({word.partition("=")[0]: word for word in words}.values())


def _remedies(setup: Setup, plan: Plan, schedule: Schedule, limit: int) -> Iterator[_Remedy]:
    """Yield the settings that save memory, those that cost the least speed first."""
    model, stages = CostModel(setup), len(plan.layout.stages)
    in_flight, usual = (model.in_flight(each, stages) for each in (schedule, find_schedule("1f1b")))
    to_1f1b = "parallel.schedule=1f1b"
    if schedule.fewest_stages > 1:  # parallel.layout=even would give 1f1b fewer stages
        to_1f1b += f" parallel.virtual_stages={stages // setup.pp}"
    if schedule.splits_backward or (in_flight and usual and sum(in_flight) > sum(usual)):
        yield _Remedy(to_1f1b, {"schedule": "1f1b"})
    split = next(balanced_splits(model, schedule, stages, limit))
    layout = layout_of(split, pieces_of(setup.architecture))
    if estimate(model.price(layout, schedule), limit, frugal=False).peak_bytes <= limit:
        yield _Remedy(f"parallel.layout='{layout}'", {"layout": layout})
    has_copies, splits_by_tp = setup.dp * setup.cp > 1, not setup.seq_len % (setup.cp * setup.tp)
    if has_copies and setup.shard == "none":
        yield _Remedy("parallel.shard=optimizer", {"shard": "optimizer"})
    if setup.tp > 1 and not setup.sequence_parallel and splits_by_tp:
        yield _Remedy("parallel.sequence_parallel=true", {"sequence_parallel": True})
    if setup.recompute == "none":
        yield _Remedy("parallel.recompute=selective", {"recompute": "selective"})
    if setup.micro_batch_size > 1 and setup.seq_len % setup.token_shares == 0:
        count = setup.microbatches * setup.micro_batch_size
        yield _Remedy("train.micro_batch_size=1", {"micro_batch_size": 1, "microbatches": count})
    # Deferred weight gradients hold most of what recompute would save.
    whole = {"schedule": "1f1b"} if schedule.splits_backward else {}
    also = f" {to_1f1b}" if whole else ""
    if setup.recompute != "full":
        yield _Remedy("parallel.recompute=full" + also, {"recompute": "full", **whole})
    if setup.device != "cpu" and not setup.offload:
        yield _Remedy("parallel.offload=true", {"offload": True})
    if has_copies and setup.shard != "full":
        units = choose_units(setup.architecture, FsdpConfig())
        yield _Remedy("parallel.shard=full" + also, {"shard": "full", "fsdp_units": units, **whole})


def _tried(
    setup: Setup, plan: Plan, schedule: Schedule, limit_of: LimitOf, remedies: list[_Remedy]
) -> tuple[int, int]:
    """The peak with these remedies, and the limit that then holds."""
    changes = {key: value for remedy in remedies for key, value in remedy.changes.items()}
    layout, schedule = changes.pop("layout", plan.layout), changes.pop("schedule", schedule)
    setup = replace(setup, **changes)
    pipeline, limit = CostModel(setup).price(layout, schedule), limit_of(setup) or 0
    return estimate(pipeline, limit, frugal=False).peak_bytes, limit
