"""From the user's settings, which may say `even` or `auto`, to one checked plan."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from conf.errors import UserError
from model.layout import Layout, even_layout
from parallel.planner.advice import explain_overflow
from parallel.planner.costs import CostModel
from parallel.planner.estimate import Plan, estimate
from parallel.planner.search import choose, search
from parallel.schedule import BrokenProgram, Schedule, build_program, check
from parallel.schedule.schedules import BUILT_IN, find_schedule
from parallel.setup import Setup

_VIRTUAL_STAGES = (1, 2, 3, 4, 6, 8)
_MOST_PASSES = 1_000_000  # stages times micro-batches


class NothingFits(UserError):
    """The search found no plan within the memory limit."""


def make_plan(
    setup: Setup,
    layout: Layout | Literal["even", "auto"],
    schedule: str,
    virtual_stages: int | None,
    memory_limit_bytes: int | None,
    known: Sequence[Schedule] = BUILT_IN,
) -> Plan:
    """The same arguments give the same plan, on any machine. `known` lists the schedules."""
    limit = math.inf if memory_limit_bytes is None else memory_limit_bytes
    if isinstance(layout, Layout):
        virtual_stages = max(1, len(layout.stages) // setup.pp)
    shapes = [
        (each, setup.pp * virtual)
        for each in _schedules(setup, schedule, virtual_stages, known)
        for virtual in ([virtual_stages] if virtual_stages else _depths(setup, layout, each))
    ]
    shapes = _within_reach(shapes, setup.microbatches)
    even = {count: _even(setup, count) for _, count in shapes}  # also refuses absurd sizes
    model = CostModel(setup)
    for each, count in shapes:
        if each not in BUILT_IN:
            _check_plugged_in(each, count, setup)
    if layout == "auto":
        plan = search(model, shapes, limit)
    else:
        given = layout if isinstance(layout, Layout) else None
        pipelines = (model.price(given or even[count], each) for each, count in shapes)
        plan = choose((estimate(pipeline, limit) for pipeline in pipelines), limit)
    check(plan.program)

    if memory_limit_bytes is None or plan.peak_bytes <= memory_limit_bytes:
        return plan
    chosen = find_schedule(plan.schedule, known)
    overflow = explain_overflow(setup, plan, memory_limit_bytes, chosen)
    if layout == "auto" or schedule == "auto":
        raise NothingFits(f"no plan fits: in the closest, {overflow}")
    return replace(plan, overflow=overflow)


def _schedules(
    setup: Setup, name: str, virtual_stages: int | None, known: Sequence[Schedule]
) -> list[Schedule]:
    if name == "auto":
        may_split = setup.shard != "full" and setup.pp > 1
        return [
            each
            for each in known
            if may_split or not each.splits_backward
            if not virtual_stages or each.fewest_stages <= virtual_stages
            if not virtual_stages or each.virtual_stages in (None, virtual_stages)
        ]
    schedule = find_schedule(name, known)
    if schedule.splits_backward and setup.shard == "full":
        raise UserError(
            f"parallel.schedule={name} cannot run with parallel.shard=full: FSDP scatters a "
            "gradient as soon as backward leaves its block, before the deferred weight gradients\n"
            "Set parallel.schedule=1f1b, or parallel.shard=optimizer."
        )
    return [schedule]


def _depths(setup: Setup, layout: Layout | str, schedule: Schedule) -> list[int]:
    """The numbers of stages a rank to consider."""
    fewest = schedule.virtual_stages or schedule.fewest_stages
    if layout != "auto" or setup.pp == 1 or schedule.virtual_stages:
        return [fewest]
    blocks = setup.architecture.num_layers + setup.architecture.mtp_layers + 2
    return [fewest, *(n for n in _VIRTUAL_STAGES if fewest < n <= math.ceil(blocks / setup.pp))]


def _check_plugged_in(schedule: Schedule, num_stages: int, setup: Setup) -> None:
    try:
        build_program(schedule, num_stages, setup.pp, setup.microbatches)
    except BrokenProgram as error:
        raise UserError(
            f"the schedule {schedule.name} cannot run {setup.microbatches} micro-batches on "
            f"{num_stages} stages and {setup.pp} ranks: {error}\n"
            "Mend its orders or its placement, or give it the virtual_stages that it can run."
        ) from error


def _within_reach(
    shapes: list[tuple[Schedule, int]], microbatches: int
) -> list[tuple[Schedule, int]]:
    if small := [shape for shape in shapes if shape[1] * microbatches <= _MOST_PASSES]:
        return small
    raise UserError(
        f"a step of {microbatches:,} micro-batches on {shapes[0][1]:,} stages is more than the "
        f"{_MOST_PASSES:,} forward passes that a program may have\n"
        "Raise train.micro_batch_size, lower train.global_batch_size, or use fewer stages."
    )


def _even(setup: Setup, num_stages: int) -> Layout:
    return even_layout(setup.architecture.num_layers, setup.architecture.mtp_layers, num_stages)
