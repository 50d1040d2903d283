"""A plan as people read it."""

from rich import box
from rich.table import Table

from parallel.planner import Plan, format_bytes
from parallel.setup import Setup


def rank_table(setup: Setup, plan: Plan) -> Table:
    """Which pipeline rank holds what."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("pp rank", justify="right")
    table.add_column("stages")
    table.add_column("parameters", justify="right")
    table.add_column("peak tensors", justify="right")
    for rank in range(setup.pp):
        held = [f"{s}: {plan.layout.stages[s] or '-'}" for s in plan.program.stages_of(rank)]
        peak = format_bytes(plan.memory[rank].peak)
        table.add_row(str(rank), "  ".join(held), f"{plan.parameters[rank]:,}", peak)
    return table
