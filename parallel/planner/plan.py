"""From the user's settings, which may say `even` or `auto`, to one checked plan."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from model.layout import Layout
from parallel.planner.advice import LimitOf, explain_overflow
from parallel.planner.costs import CostModel, Pipeline
from parallel.planner.estimate import Plan, estimate, or_inf, with_time_spent
from parallel.planner.search import Shapes, choose, search
from parallel.schedule import BrokenProgram, Schedule, build_program, check
from parallel.schedule.schedules import BUILT_IN, find_schedule
from parallel.setup import Setup
from support.errors import UserError

LayoutChoice = Layout | Literal["even", "auto"]

_VIRTUAL_STAGES = (1, 2, 3, 4, 6, 8)
_MOST_PASSES = 1_000_000  # stages times micro-batches


class NothingFits(UserError):
    """The search found no plan within the memory limit."""

    def __init__(self, message: str, closest: Plan | None = None) -> None:
        super().__init__(message)
        self.closest = closest


def make_plan(
    setup: Setup,
    layout: LayoutChoice,
    schedule: str,
    virtual_stages: int | None,
    memory_limit_bytes: int | None,
    known: Sequence[Schedule] = BUILT_IN,
    limit_of: LimitOf | None = None,
) -> Plan:
    """The same arguments give the same plan, on any machine.

    `known` lists the schedules. `limit_of` gives the limit under the settings that advice tries.
    """
    cuts_layers = isinstance(layout, Layout) and layout.cuts_layers
    if cuts_layers and not setup.architecture.specs.can_cut_layers:
        raise UserError(
            "parallel.layout cuts a layer in two, but this model's layers are of a plug-in's own "
            "class\nWrite t in place of a and f."
        )
    shapes, model = shapes_of(setup, layout, schedule, virtual_stages, known), CostModel(setup)
    plan = best_plan(model, layout, shapes, memory_limit_bytes)
    if memory_limit_bytes is None or plan.peak_bytes <= memory_limit_bytes:
        return plan
    chosen = find_schedule(plan.schedule, known)
    limit_of = limit_of or (lambda _: memory_limit_bytes)
    overflow = explain_overflow(setup, plan, memory_limit_bytes, chosen, limit_of)
    plan = replace(plan, overflow=overflow)
    if layout == "auto" or schedule == "auto":
        raise NothingFits(f"no plan fits: in the closest, {plan.overflow}", plan)
    return plan


def best_plan(model: CostModel, layout: LayoutChoice, shapes: Shapes, most: int | None) -> Plan:
    """The fastest plan within `most` bytes or, if none fits, the one that comes closest."""
    limit = or_inf(most)
    for schedule, count in shapes:
        model.setup.even_layout(count)  # refuses absurd sizes
        if schedule not in BUILT_IN:
            _check_plugged_in(schedule, count, model.setup)
    if layout == "auto":
        plan = search(model, shapes, limit)
    else:
        plan = choose((estimate(each, limit) for each in priced(model, layout, shapes)), limit)
    check(plan.program)
    pipeline = model.price(plan.layout, find_schedule(plan.schedule, [each for each, _ in shapes]))
    return replace(with_time_spent(pipeline, plan), memory_limit=most)


def priced(model: CostModel, layout: LayoutChoice, shapes: Shapes) -> Iterator[Pipeline]:
    """A given layout, or else the even one, under each schedule."""
    for schedule, count in shapes:
        given = layout if isinstance(layout, Layout) else model.setup.even_layout(count)
        yield model.price(given, schedule)


def shapes_of(
    setup: Setup,
    layout: LayoutChoice,
    schedule: str,
    virtual_stages: int | None,
    known: Sequence[Schedule],
    most_passes: int = _MOST_PASSES,
) -> Shapes:
    if isinstance(layout, Layout):
        virtual_stages = max(1, len(layout.stages) // setup.pp)
    shapes = [
        (each, setup.pp * virtual)
        for each in _schedules(setup, schedule, virtual_stages, known)
        for virtual in ([virtual_stages] if virtual_stages else _depths(setup, layout, each))
    ]
    return _within_reach(shapes, setup.microbatches, most_passes)


def _schedules(
    setup: Setup, name: str, virtual_stages: int | None, known: Sequence[Schedule]
) -> list[Schedule]:
    if name == "auto":
        may_split = setup.shard != "full" and setup.pp > 1
        may_pair = setup.shard != "full" and setup.ep * setup.cp > 1  # pairing needs all-to-alls
        return [
            each
            for each in known
            if (may_pair if each.pairs_passes else may_split or not each.splits_backward)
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
    """The numbers of stages per rank to consider."""
    fewest = schedule.virtual_stages or schedule.fewest_stages
    # More stages would lengthen the unpaired start and end of a schedule that pairs.
    if layout != "auto" or setup.pp == 1 or schedule.virtual_stages or schedule.pairs_passes:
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


def _within_reach(shapes: Shapes, microbatches: int, most: int) -> Shapes:
    if small := [shape for shape in shapes if shape[1] * microbatches <= most]:
        return small
    raise UserError(
        f"a step of {microbatches:,} micro-batches on {shapes[0][1]:,} stages is more than the "
        f"{most:,} forward passes that can be planned\n"
        "Raise train.micro_batch_size, lower train.global_batch_size, or use fewer stages."
    )
