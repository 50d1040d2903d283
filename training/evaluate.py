"""Validation loss, overall and for each source."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import add

from checkpoint.agreement import Gather, agree
from data.samples import Samples
from data.validation import Stretch, choose_rows, validation_batches
from model.objectives.objective import Objective, Totals
from parallel.engine import Engine
from support.errors import UserError
from support.progress import progress
from training.job.job import Job
from training.reference import Reference, with_reference


@dataclass
class Scores:
    """Each source's sums of the objective's terms, and its number of tokens or of pairs."""

    sums: dict[str, list[float]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, label: str, totals: Totals) -> None:
        before = self.sums.get(label, [0.0] * len(totals.sums))
        self.sums[label] = list(map(add, before, totals.sums))
        self.counts[label] += round(totals.counts[0])

    @property
    def loss(self) -> float:
        return self._mean(0)

    @property
    def by_source(self) -> dict[str, float]:
        return {label: self.sums[label][0] / count for label, count in self.counts.items() if count}

    def others(self, objective: Objective) -> dict[str, float]:
        terms = enumerate(objective.terms)
        return {name: self._mean(n) for n, name in terms if name not in ("loss", "trained_tokens")}

    def _mean(self, term: int) -> float:
        return sum(own[term] for own in self.sums.values()) / max(self.counts.total(), 1)


def validate(
    job: Job,
    engine: Engine,
    gather: Gather,
    gives_up: Callable[[], bool] = lambda: False,
    reference: Reference | None = None,
) -> Scores | None:
    """The scores, or None if `gives_up`, asked after each batch, holds on any rank."""
    seq_len, scores = job.setup.seq_len, Scores()
    stretches = choose_rows(job.corpus, seq_len, job.config.train.eval_tokens)
    batches = _batches(job, stretches, engine.mesh["dp"].rank(), job.setup.dp)
    total = seq_len * sum(len(stretch.rows) for stretch in stretches)
    with progress("validating", total) as meter:
        while True:
            engine.activity.restart("wait", "the validation data")
            try:
                batch, problem = next(batches, None), None
            except UserError as error:
                batch, problem = None, error
            quitting = agree(gather, problem, gives_up())
            if batch is None:
                return scores
            if any(quitting) and scores.counts:
                return None
            engine.activity.restart("compute", "the validation loss")
            label, samples = batch
            scores.add(
                label, engine.forward(with_reference(samples, job, reference), job.objective)
            )
            meter.advance(min(len(samples.tokens) * job.setup.dp * seq_len, total - meter.done))


def validation_steps(job: Job) -> Iterator[Samples]:
    """All rows that a validation reads."""
    stretches = choose_rows(job.corpus, job.setup.seq_len, job.config.train.eval_tokens)
    return (samples for _, samples in _batches(job, stretches, 0, 1))


def _batches(
    job: Job, stretches: list[Stretch], dp_rank: int, dp: int
) -> Iterator[tuple[str, Samples]]:
    setup, size = job.setup, job.setup.micro_batch_size
    shape = setup.seq_len, setup.microbatches * size, dp_rank, dp
    for stretch in stretches:
        for samples in validation_batches(job.corpus, *shape, stretch, size):
            yield stretch.label, samples
