"""Gives a job its tokenizer and its data."""

from dataclasses import replace

from conf.errors import UserError
from conf.messages import shown, silent, to_stderr
from conf.schema import Config
from data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from training.job.job import DataJob, Job
from training.job.origin import Origin

_REPEATED = 1.05  # epochs; a run of one ends a little past it


def job_tokenizer(config: Config, origin: Origin) -> Tokenizer:
    name = config.data.tokenizer
    if origin.kind == "pretrained" and name == origin.name:  # the same commit as the weights
        name = None
    return load_tokenizer(name or origin.tokenizer)


def with_data(job: Job, training: bool) -> DataJob:
    from data.corpus import open_corpus

    config, origin, state = job.config, job.origin, job.origin.state
    tokenizer = job_tokenizer(config, origin)
    notices: list[str] = []
    if state and state.tokenizer_fingerprint != tokenizer.fingerprint:
        _check_extends(tokenizer, origin)
        origin = replace(origin, new_tokenizer=True)
        notices.append(
            f"The tokenizer adds tokens to that of {origin.name}, so the data starts anew."
        )
    going_on = None if origin.new_tokenizer else origin.goes_on_from(config)
    resumed = going_on.data if going_on else None
    corpus = open_corpus(
        config.data,
        tokenizer,
        job.setup.architecture.vocab_size,
        config.train.seq_len,
        need_validation=config.train.eval_every > 0 or not training,
        need_training=training,
        notify=notices.append,
        live=silent if job.outer and job.outer.rank else to_stderr,  # every rank gets here
        resumed=resumed,
        was_masked=bool(state and state.config["data"]["mask_documents"]),
    )
    if training:
        notices += corpus.check_resume(resumed)
    limit = config.train.eval_tokens
    if 0 < limit < corpus.validation_tokens - 1 and (config.train.eval_every or not training):
        notices.append(
            f"A validation reads {limit:,.0f} of the {corpus.validation_tokens:,} held-out tokens, "
            "always the same ones; train.eval_tokens=0 reads all."
        )
    if job.plan.overflow:  # only now: its advice would mislead if the data is too short anyway
        raise UserError(job.plan.overflow)
    added = {"tokenizer_files": tokenizer.files(), "tokenizer_fingerprint": tokenizer.fingerprint}
    return DataJob(**{**vars(job), **added, "corpus": corpus, "origin": origin}).noting(*notices)


def epoch_notices(job: DataJob) -> list[str]:
    train, state = job.config.train, job.origin.goes_on_from(job.config)
    steps = train.steps - (state.step if state else 0)
    epochs = job.corpus.epochs_in(steps * train.global_batch_size * train.seq_len)
    repeated = [f"{shown(label)} {n:.1f} times" for label, n in epochs.items() if n > _REPEATED]
    more = f", and {len(repeated) - 5} more sources" if len(repeated) > 5 else ""
    return [f"The {steps:,} steps to come pass over {', '.join(repeated[:5])}{more}."] * bool(
        repeated
    )


def _check_extends(tokenizer: Tokenizer, origin: Origin) -> None:
    """A new run from a checkpoint may have more tokens, if the old ones keep their ids."""
    from tokenizers import Tokenizer as Backend

    old, new = (
        Backend.from_buffer(each.files()["tokenizer.json"]).get_vocab()
        for each in (load_tokenizer(origin.tokenizer), tokenizer)
    )
    if origin.kind == "resume" or not old.items() < new.items():
        raise UserError(
            f"data.tokenizer={shown(tokenizer.name)} is not the tokenizer of {origin.name}\n"
            "Leave data.tokenizer unset to use the checkpoint's own. One that only adds tokens "
            "works with checkpoint.load and a new run.dir."
        )
