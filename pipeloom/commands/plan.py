"""`pipeloom plan`: a dry run that starts no rank and allocates no weight."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from conf.errors import UserError
from conf.schema import Config
from parallel.planner import NothingFits, Plan
from parallel.schedule import Action
from pipeloom.printing.plan_report import report
from pipeloom.printing.timeline import svg_timeline
from pipeloom.settings.overrides import load_config
from training.job.resolve import Job, plan_job


def main(arguments: list[str]) -> int:
    options, overrides = _parse(arguments)
    job = planned(load_config(overrides, "plan"))

    if options.timeline is not None:
        _write(Path(options.timeline).expanduser(), svg_timeline(job.plan))
    if options.json:
        print(json.dumps(as_json(job.plan)))
    else:
        # A pipe has no width, so nothing is wrapped there.
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)
        with console.capture() as text:
            console.print(report(job.setup, job.plan, min(console.width, 100)))
        print(*(line.rstrip() for line in text.get().splitlines()), sep="\n")
    print_notices(job)
    return 0


def planned(config: Config) -> Job:
    try:
        return plan_job(config)
    except NothingFits as error:
        raise UserError(f"{error}{_other_machine(config)}") from error


def print_notices(job: Job) -> None:
    for notice in job.notices:
        print(notice, file=sys.stderr)
    if job.plan.overflow:
        print(f"warning: {job.plan.overflow}{_other_machine(job.config)}", file=sys.stderr)


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--timeline")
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
    return options, overrides


def _other_machine(config: Config) -> str:
    if config.parallel.memory_limit_gib:
        return ""
    return (
        "\nThe limit comes from this machine. To plan for another, set train.device and "
        "parallel.memory_limit_gib."
    )


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(
            f"cannot write --timeline {path}: {error.strerror}\nChoose another place."
        ) from error


def as_json(plan: Plan) -> dict[str, Any]:
    ranks = [
        {
            "stages": [list(plan.layout.stages[stage]) for stage in plan.program.stages_of(rank)],
            "parameters": plan.parameters[rank],
            "peak_bytes": plan.memory[rank].peak,
            "offloaded_bytes": plan.offloaded[rank],
            "program": [_action_as_json(action) for action in actions],
        }
        for rank, actions in enumerate(plan.program.ranks)
    ]
    layout = str(plan.layout)
    return {"layout": layout, "schedule": plan.schedule, "bubble": plan.bubble, "ranks": ranks}


def _action_as_json(action: Action) -> dict[str, Any]:
    peer = {} if action.peer is None else {"peer": action.peer}
    return {"op": action.op, "stage": action.stage, "microbatch": action.microbatch, **peer}
