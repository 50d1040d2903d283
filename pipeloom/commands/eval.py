"""`pipeloom eval`."""

import json
import math
from typing import TYPE_CHECKING

from conf.errors import UserError
from pipeloom.display import Display
from pipeloom.overrides import load_config
from pipeloom.ranks import errors_shown_once
from training.resolve import Job, resolve_job

if TYPE_CHECKING:
    from training.rank import Rank


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        config = load_config(arguments, "eval")
        config.checkpoint.load, config.run.dir = config.run.dir or config.checkpoint.load, None
        if not (config.checkpoint.load or config.model.init_from):
            raise UserError(
                "there are no weights to evaluate\nSet checkpoint.load, run.dir or model.init_from."
            )
        job = resolve_job(config, training=False)
        from training.launch import launch

        return launch(_evaluate, job).status


def _evaluate(job: Job, rank: "Rank") -> int:
    from training.evaluate import validation_loss
    from training.weights import build_engine, fill_weights

    display = Display(rank.number == 0)
    weights = job.origin.folder if job.origin.state else job.origin.name
    for notice in [f"Weights: {weights}", *job.notices]:
        display.notify(notice)
    engine = build_engine(job, rank)
    fill_weights(job, engine.weight_pieces(), rank.host.gather)
    engine.weights.publish()
    loss, tokens = validation_loss(job, engine)
    result = {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
    finite = {key: value if math.isfinite(value) else None for key, value in result.items()}
    display.notify(json.dumps({**finite, "tokens": tokens}))
    return 0
