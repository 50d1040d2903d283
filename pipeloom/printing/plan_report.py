"""A plan as people read it."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from model.layout import megatron_refusal
from parallel.planner import Memory, Plan, format_bytes
from parallel.schedule import Op
from parallel.schedule.orders import looped_ranks
from parallel.setup import Setup
from pipeloom.printing.timeline import format_seconds, stage_name, text_timeline


def report(setup: Setup, plan: Plan, width: int) -> Group:
    """All that `pipeloom plan` prints. `width` is the timeline's."""
    ranks = f"pp={setup.pp} × dp={setup.dp} × tp={setup.tp}"
    batch = f"{setup.microbatches} micro-batch(es) of {setup.micro_batch_size} × {setup.seq_len}"
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    facts.add_row("layout", str(plan.layout))
    facts.add_row("schedule", f"{plan.schedule}, {batch} tokens")
    facts.add_row("ranks", f"{ranks}, on {setup.device} in {setup.precision}")
    if setup.architecture.specs.routed_blocks:
        facts.add_row("experts", _experts(setup))
    facts.add_row("bubble", f"{plan.bubble:.1%} of a step")
    facts.add_row("step", f"about {format_seconds(plan.step_seconds)}, from assumed speeds")
    if setup.offload:
        most = format_bytes(max(plan.offloaded))
        facts.add_row("offload", f"up to {most} of host memory for a rank")
    facts.add_row("Megatron-LM", _megatron_verdict(setup, plan))
    tables = rank_table(setup, plan), Text(), _memory_table(plan)
    return Group(facts, Text(), *tables, Text(), text_timeline(plan, width))


def _experts(setup: Setup) -> str:
    count = setup.architecture.moe.experts
    held = f"ep={setup.ep}, {count // setup.ep} of a layer's {count} on a rank"
    if setup.ep == 1:
        return f"{held}; their loads change neither time nor memory"
    return f"{held}; the busiest rank is assumed to get {setup.ep_imbalance:g}× the mean load"


def rank_table(setup: Setup, plan: Plan) -> Table:
    """Which pipeline rank holds what."""
    table = _table("stages", "parameters", "peak tensors")
    table.columns[1].justify = "left"
    for rank in range(setup.pp):
        held = [f"{stage}: {stage_name(plan, stage)}" for stage in plan.program.stages_of(rank)]
        peak = format_bytes(plan.memory[rank].peak)
        table.add_row(str(rank), "  ".join(held), f"{plan.parameters[rank]:,}", peak)
    return table


def _memory_table(plan: Plan) -> Table:
    table = _table(*Memory._fields, "busy")
    for rank, (memory, busy) in enumerate(zip(plan.memory, plan.busy, strict=True)):
        table.add_row(str(rank), *map(format_bytes, memory), f"{busy:.0%}")
    return table


def _table(*titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("pp rank", *titles):
        table.add_column(title, justify="right", overflow="fold")
    return table


def _megatron_verdict(setup: Setup, plan: Plan) -> str:
    if refusal := megatron_refusal(plan.layout, setup.pp):
        return f"refuses this layout: {refusal}"
    if plan.program.stage_ranks != looped_ranks(len(plan.layout.stages), setup.pp):
        return "accepts this layout, but would loop its stages over the ranks, not fold them"
    if any(action.op == Op.BACKWARD_WEIGHT for action in plan.program.ranks[0]):
        return "accepts this layout, but would run it by 1F1B"
    return "accepts this layout"
