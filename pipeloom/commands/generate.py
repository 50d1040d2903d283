"""`pipeloom generate`: what a model says, through the layout that it is trained in."""

import argparse
import math
from contextlib import chdir
from functools import partial
from typing import TYPE_CHECKING

from conf.schema import SetBy
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.settings.overrides import parse_options
from pipeloom.settings.weights import config_for_weights
from support.errors import UserError
from support.log import held_back, log
from support.progress import progress
from training.job.job import Job
from training.job.resolve import plan_job, resolve_job
from training.prompts import Prompts

if TYPE_CHECKING:
    from training.launch.rank import Rank


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        options = parse_options(arguments, "generate")
        if not options.prompt:
            raise UserError("there is no prompt\nGive --prompt TEXT, once for each.")
        if options.max_tokens < 1 or options.seed < 0 or not 0 <= options.temperature < math.inf:
            raise UserError(
                "--max-tokens, --temperature or --seed is out of range\n"
                "Give at least 1 for the first, and 0 for the others."
            )
        config, folder = config_for_weights(options, "generate")
        with chdir(folder):
            with held_back():
                job = plan_job(config, "generate")
            prompts = Prompts(job).encode(options.prompt)
            needed = max(map(len, prompts)) + options.max_tokens
            shares = job.setup.cp * job.setup.tp
            # Each share is a power of two, which the passes halve while the replies are short.
            length = shares << (needed // shares).bit_length()
            # A larger micro-batch would be filled with padding.
            shape = {"train.seq_len": length, "train.micro_batch_size": 1}
            job = resolve_job(config.merged(shape, SetBy.COMMAND), "generate")
            from training.launch.processes import launch

            return launch(partial(_generate, prompts, options), job).status


def _generate(prompts: list[list[int]], options: argparse.Namespace, job: Job, rank: "Rank") -> int:
    from training.rows import generate
    from training.weights import loaded_engine

    engine, texts = loaded_engine(job, rank), Prompts(job)
    settings = options.max_tokens, options.temperature, options.seed
    with progress("generating"):
        replies = generate(engine, prompts, texts.stop_ids, *settings)
    for prompt, reply in zip(options.prompt, replies, strict=True):
        if len(prompts) > 1:
            log.info(f"> {prompt}")
        log.info(texts.decode(reply))
    return 0
