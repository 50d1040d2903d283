"""A plan as people read it, with the plans that a search has rejected."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from model.layout import megatron_refusal
from parallel.planner import Memory, Plan
from parallel.planner.auto import SETTINGS, Entry
from parallel.planner.auto.space import DEGREES
from parallel.planner.hardware import gpu_of
from parallel.planner.outlook import TIME_RANGE, Outlook
from parallel.schedule import Op
from parallel.schedule.orders import looped_ranks
from parallel.setup import Setup
from pipeloom.printing.timeline import stage_name, text_timeline
from support.text import format_bytes
from training.job.defaults import describe_defaults, describe_passes
from training.job.job import Job

_CAUSES = {"compute": "compute", "bubble": "bubble", "offload": "waiting for offload"}


def report(
    setup: Setup, plan: Plan, width: int, run: Outlook, runners_up: Sequence[Entry]
) -> Group:
    """What `pipeloom plan` prints. `width` is the timeline's."""
    parts: list[RenderableType] = []
    if plan.overflow and plan.memory_limit is not None:
        needs, limit = format_bytes(plan.peak_bytes), format_bytes(plan.memory_limit)
        parts.append(Text(f"DOES NOT FIT: a rank needs {needs}, and may use {limit}.", "bold red"))
    parts += [_facts(setup, plan, run), rank_table(setup, plan)]
    parts += [_memory_table(plan), text_timeline(plan, width)]
    parts += [_runners_up_table(Entry(setup, plan), runners_up)] if runners_up else []
    return Group(*[each for part in parts for each in (Text(), part)][1:])


def _facts(setup: Setup, plan: Plan, run: Outlook) -> Table:
    ranks = " × ".join(word for word in setup.named_degrees.split() if not word.startswith("ep"))
    batch = f"{setup.microbatches} micro-batch(es) of {setup.micro_batch_size} × {setup.seq_len}"
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    facts.add_row("layout", str(plan.layout))
    facts.add_row("schedule", f"{plan.schedule}, {batch} tokens")
    facts.add_row("ranks", f"{ranks}, on {setup.device} in {setup.precision}")
    if setup.device != "cpu":
        facts.add_row("GPUs", _gpus(setup, plan))
        shapes = setup.attention_shapes
        if kernels := setup.workload.attention.names(shapes, setup.precision != "fp32"):
            facts.add_row("attention", kernels)
    by_tokens = " sequence_parallel=true" if setup.sequence_parallel else ""
    facts.add_row("memory", f"shard={setup.shard} recompute={setup.recompute}{by_tokens}")
    if (chunks := setup.workload.tp_chunks) > 1:
        facts.add_row("tp", f"collectives in {chunks} chunks, behind the matrix products")
    if setup.architecture.specs.routed_blocks:
        facts.add_row("experts", _experts(setup))
    facts.add_row("speed", _speed(setup, run))
    if run.days is not None:
        facts.add_row("whole run", _whole_run(setup, run))
    facts.add_row("step", f"{_duration(plan.step_seconds)}, from assumed speeds")
    facts.add_row("time", _time_spent(plan))
    facts.add_row("bubble", f"{plan.bubble:.0%} of a step, with the waits for pp transfers")
    if setup.offload:
        most = format_bytes(max(plan.offloaded))
        facts.add_row("offload", f"up to {most} of host memory for a rank")
    facts.add_row("Megatron-LM", _megatron_verdict(setup, plan))
    return facts


def _gpus(setup: Setup, plan: Plan) -> str:
    gpu = gpu_of(setup)
    name = gpu.name if setup.gpu else f"{gpu.name} (assumed; set cluster.gpu)"
    limit = f", {format_bytes(plan.memory_limit)} for tensors" if plan.memory_limit else ""
    return f"{setup.world_size:,} × {name}, {setup.node_size} a node{limit}"


def _range(planned: float, is_time: bool = True) -> str:
    """The likely range of a time, or else of a rate. Two digits each, as speeds are assumed."""
    ends = sorted(planned * share if is_time else planned / share for share in TIME_RANGE)
    return " to ".join(f"{float(f'{end:.2g}'):,.12g}" for end in ends)


