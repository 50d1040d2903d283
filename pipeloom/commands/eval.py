"""`pipeloom eval`."""

import json
import math
from typing import TYPE_CHECKING

from checkpoint.folders import find_checkpoint
from conf.errors import UserError
from conf.progress import progress
from conf.schema import Config
from conf.values import with_keys
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.printing.display import Display
from pipeloom.settings.overrides import load_config
from training.job.job import DataJob
from training.job.resolve import resolve_job

if TYPE_CHECKING:
    from training.launch.rank import Rank


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        config, notices = _choose_weights(load_config(arguments, "eval"))
        job = resolve_job(with_keys(config, {"run.dir": None}), training=False).noting(*notices)
        from training.launch.processes import launch

        return launch(_evaluate, job).status


def _choose_weights(config: Config) -> tuple[Config, list[str]]:
    """Those that training would start from, as `checkpoint.load`; and notices."""
    run_dir, load = config.run.dir, config.checkpoint.load
    if not (run_dir or load or config.model.init_from):
        raise UserError(
            "there are no weights to evaluate\nSet checkpoint.load, run.dir or model.init_from."
        )
    if not run_dir:
        return config, []
    try:
        find_checkpoint(run_dir)
    except UserError:
        if load or config.model.init_from:
            return config, [f"run.dir {run_dir} holds no checkpoint, so these are not its weights."]
        raise
    notices = [f"checkpoint.load={load} is not read: run.dir has a checkpoint."] if load else []
    return with_keys(config, {"checkpoint.load": run_dir}), notices


def _evaluate(job: DataJob, rank: "Rank") -> int:
    from training.evaluate import validate
    from training.weights import build_engine, fill_weights

    display = Display(rank.number == 0)
    weights = job.origin.folder if job.origin.state else job.origin.name
    data = f"{job.corpus.describe()}, in samples of {job.setup.seq_len}"
    for notice in [f"Weights: {weights}", f"Data: {data}", *job.notices]:
        display.notify(notice)
    engine = build_engine(job, rank)
    with progress("loading the weights", notify=display.notify):
        fill_weights(job, engine.weight_pieces(), rank.host.gather)
    rank.activity.restart("wait", "the weights of the other ranks")
    engine.weights.publish()
    scores = validate(job, engine, rank.host.gather, display.notify)
    assert scores
    if len(scores.by_source) > 1:
        for label, own in scores.by_source.items():
            display.notify(f"{label}: loss {own:.4f} over {scores.tokens[label]:,} tokens")
    loss, tokens = scores.loss, scores.tokens.total()
    result = {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
    finite = {key: value if math.isfinite(value) else None for key, value in result.items()}
    display.notify(json.dumps({**finite, "tokens": tokens}))
    return 0
