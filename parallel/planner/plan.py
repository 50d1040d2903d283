"""A layout and a schedule, with the program that runs them."""

from dataclasses import dataclass
from typing import Literal

from conf.errors import UserError
from model.layout import Layout, even_layout
from parallel.schedule import Program, build_program
from parallel.setup import Setup


@dataclass(frozen=True)
class Plan:
    layout: Layout
    schedule: str
    program: Program
    overflow: str | None = None


def make_plan(
    setup: Setup,
    layout: Layout | Literal["even", "auto"],
    schedule: str,
    virtual_stages: int | None,
    memory_limit_bytes: int | None,
) -> Plan:
    schedule = "1f1b" if schedule == "auto" else schedule
    if setup.shard == "full" and schedule in ("zero_bubble", "zbv"):
        raise UserError(f"parallel.schedule={schedule} cannot run with parallel.shard=full")
    if not isinstance(layout, Layout):
        count = setup.pp * (virtual_stages or (2 if schedule == "zbv" else 1))
        layout = even_layout(setup.architecture.num_layers, setup.architecture.mtp_layers, count)
    program = build_program(
        schedule, len(layout.stages), setup.pp, setup.microbatches, setup.overlap_p2p
    )
    return Plan(layout, schedule, program)
