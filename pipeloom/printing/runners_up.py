"""The plans that a search has rejected, and why."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from parallel.planner import format_bytes
from parallel.planner.auto import Entry

_CAUSES = {"compute": "compute", "bubble": "bubble", "offload": "waiting for offload"}
_SMALL_SETTINGS = ("sequence_parallel", "shard", "recompute", "micro_batch_size")


def runners_up_table(winner: Entry, others: Sequence[Entry]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("runner-up", overflow="fold")
    table.add_column("tokens/s", justify="right")
    table.add_column("why it lost", overflow="fold")
    for other in others:
        setup, plan = other
        differing = [
            f"{name}={str(getattr(setup, name)).lower()}"
            for name in _SMALL_SETTINGS
            if getattr(setup, name) != getattr(winner.setup, name)
        ]
        speed = f"{setup.step_tokens / plan.step_seconds:,.0f}"
        name = " ".join([setup.named_degrees, plan.schedule, *differing])
        table.add_row(name, speed, why_it_lost(winner, other))
    return table


def why_it_lost(winner: Entry, other: Entry) -> str:
    best, (setup, plan) = winner.plan, other
    if any(map(plan.is_over, range(setup.pp))):
        return f"does not fit: a rank needs {format_bytes(plan.peak_bytes)}"
    slower = plan.step_seconds / best.step_seconds - 1
    if slower < 0.001:
        return "as fast, within what a plan can tell"
    losses = (theirs - ours for theirs, ours in zip(plan.spent, best.spent, strict=True))
    _, cause = max(zip(losses, plan.spent._fields, strict=True))
    return f"a step takes {slower:.1%} longer: more {_CAUSES.get(cause, f'{cause} communication')}"
