"""An emulation of 8 and 16 pipeline ranks, for Pipeloom, torch's pipelining and megatron-core.

The executors and the transfers are real. A stage sleeps for the time that the planner gives its
blocks on an H100, and a hidden state has 32 KiB, so that a few cores can move them all. Each
peer's own orders of passes go through Pipeloom's search for the best split of whole layers within
the same memory, and all that might be its fastest are tried.
"""

import argparse
import math
import statistics
import sys
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks import emulated
from benchmarks.peers import torch_pipelining
from benchmarks.ranks import Ranks, preload
from benchmarks.rounds import alternate, paired_ratio
from model.layout import Layout
from parallel.planner.costs import CostModel
from parallel.planner.estimate import Plan
from parallel.planner.plan import best_plan, shapes_of
from parallel.planner.search import search_whole_layers
from parallel.planner.times import Passes
from parallel.schedule.schedules import find_schedule
from pipeloom.settings.overrides import load_config
from training.job.resolve import plan_job

MODELS = {"llama3_8b": "", "llama3_70b": "parallel.tp=8 parallel.sequence_parallel=true"}
JOB = """cluster.gpu=H100 train.seq_len=8192 train.micro_batch_size=1 parallel.dp=1
    parallel.layout=auto parallel.schedule=auto"""
OURS, BASELINE = "Pipeloom", "torch, even split"
TOKENS = 1024  # of a hidden state, whatever the job's
SHORTEST_STEP = 0.97  # as a share of its plan


class Entry(NamedTuple):
    contender: type
    plan: Plan


def entries(job, slow_motion):
    torch = torch_pipelining.as_schedules()
    megatron = find_schedule("1f1b")  # Pipeloom's is Megatron's order
    even_1f1b = [(torch["1F1B"], job.setup.pp)]
    baseline = best_plan(CostModel(job.setup), "even", even_1f1b, job.plan.memory_limit)
    return {
        OURS: Entry(emulated.Pipeloom, job.plan),
        BASELINE: Entry(emulated.Torch, baseline),
        "torch, best": fastest(emulated.Torch, torch.values(), job, slow_motion),
        "megatron-core, best": fastest(emulated.Megatron, [megatron], job, slow_motion),
    }


def fastest(contender, schedules, job, slow_motion):
    """By trial, as a plan knows nothing of what a peer's executor costs."""
    setup, limit, model = job.setup, job.plan.memory_limit, CostModel(job.setup)
    plans = [
        search_whole_layers(model, [shape], limit)
        for schedule in schedules
        for shape in shapes_of(setup, "auto", schedule.name, None, [schedule])
    ]
    best, best_seconds = None, math.inf
    for plan in sorted(plans, key=lambda plan: plan.timeline.length):
        if plan.peak_bytes > limit or plan.timeline.length * SHORTEST_STEP > best_seconds:
            continue
        with Ranks(setup.pp, "cpu", contender, emulation_of(plan, setup, slow_motion)) as ranks:
            ranks.step()
            seconds = ranks.step() / slow_motion
        tried = f"{contender.__name__}, {plan.schedule}, {len(plan.layout.stages)} stages"
        print(f"{tried}: {seconds:.3f} s, planned {plan.timeline.length:.3f}", file=sys.stderr)
        if seconds < best_seconds:
            best, best_seconds = plan, seconds
    return Entry(contender, best)


def emulation_of(plan, setup, slow_motion):
    """A layer takes the time of its two halves, so that every layout has the same work."""
    model, stages = CostModel(setup), []
    halved = Layout(tuple(stage.replace("t", "af") for stage in plan.layout.stages))
    for blocks in halved.blocks:
        passes = [model.cost_of(block).passes for block in blocks]
        stages.append(Passes(*(slow_motion * sum(own) for own in zip(*passes, strict=True))))
    return emulated.Emulation(plan.program, plan.schedule, stages, TOKENS)


def compare(name, pp, options):
    batch = f"parallel.pp={pp} train.global_batch_size={2 * pp}"
    arguments = f"model={name} {JOB} {MODELS[name]} {batch}".split()
    job = plan_job(load_config([*arguments, *options.overrides], "plan"))
    slow_motion = options.slow_motion or pp / 4
    chosen = entries(job, slow_motion)
    with ExitStack() as alive:
        ranks = {}
        for label, (contender, plan) in chosen.items():
            emulation = emulation_of(plan, job.setup, slow_motion)
            ranks[label] = alive.enter_context(Ranks(pp, "cpu", contender, emulation))
            ranks[label].step()
        times = alternate({label: each.step for label, each in ranks.items()}, options.rounds, 0)
        slept = {label: sum(each.ask(emulated.slept)) for label, each in ranks.items()}
    if not math.isclose(min(slept.values()), max(slept.values())):
        raise SystemExit(f"error: the contenders did not do the same work: {slept}")

    print(f"\n{name} at pp={pp}, {job.setup.microbatches} micro-batches, {slow_motion:g}× slowed\n")
    print("| | Schedule | Layout | GiB | Planned s | Measured s | Pipeloom's tokens/s over it |")
    print("|---|---|---|---|---|---|---|")
    for label, (_, plan) in chosen.items():
        measured = statistics.median(times[label]) / slow_motion
        figures = f"{plan.peak_bytes / 2**30:.1f} | {plan.timeline.length:.3f} | {measured:.3f}"
        layout, ratio = str(plan.layout), paired_ratio(times[label], times[OURS])
        print(f"| {label} | {plan.schedule} | `{layout}` | {figures} | {ratio} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to the planned job")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--pp", nargs="+", type=int, default=[8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--slow-motion",
        type=float,
        help="sleep this many times longer, so that ranks do not wait for a core; unset: pp / 4",
    )
    options = parser.parse_intermixed_args()
    preload("benchmarks.emulated")
    for name in options.models:
        for pp in options.pp:
            compare(name, pp, options)


if __name__ == "__main__":
    main()
