"""Gives a job its tokenizer and its data."""

from dataclasses import replace

from conf.messages import shown, silent, to_stderr
from training.job.job import DataJob, Job
from training.job.tokens import choose_tokens, job_tokenizer

__all__ = ["epoch_notices", "job_tokenizer", "open_data"]

_REPEATED = 1.05  # epochs; a one-epoch run ends a little past 1


def open_data(job: Job, training: bool) -> DataJob:
    from data.corpus import open_corpus
    from training.job.chat import chat_lengths, for_chat

    config, origin, state = job.config, job.origin, job.origin.state
    notices: list[str] = []
    tokenizer, files, anew = choose_tokens(config, origin, notices.append, saves=training)
    origin = replace(origin, new_tokenizer=anew)
    resumed = origin.data_state(config)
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
        chat_lengths=chat_lengths(job),
    )
    if training:
        notices += corpus.check_resume(resumed)
    rows = job.setup.architecture.vocab_size
    if training and config.data.tokenizer and tokenizer.vocab_size > rows:
        notices.append(
            f"The model has {rows:,} rows for the tokenizer's {tokenizer.vocab_size:,} ids, and "
            f"fails on the others. To add them, set model.vocab_size={tokenizer.vocab_size}."
        )
    limit = config.train.eval_tokens
    if 0 < limit < corpus.validation_tokens - 1 and (config.train.eval_every or not training):
        notices.append(
            f"A validation reads {limit:,.0f} of the {corpus.validation_tokens:,} held-out tokens, "
            "always the same ones; train.eval_tokens=0 reads all."
        )
    template = config.data.chat_template
    if template and not corpus.has_conversations:
        notices.append("The data has no conversations, so only an export has data.chat_template.")
    if training and (template or any(part.packing for part in corpus.training)):
        files = for_chat(files, tokenizer, template, notices.append)
    added = {"tokenizer_files": files, "tokenizer_fingerprint": tokenizer.fingerprint}
    ready = DataJob(**{**vars(job), **added, "corpus": corpus, "origin": origin})
    return ready.noting(*notices)


def epoch_notices(job: DataJob) -> list[str]:
    train, state = job.config.train, job.origin.goes_on_from(job.config)
    steps = train.steps - (state.step if state else 0)
    epochs = job.corpus.epochs_in(steps * train.global_batch_size * train.seq_len)
    repeated = [f"{shown(label)} {n:.1f} times" for label, n in epochs.items() if n > _REPEATED]
    more = f", and {len(repeated) - 5} more sources" if len(repeated) > 5 else ""
    return [f"The {steps:,} steps to come pass over {', '.join(repeated[:5])}{more}."] * bool(
        repeated
    )
