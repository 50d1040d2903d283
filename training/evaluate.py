"""Validation loss."""

from collections.abc import Iterator

from checkpoint.agreement import Gather
from conf.errors import UserError
from conf.messages import Notify, silent
from conf.progress import progress
from data.stream import validation_batches
from parallel.engine import Engine
from training.job.job import DataJob


class UnreadableValidation(UserError):
    """Some rank could not read a batch. All ranks raise it, between two batches."""


def _alone(value: object) -> list[object]:
    return [value]


def validation_tokens(job: DataJob) -> int:
    return sum(part.tokens for part in job.corpus.validation)


def validation_loss(
    job: DataJob, engine: Engine, gather: Gather = _alone, notify: Notify = silent
) -> tuple[float, int]:
    """The mean next-token loss over all validation tokens, and their number."""
    with progress("validating", validation_tokens(job), notify) as meter:
        for whole in running_losses(job, engine, gather):
            meter.done = whole[1]
    return whole


def running_losses(
    job: DataJob, engine: Engine, gather: Gather = _alone
) -> Iterator[tuple[float, int]]:
    """The same after each batch, for the tokens so far."""
    setup = job.setup
    rows = setup.microbatches * setup.micro_batch_size
    batches = validation_batches(
        job.corpus, setup.seq_len, rows, engine.mesh["dp"].rank(), setup.dp
    )
    total, tokens = 0.0, 0
    while True:
        engine.activity.restart("wait", "the validation data")
        try:
            samples, problem = next(batches, None), ""
        except UserError as error:
            samples, problem = None, str(error)
        if problem := max(gather(problem)):
            raise UnreadableValidation(problem)
        if samples is None:
            return
        engine.activity.restart("compute", "the validation loss")
        batch_total, batch_tokens = engine.sum_loss(samples)
        total, tokens = total + batch_total, tokens + batch_tokens
        yield total / max(tokens, 1), tokens
