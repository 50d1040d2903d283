"""The process in which the functions of the Python API run. It answers in a JSON file."""

import json
import os
import signal
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checkpoint.folders import step_folders
from pipeloom.commands import export, plan, train
from pipeloom.commands.eval import evaluate
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.settings.overrides import as_overrides, load_config, load_requests
from pipeloom.settings.quoting import resume_command
from support.errors import UserError
from support.log import outlive_readers
from support.text import printable
from training.job.job import Job
from training.job.resolve import resolve_job
from training.launch.signals import die_with_parent

if TYPE_CHECKING:
    from training.launch.processes import Outcome
    from training.launch.rank import Rank


def main(
    command: str,
    settings: list[str] | dict[str, Any],
    answer_file: str,
    caller: int,
    connection: int | None,
) -> None:
    outlive_readers(any_error=True)
    # On SIGTERM, a run saves before it exits. One that the caller drives saves only when told.
    die_with_parent(caller, signal.SIGTERM if connection is None else signal.SIGKILL)
    commands = {"plan": _plan, "train": _train, "eval": _eval, "export": _export}
    try:
        arguments = as_overrides(settings) if isinstance(settings, dict) else settings
        if connection is not None:
            os.set_inheritable(connection, False)
            sys.exit(_load(arguments, Path(answer_file), Connection(connection)))
        sys.exit(commands[command](arguments, Path(answer_file)))
    except UserError as error:
        _answer(Path(answer_file), error=printable(str(error)))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _plan(arguments: list[str], answer_file: Path) -> int:
    request = load_requests(arguments, "plan")[0]
    job = plan.planned(request.config)
    plan.print_notices(job)
    _give(answer_file, plan.job_as_json(job, request))
    return 0


def _train(arguments: list[str], answer_file: Path) -> int:
    request, *others = load_requests(arguments, "train")
    if others:
        raise UserError("pipeloom.train returns one run\nCall it once for each combination.")
    job = resolve_job(request.config)
    with errors_shown_once():
        outcome = train.launch_training(partial(_work, request.arguments, answer_file), job)
    return _status(outcome, answer_file)


def _eval(arguments: list[str], answer_file: Path) -> int:
    outcome = evaluate(arguments, partial(_give, answer_file))
    return _status(outcome, answer_file) if outcome else 0


def _export(arguments: list[str], answer_file: Path) -> int:
    _give(answer_file, {"out": str(export.export_checkpoint(arguments).absolute())})
    return 0


def _load(arguments: list[str], answer_file: Path, caller: Connection) -> int:
    with errors_shown_once():
        job = resolve_job(load_config(arguments, "train"), "load")
        from training.launch.processes import launch
        from training.session import serve

        return _status(launch(partial(serve, caller), job), answer_file)


def _give(answer_file: Path, result: dict[str, Any]) -> None:
    _answer(answer_file, result=result)


def _status(outcome: "Outcome", answer_file: Path) -> int:
    if outcome.failed:
        _answer(answer_file, error=printable(outcome.message or ""))
    return outcome.status


def _work(arguments: list[str], answer_file: Path, job: Job, rank: "Rank") -> int:
    """Train, then write the answer from the rank, since rank 0 chooses the run's folder."""
    status = train.run_on_rank(partial(resume_command, arguments), job, rank)
    newest = next(map(str, step_folders(job.run_dir)), None)
    _give(answer_file, {"dir": str(job.run_dir), "checkpoint": newest})
    return status


def _answer(path: Path, **answer: Any) -> None:
    if path.parent.is_dir():  # else the caller has gone
        draft = path.with_name(f"draft_{os.getpid()}")
        draft.write_text(json.dumps(answer))
        draft.replace(path)
