"""`pipeloom preview`: the rows that a run would train on next, as text."""

import argparse
from contextlib import closing

from rich.console import Console

from data.chat.template import full_tokenizer
from data.stream import TrainingStream
from data.tokenizing.tokenizer import tokenizer_from
from model.objectives.next_token import NextTokenLoss
from pipeloom.printing.plan_report import introduction
from pipeloom.printing.rows import CLOSES, OPENS, row_as_text
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from support.text import printable
from training.job.resolve import plan_job


def main(arguments: list[str]) -> int:
    count, overrides = _rows_option(arguments)
    job = plan_job(load_config(overrides, "preview"), "preview")
    train, origin = job.config.train, job.origin
    tokenizer = full_tokenizer(tokenizer_from(job.tokenizer_files, origin.tokenizer))
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    console.print(f"Trained tokens stand between {OPENS} and {CLOSES}.")
    # The order does not depend on the batch size, so a batch of one will do.
    position = origin.data_state(job.config)
    stream = TrainingStream(job.corpus, train.seq_len, 1, train.seed, 0, 1, position)
    with closing(stream):
        for number in range(1, count + 1):
            row = stream.next()
            targets = NextTokenLoss().counted(row, 0, job.setup.mask_documents)
            console.print(row_as_text(number, row, targets, tokenizer, job.objective.reads_pairs))
    for notice in ["", *introduction(job), *job.notices]:
        console.print(printable(notice))
    return 0


def _rows_option(arguments: list[str]) -> tuple[int, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--rows", nargs="?", default="3", const="")
    options, others = parser.parse_known_args(arguments)
    if not (options.rows.isdecimal() and len(options.rows) < 10):
        raise UserError(f"--rows cannot be {options.rows!r}\nGive a number, as in --rows 10.")
    return int(options.rows), others