def _duration(seconds: float) -> str:
    units = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1, "ms": 1e-3}
    unit = next((unit for unit in units if seconds >= 2 * units[unit]), "ms")
    return f"{_range(seconds / units[unit])} {unit}"


def _speed(setup: Setup, run: Outlook) -> str:
    speed = f"{_range(run.tokens_per_s, False)} tokens/s"
    if setup.device == "cpu":
        return speed
    each, mfu = _range(run.tokens_per_s / setup.world_size, False), _range(100 * run.mfu, False)
    return f"{speed}, {each} a GPU, {mfu}% MFU"


def _whole_run(setup: Setup, run: Outlook) -> str:
    assert run.days is not None and run.gpu_hours is not None and run.tokens is not None
    words = [f"{run.tokens:,} tokens in {_duration(run.days * 86400)}"]
    if setup.device != "cpu":
        words.append(f"{_range(run.gpu_hours)} GPU-hours")
    if run.cost is not None:
        words.append(f"cost {_range(run.cost)}")
    return ", ".join(words)


def _time_spent(plan: Plan) -> str:
    shares = [(name, seconds / plan.step_seconds) for name, seconds in plan.spent._asdict().items()]
    own, waits = (
        ", ".join(f"{share:.0%} {name}" for name, share in part if share >= 0.005)
        for part in (shares[:2], shares[2:])
    )
    return f"{own}; exposed communication: {waits or 'none'}"


def _experts(setup: Setup) -> str:
    count = setup.architecture.moe.experts
    held = f"ep={setup.ep}, {count // setup.ep} of a layer's {count} on a rank"
    if setup.ep == 1:
        return f"{held}; their loads change neither time nor memory"
    return f"{held}; the busiest rank is assumed to get {setup.ep_imbalance:g}× the mean load"


def introduction(job: Job) -> list[str]:
    """The defaults that a job took, its data, and how often it passes over that."""
    lines = describe_defaults(job.config)
    if job.data:
        lines += [f"Data: {job.corpus.describe()}"]
        lines += describe_passes(job.config, job.origin, job.corpus)
    return lines


def rank_table(setup: Setup, plan: Plan) -> Table:
    """Which pipeline rank holds what."""
    table = _table("pp rank", "stages", "parameters", "peak tensors")
    table.columns[1].justify = "left"
    for rank in range(setup.pp):
        held = [f"{stage}: {stage_name(plan, stage)}" for stage in plan.program.stages_of(rank)]
        peak = format_bytes(plan.memory[rank].peak) + (" OVER" if plan.is_over(rank) else "")
        table.add_row(str(rank), "  ".join(held), f"{plan.parameters[rank]:,}", peak)
    return table


def _memory_table(plan: Plan) -> Table:
    table = _table("pp rank", *Memory._fields, "computing")
    for rank, (memory, busy) in enumerate(zip(plan.memory, plan.computing, strict=True)):
        table.add_row(str(rank), *map(format_bytes, memory), f"{busy:.0%}")
    return table


def _table(*titles: str, justify: JustifyMethod = "right") -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in titles:
        table.add_column(title, justify=justify, overflow="fold")
    return table


def _megatron_verdict(setup: Setup, plan: Plan) -> str:
    if refusal := megatron_refusal(plan.layout, setup.pp):
        return f"refuses this layout: {refusal}"
    if plan.program.stage_ranks != looped_ranks(len(plan.layout.stages), setup.pp):
        return "accepts this layout, but would loop its stages over the ranks, not fold them"
    if any(action.op == Op.BACKWARD_WEIGHT for action in plan.program.ranks[0]):
        return "accepts this layout, but would run it by 1F1B"
    return "accepts this layout"


def _runners_up_table(winner: Entry, others: Sequence[Entry]) -> Table:
    table = _table("runner-up", "why it lost", justify="left")
    for other in others:
        setup, plan = other
        differing = [
            f"{name}={str(getattr(setup, name)).lower()}"
            for name in SETTINGS
            if name not in DEGREES and getattr(setup, name) != getattr(winner.setup, name)
        ]
        name = " ".join([setup.named_degrees, plan.schedule, *differing])
        table.add_row(name, why_it_lost(winner, other))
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
