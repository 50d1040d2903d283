"""Validation loss."""

from collections.abc import Iterator

from data.stream import validation_batches
from parallel.engine import Engine
from training.job.job import DataJob


def validation_loss(job: DataJob, engine: Engine) -> tuple[float, int]:
    """The mean next-token loss over all validation tokens, and their number."""
    *_, whole = running_losses(job, engine)
    return whole


def running_losses(job: DataJob, engine: Engine) -> Iterator[tuple[float, int]]:
    """The same after each batch, for the tokens so far."""
    setup = job.setup
    rows = setup.microbatches * setup.micro_batch_size
    total, tokens = 0.0, 0
    for samples in validation_batches(
        job.corpus, setup.seq_len, rows, engine.mesh["dp"].rank(), setup.dp
    ):
        engine.activity.restart("compute", "the validation loss")
        batch_total, batch_tokens = engine.sum_loss(samples)
        total, tokens = total + batch_total, tokens + batch_tokens
        yield total / max(tokens, 1), tokens
