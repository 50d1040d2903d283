"""`pipeloom eval`."""

import json
import math
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeloom.commands.ranks import errors_shown_once
from pipeloom.settings.overrides import parse_options, print_settings
from pipeloom.settings.weights import config_for_weights
from support.errors import UserError
from support.log import log
from training.job.job import Job
from training.job.resolve import resolve_job

if TYPE_CHECKING:
    from training.launch.processes import Outcome
    from training.launch.rank import Rank

Result = dict[str, Any]


def main(arguments: list[str]) -> int:
    outcome = evaluate(arguments, _print)
    return outcome.status if outcome else 0


def evaluate(arguments: list[str], take: Callable[[Result], None]) -> "Outcome | None":
    """Each rank calls `take` with the result. With `--cfg`, none starts."""
    with errors_shown_once():
        options = parse_options(arguments, "eval")
        config, folder = config_for_weights(options, "eval")
        with chdir(folder):
            if options.cfg:
                print_settings([config], "eval")
                return None
            job = resolve_job(config, "eval")
            if job.objective.needs_reference and not job.origin.goes_on_from(job.config):
                raise UserError(
                    f"{job.origin.name} has no reference but itself, so every pair would tie\n"
                    "Give the folder of a DPO run, or set objective.loss=simpo."
                )
            from training.launch.processes import launch

            return launch(partial(_evaluate, take), job)


def _print(result: Result) -> None:
    log.info(json.dumps(result))


def _evaluate(take: Callable[[Result], None], job: Job, rank: "Rank") -> int:
    from training.evaluate import validate, validation_steps
    from training.reference import Reference, complete_reference
    from training.weights import loaded_engine

    weights = job.origin.folder if job.origin.state else job.origin.name
    data = f"{job.corpus.describe()}, in samples of {job.setup.seq_len}"
    for notice in [f"Weights: {weights}", f"Data: {data}", *job.notices]:
        log.info(notice)
    engine, reference = loaded_engine(job, rank), None
    if job.objective.needs_reference:
        stored = Reference.stored(job, rank)
        reference = complete_reference(stored, job, rank, engine, validation_steps(job))
    scores = validate(job, engine, rank.host.gather, reference=reference)
    assert scores
    unit = "pairs" if job.objective.reads_pairs else "tokens"
    if len(scores.by_source) > 1:
        for label, own in scores.by_source.items():
            log.info(f"{label}: loss {own:.4f} over {scores.counts[label]:,} {unit}")
    result = {"loss": scores.loss, **scores.others(job.objective)}
    if job.config.objective.kind == "lm":
        result["perplexity"] = math.exp(scores.loss) if scores.loss < 700 else math.inf
    finite = {key: value if math.isfinite(value) else None for key, value in result.items()}
    take({**finite, unit: scores.counts.total()})
    return 0
