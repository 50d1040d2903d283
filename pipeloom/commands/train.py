"""`pipeloom train`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from conf.values import flatten, with_keys
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.printing.comparison import comparison_table, read_histories
from pipeloom.printing.display import Display
from pipeloom.printing.plan_report import introduction, rank_table
from pipeloom.sbatch import resume_line
from pipeloom.settings.overrides import Request, load_requests
from pipeloom.settings.quoting import override, resume_command
from support.errors import UserError
from support.log import log
from support.megatron import import_megatron
from support.text import shell_line
from training import run_folder
from training.job.defaults import length_key
from training.job.job import Job
from training.job.origin import differences
from training.job.resolve import resolve_job
from training.job.saved import write_note
from training.tracking.labels import drop_run_id

if TYPE_CHECKING:
    from training.launch.processes import Outcome
    from training.launch.rank import Rank, Work
    from training.loop import Ending


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        requests = load_requests(arguments, "train")
        runs = _arrange_sweep(requests) if len(requests) > 1 else [(requests[0], None)]
        reported = []
        for number, (request, folder) in enumerate(runs):
            job = resolve_job(request.config, new_dir=folder)
            if len(runs) > 1 and not (job.outer.rank if job.outer else job.config.launch.node_rank):
                print(_heading(requests, number), flush=True)
                reported.append(job.run_dir)
            command = partial(resume_command, request.arguments)
            outcome = launch_training(partial(run_on_rank, command), job)
            if outcome.status or outcome.stopped:
                return outcome.status
    if reported:
        print(f"\n{comparison_table(read_histories(reported))}")
    return 0


def _heading(requests: list[Request], number: int) -> str:
    own = requests[number].arguments
    swept = [word for word in own if any(word not in other.arguments for other in requests)]
    gap = "\n" if number else ""
    return f"{gap}Job {number + 1} of {len(requests)}: {shell_line(swept)}"


def launch_training(work: "Work[Job]", job: Job) -> "Outcome":
    # Import after the quick checks, and before the ranks fork, so that the slow imports run once.
    import training.loop  # noqa: F401
    from training.launch.processes import launch

    import_megatron("optimizer_param_scheduler")
    return launch(work, job)


def _arrange_sweep(requests: list[Request]) -> list[tuple[Request, Path | None]]:
    """Give each job its own folder and a common W&B group, and check all before any starts."""
    drop_run_id(requests[0].config)
    sweep = run_folder.new_name()
    asked = [flatten(asdict(request.config)) for request in requests]
    swept = [key for key, first in asked[0].items() if any(own.get(key) != first for own in asked)]
    given = [request.config.run.dir for request in requests]
    runs: list[tuple[Request, Path | None]] = []
    for number, (config, arguments) in enumerate(requests):
        shared = config.run.dir if given.count(config.run.dir) > 1 else None
        own = {
            "run.dir": str(Path(shared, str(number))) if shared else config.run.dir,
            "wandb.group": config.wandb.group or Path(shared or sweep).absolute().name,
        }
        config = with_keys(config, own)
        _check_is_the_same_job(resolve_job(config, new_dir=sweep), swept)
        # The job's resume command must name the same group.
        arguments = [*arguments, override("wandb.group", config.wandb.group)]
        runs.append((Request(config, arguments), sweep / str(number)))
    return runs


def _check_is_the_same_job(job: Job, swept: list[str]) -> None:
    """Folders are numbered by position, so changed sweep values could resume the wrong job."""
    if job.origin.kind != "resume" or not job.origin.state:
        return
    now, saved = flatten(asdict(job.config)), flatten(job.origin.state.config)
    ours = {key: now[key] for key in swept if key != "run.dir" and key in now}
    if lines := differences(ours, saved, "  {key} is {ours} here, and {theirs} there"):
        raise UserError(
            "\n".join([f"{job.run_dir} holds another job of an earlier multirun", *lines])
            + "\nKeep the values in their old order and add new ones last, or change run.dir."
        )


def run_on_rank(command: Callable[[Path], str], job: Job, rank: "Rank") -> int:
    """`command` gives the line that resumes a folder."""
    from training.loop import train

    def on_start() -> None:
        write_note(job.run_dir, job.derived)
        display.open_log()

    setup, steps = job.setup, job.config.train.steps
    with Display(rank.number == 0, job.run_dir / run_folder.LOG, steps) as display:
        if not job.is_finished:
            display.open_log()
        log.info(job.headline)
        display.show(rank_table(setup, job.plan))
        for notice in [*introduction(job), *job.notices]:
            log.info(notice)
        ending = train(job, rank, display, on_start)
        display.end_bar()
        _say_how_it_ended(job, ending, command(job.run_dir))
    return 0


def _say_how_it_ended(job: Job, ending: "Ending", resume: str) -> None:
    steps = job.config.train.steps
    if not (ending.metrics or ending.checkpoint):
        log.info(f"Nothing to do: the run is at step {ending.step} already.")
    elif ending.step < steps:
        log.info(f"Stopped after step {ending.step} of {steps}, and saved it.")
    log.info(f"Results: {job.run_dir}")
    if ending.checkpoint:
        log.info(f"Checkpoint: {ending.checkpoint}")
    more = f" (with a higher {length_key(job.config)})" if ending.step >= steps else ""
    log.info(f"To resume{more}: {resume}")
    if line := resume_line(job):
        log.info(f"Or as a new Slurm job: {line}")
