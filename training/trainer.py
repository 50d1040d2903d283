"""A learner that takes its steps on a job's own data."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from copy import copy
from itertools import chain
from typing import Any

from checkpoint.agreement import agree
from data.samples import Samples
from data.stream import TrainingStream
from parallel import device
from support.errors import UserError
from support.log import log
from training.evaluate import validation_steps
from training.job.job import Job
from training.launch.rank import Rank
from training.learner import Learner, Metrics
from training.rates import Rates, jump_notice
from training.reference import complete_reference, with_reference
from training.speeds import Speedometer
from training.tracking.trace import trace_events


class Trainer(Learner):
    def __init__(self, job: Job, rank: Rank) -> None:
        super().__init__(job, rank)
        config, state = job.config, self.restored
        if state and (jump := jump_notice(config, state.config, state.step)):
            log.info(jump)
        self._rates = Rates(config.optim, config.train.steps)
        self.skipped_in_a_row = 0
        self.stop_agreed = False  # some rank was asked to stop, and all know it
        self.stream = self._open_stream(self.engine.mesh["dp"].rank(), job.setup.dp)
        self._position = copy(self.stream)  # as of the last whole step; the stream runs ahead
        self._speeds = Speedometer(job, rank)
        if job.objective.needs_reference and not job.is_finished:
            steps = chain(
                self.coming_steps(), validation_steps(job) if config.train.eval_every else ()
            )
            self.reference = complete_reference(
                self.reference, self.loaded, rank, self.engine, steps, self.wants_to_stop
            )
            self.stop_agreed = any(rank.host.gather(self.wants_to_stop()))

    def step(self) -> Metrics:
        """One whole step. Only rank 0's metrics have the epochs and speeds.

        The host waits for a GPU once, for the gradient norm. The update is only queued, so it
        overlaps logging and reading the next step's data, and its time counts in the next step.
        """
        step, activity = self.steps_done + 1, self.rank.activity
        tracing = step == self.job.config.train.trace_step
        if tracing:
            self._synchronize()
            self.rank.host.gather(None)  # a common start, as the nodes' clocks may differ
        started = time.perf_counter()
        activity.restart("wait", "its data")
        samples, problem = self._next_samples()
        self.engine.forward_backward(samples, self.job.objective, last=True)
        lr = self._rates.at(step)
        result = self.engine.optim_step(self.optimizer, lr, skip=bool(problem))
        ranks = self._exchange_status(problem)

        self.skipped_in_a_row = 0 if result.finite else self.skipped_in_a_row + 1
        self._position = copy(self.stream)
        tokens, seconds = self.job.setup.step_tokens, time.perf_counter() - started
        self.count_step(tokens)
        metrics = self.step_metrics(result, lr, tokens, seconds)
        if self.rank.number == 0:
            metrics |= {f"epochs/{label}": n for label, n in self.stream.epochs().items()}
            metrics |= self._speeds.metrics(ranks, seconds)
        if tracing:
            self._write_trace()
        return metrics

    def wants_to_stop(self) -> bool:
        """This rank has had a signal, or has passed the wall-time limit."""
        minutes = self.job.config.train.exit_after_minutes
        late = minutes is not None and time.time() - self.job.started > minutes * 60
        return self.rank.stop.requested or late

    def data_state(self) -> dict[str, Any]:
        return self._position.state()

    def _open_stream(self, dp_rank: int, dp: int) -> TrainingStream:
        train, state = self.job.config.train, self.restored.data if self.restored else None
        shape = train.seq_len, train.global_batch_size, train.seed
        return TrainingStream(self.job.corpus, *shape, dp_rank, dp, state)

    def coming_steps(self) -> Iterator[Samples]:
        """All dp ranks' rows, until the run ends or has surely had all of every source."""
        with closing(self._open_stream(0, 1)) as stream:
            start = stream.epochs()
            for _ in range(self.steps_done, self.job.config.train.steps):
                yield stream.next()
                if all(count > start[label] + 3 for label, count in stream.epochs().items()):
                    return

    def _next_samples(self) -> tuple[Samples, UserError | None]:
        """This rank's samples; or padding, with the error if it could not read them."""
        setup, problem = self.job.setup, None
        try:
            if self.engine.needs_samples:
                return with_reference(self.stream.next(), self.job, self.reference), problem
            self.stream.skip()
        except UserError as error:
            problem = error
        return Samples.padding(setup.microbatches * setup.micro_batch_size, setup.seq_len), problem

    def _exchange_status(self, problem: UserError | None) -> list[list[float]]:
        """Each rank's busy seconds and peak bytes. Agrees to fail, stop or save."""
        rank = self.rank
        rank.activity.begin("wait", "the other ranks to end the step")
        spans = rank.activity.spans()
        busy = sum(span.end - span.start for span in spans if span.activity.kind == "compute")
        wishes = [bool(problem), self.wants_to_stop(), self.wants_to_save()]
        peak = device.peak_memory_bytes(rank.device)
        rows = rank.host.gather_numbers([busy, peak, *wishes])
        _, _, failed, self.stop_agreed, self.save_agreed = map(any, zip(*rows, strict=True))
        if failed:
            agree(rank.host.gather, problem)
        return rows

    def _synchronize(self) -> None:
        self.engine.weights.wait_for_all_gather()  # so that a hung all-gather is reported as such
        device.synchronize(self.rank.device)

    def _write_trace(self) -> None:
        rank, setup = self.rank, self.job.setup
        self._synchronize()
        rank.activity.begin("storage", "writing a trace")
        events = trace_events(rank.activity.spans(), rank.number, setup.grid)
        everyone = rank.host.gather(events)
        if rank.number == 0:
            trace = {"traceEvents": [event for events in everyone for event in events]}
            path = self.job.run_dir / f"trace_step_{self.steps_done}.json"
            try:
                path.write_text(json.dumps(trace))
            except OSError as error:
                log.info(f"Cannot write {path}: {error.strerror}. Training goes on.")
