"""`pipeloom plan`: a dry run that starts no rank and allocates no weight."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from conf.schema import Config
from model.assembled import model_parameters
from model.parameters import parameters_in
from parallel.gpus import ASSUMED
from parallel.planner import NothingFits, Plan
from parallel.planner.auto import SETTINGS, Entry
from parallel.planner.hardware import gpu_of
from parallel.planner.outlook import TIME_RANGE, Outlook, outlook
from pipeloom.printing.plan_report import introduction, report, why_it_lost
from pipeloom.printing.timeline import svg_timeline
from pipeloom.sbatch import script_for
from pipeloom.settings.overrides import Request, load_requests
from pipeloom.settings.quoting import override
from support.errors import UserError
from support.log import log
from support.text import printable, shell_line
from training.job.defaults import is_tuning
from training.job.devices import adopt_cluster, limit_is_assumed
from training.job.job import Job
from training.job.resolve import plan_job
from training.job.search import chosen_keys


def main(arguments: list[str]) -> int:
    options, overrides = _parse(arguments)
    request = load_requests(overrides, "plan")[0]
    job = planned(request.config)

    if options.timeline is not None:
        _write("--timeline", options.timeline, svg_timeline(job.plan))
    if options.sbatch is not None:
        if job.plan.overflow:
            raise UserError(_overflow(job))
        _write("--sbatch", options.sbatch, script_for(job, _pinned(job, request)))
    if options.json:
        print(json.dumps(job_as_json(job, request)))
    else:
        # A pipe has no width, so nothing is wrapped there.
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)
        width = min(console.width, 100)
        with console.capture() as text:
            console.print(report(job.setup, job.plan, width, _outlook(job), job.runners_up))
        print(*(line.rstrip() for line in text.get().splitlines()), sep="\n")
        if job.data or is_tuning(job.config):
            print(printable("\n".join(["", *introduction(job)])))
        if request.config.parallel.search and not job.plan.overflow:
            print("\nTo train by this plan:")
            print(shell_line(["pipeloom", "train", *_pinned(job, request)]))
    if request.config.parallel.search and job.plan.overflow:
        raise UserError(_overflow(job))
    print_notices(job)
    return 0


def planned(config: Config) -> Job:
    try:
        return plan_job(config)
    except NothingFits as error:
        raise UserError(f"{error}{_origin_of_limit(config)}") from error


def print_notices(job: Job) -> None:
    for notice in job.notices:
        log.info(notice)
    if job.plan.overflow:
        log.info(f"warning: {_overflow(job)}")


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--timeline")
    parser.add_argument("--sbatch")
    try:
        options, overrides = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}\nSee `pipeloom plan --help`.") from error
    # This also catches an override that a forgotten file name would swallow.
    if options.timeline is not None and not options.timeline.lower().endswith(".svg"):
        raise UserError(
            f"--timeline draws an SVG, but the file is {options.timeline!r}\n"
            "Give a name that ends in .svg."
        )
    if options.sbatch is not None and "=" in Path(options.sbatch).name:
        raise UserError(
            f"--sbatch needs a file's name, and has {options.sbatch!r}\nGive one first."
        )
    return options, overrides


def _overflow(job: Job) -> str:
    return f"{job.plan.overflow}{_origin_of_limit(job.config)}"


def _origin_of_limit(config: Config) -> str:
    if config.parallel.memory_limit_gib or config.cluster.gpu:
        return ""
    if limit_is_assumed(adopt_cluster(config)):
        return f"\nThe limit is that of an {ASSUMED}. To plan for another GPU, set cluster.gpu."
    return (
        "\nThe limit comes from this machine. To plan for another, set cluster.gpu and "
        "cluster.gpus, or train.device and parallel.memory_limit_gib."
    )


def _write(option: str, name: str, text: str) -> None:
    try:
        Path(name).expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(
            f"cannot write {option} {name}: {error.strerror}\nChoose another place."
        ) from error


def _outlook(job: Job) -> Outlook:
    return outlook(
        job.setup, job.plan, job.config.train.steps, job.config.cluster.price_per_gpu_hour
    )


def _pinned(job: Job, request: Request) -> list[str]:
    """The user's arguments, with all that the planner chose spelled out."""
    keys = chosen_keys(job.setup, job.plan)
    if request.config.parallel.virtual_stages != job.config.parallel.virtual_stages:
        keys["parallel.virtual_stages"] = None
    if request.config.parallel.search and "parallel" not in request.config.typed:
        keys["parallel.search"] = []
    replaced = re.compile(rf"\+*({'|'.join(map(re.escape, keys))})=|\+*parallel=auto$")
    kept = [word for word in request.arguments if not replaced.match(word)]
    return [*kept, *(override(key, value) for key, value in keys.items())]


def job_as_json(job: Job, request: Request) -> dict[str, Any]:
    winner = Entry(job.setup, job.plan)
    specs = model_parameters(job.setup.architecture).values()
    runners_up = [
        _entry_as_json(other) | {"lost_because": why_it_lost(winner, other)}
        for other in job.runners_up
    ]
    return {
        "layout": str(job.plan.layout),
        "schedule": job.plan.schedule,
        "bubble": job.plan.bubble,
        "ranks": [_rank_as_json(job.plan, rank) for rank in range(job.setup.pp)],
        **_entry_as_json(winner),
        **_outlook(job)._asdict(),
        "time_range": TIME_RANGE,
        "gpu": None if job.setup.device == "cpu" else gpu_of(job.setup).name,
        "memory_limit_bytes": job.plan.memory_limit,
        "model_parameters": sum(
            parameters_in(s.numel(), s.role) for s in specs if not s.spread.buffer
        ),
        "overrides": _pinned(job, request),
        "runners_up": runners_up,
    }


def _entry_as_json(entry: Entry) -> dict[str, Any]:
    setup, plan = entry
    return {
        "layout": str(plan.layout),
        "schedule": plan.schedule,
        **{name: getattr(setup, name) for name in SETTINGS},
        "fits": not any(map(plan.is_over, range(setup.pp))),
        "step_time_s": plan.step_seconds,
        "time_s": plan.spent._asdict(),
        "tokens_per_s": setup.step_tokens / plan.step_seconds,
    }


def _rank_as_json(plan: Plan, rank: int) -> dict[str, Any]:
    pairs = plan.program.pairs(rank)
    program = [
        {"op": action.op, "stage": action.stage, "microbatch": action.microbatch}
        | ({"paired": True} if action in pairs else {})
        | ({} if action.peer is None else {"peer": action.peer})
        for action in plan.program.ranks[rank]
    ]
    return {
        "stages": [list(plan.layout.stages[stage]) for stage in plan.program.stages_of(rank)],
        "parameters": plan.parameters[rank],
        "peak_bytes": plan.memory[rank].peak,
        "offloaded_bytes": plan.offloaded[rank],
        "program": program,
    }
