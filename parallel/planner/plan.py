"""From the user's settings, which may say `even` or `auto`, to one checked plan."""

import math
from dataclasses import replace
from typing import Literal

from conf.errors import UserError
from model.layout import Layout, even_layout
from parallel.planner.advice import explain_overflow
from parallel.planner.costs import CostModel
from parallel.planner.estimate import Plan, estimate
from parallel.planner.search import choose, search
from parallel.schedule import check
from parallel.schedule.build import FIXED_ORDERS, SCHEDULES, SPLIT_SCHEDULES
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
) -> Plan:
    """The same arguments give the same plan, on any machine."""
    limit = math.inf if memory_limit_bytes is None else memory_limit_bytes
    if isinstance(layout, Layout):
        virtual_stages = max(1, len(layout.stages) // setup.pp)
    shapes = [
        (name, setup.pp * virtual)
        for name in _schedules(setup, schedule, virtual_stages)
        for virtual in ([virtual_stages] if virtual_stages else _depths(setup, layout, name))
    ]
    shapes = _within_reach(shapes, setup.microbatches)
    even = {count: _even(setup, count) for _, count in shapes}  # also refuses absurd sizes
    model = CostModel(setup)
    if layout == "auto":
        plan = search(model, shapes, limit)
    else:
        given = layout if isinstance(layout, Layout) else None
        pipelines = (model.price(given or even[count], name) for name, count in shapes)
        plan = choose((estimate(pipeline, limit) for pipeline in pipelines), limit)
    check(plan.program)

    if memory_limit_bytes is None or plan.peak_bytes <= memory_limit_bytes:
        return plan
    overflow = explain_overflow(setup, plan, memory_limit_bytes)
    if layout == "auto" or schedule == "auto":
        raise NothingFits(f"no plan fits: in the closest, {overflow}")
    return replace(plan, overflow=overflow)


def _schedules(setup: Setup, schedule: str, virtual_stages: int | None) -> list[str]:
    if schedule == "auto":
        if setup.shard == "full" or setup.pp == 1:
            return list(FIXED_ORDERS)
        # On one stage a rank, zbv is zero_bubble.
        return [name for name in SCHEDULES if (name, virtual_stages) != ("zbv", 1)]
    if schedule in SPLIT_SCHEDULES and setup.shard == "full":
        raise UserError(
            f"parallel.schedule={schedule} cannot run with parallel.shard=full: FSDP scatters a "
            "gradient as soon as backward leaves its block, before the put-off weight work\n"
            "Set parallel.schedule=1f1b, or parallel.shard=optimizer."
        )
    return [schedule]


def _depths(setup: Setup, layout: Layout | str, schedule: str) -> list[int]:
    """The numbers of stages a rank to consider."""
    fewest = 2 if schedule == "zbv" else 1
    if layout != "auto" or setup.pp == 1:
        return [fewest]
    blocks = setup.architecture.num_layers + setup.architecture.mtp_layers + 2
    most = max(fewest, math.ceil(blocks / setup.pp))
    return [count for count in _VIRTUAL_STAGES if fewest <= count <= most]


def _within_reach(shapes: list[tuple[str, int]], microbatches: int) -> list[tuple[str, int]]:
    if small := [shape for shape in shapes if shape[1] * microbatches <= _MOST_PASSES]:
        return small
    raise UserError(
        f"a step of {microbatches:,} micro-batches on {shapes[0][1]:,} stages is more than the "
        f"{_MOST_PASSES:,} forward passes that a program may have\n"
        "Raise train.micro_batch_size, lower train.global_batch_size, or use fewer stages."
    )


def _even(setup: Setup, num_stages: int) -> Layout:
    return even_layout(setup.architecture.num_layers, setup.architecture.mtp_layers, num_stages)
