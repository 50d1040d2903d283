"""Where a step's metrics go: the disk, W&B, the display and callbacks. None can fail a run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from checkpoint.agreement import together
from checkpoint.folders import write_durably
from checkpoint.history import METRICS, read_metrics
from support.log import log
from support.text import shown
from training import run_folder
from training.job.plugins import StopRun, describe_error
from training.learner import Learner, Metrics
from training.saved_config import write_config
from training.tracking.tracker import Tracker

_HELD = ".unvalidated_step.json"


class Reporter(Protocol):
    def show_step(self, metrics: Metrics) -> None: ...


class Recorder:
    """All ranks have one, and only rank 0's does anything."""

    def __init__(self, learner: Learner, display: Reporter, on_start: Callable[[], None]) -> None:
        job, rank = learner.job, learner.rank
        self._learner, self._display, self._on_start = learner, display, on_start
        self._run_dir, self._activity = job.run_dir, rank.activity
        # The last step of metrics.jsonl that still counts. Without a checkpoint, none does.
        self._resumed_step = learner.steps_done if learner.resumed else 0
        self._tracker: Tracker | None = None
        self._callbacks = job.plugins.callbacks if rank.number == 0 else ()
        self._failed_callbacks: set[int] = set()
        self._started = self._opened = self._holding = self._complained = False
        self.last: Metrics = {}
        self.is_asked_to_stop = False  # by a callback

    def start(self) -> None:
        """Make this job's settings the run's. Until then, nothing in its folder has changed."""
        if not self._started:
            self._started = True
            self._activity.restart("storage", "opening the metrics")
            together(self._learner.rank.host.gather, self._write_settings)
        self.open_metrics()

    def open_metrics(self) -> None:
        if not self._opened:
            self._opened = True
            together(self._learner.rank.host.gather, self._start_tracking)

    def log(self, metrics: Metrics) -> None:
        self.last = metrics
        self._activity.restart("storage", "writing metrics")
        if self._tracker:
            with self._tolerating():
                self._tracker.log(metrics)
                if self._holding:
                    self._tracker.sync()
                    (self._run_dir / _HELD).unlink(missing_ok=True)
            self._holding = False
        self._display.show_step(metrics)
        self._call_back(metrics)

    def sync(self) -> None:
        """Flush the metrics before a save, so that no checkpoint is ahead of them."""
        if self._tracker:
            with self._tolerating():
                self._tracker.sync()

    def hold(self, metrics: Metrics) -> None:
        """Keep a step that is saved before its validation, in case the job dies in between."""
        if self._tracker:
            with self._tolerating():
                (self._run_dir / _HELD).unlink(missing_ok=True)
                write_durably(self._run_dir / _HELD, [json.dumps(metrics).encode()])
            self._holding = True

    def held(self) -> Metrics | None:
        """The metrics of the resumed step that an earlier job held back and never logged."""
        try:
            metrics: Metrics = json.loads((self._run_dir / _HELD).read_bytes())
        except (OSError, ValueError):
            return None
        self._holding = True
        step, lines = self._resumed_step, read_metrics(self._run_dir / METRICS)
        is_missing = metrics["step"] == step and all(line["step"] != step for line in lines)
        return metrics if is_missing else None

    def finish(self, failed: bool) -> None:
        self._activity.restart("storage", "closing the metrics")
        if self._tracker:
            with self._tolerating():
                self._tracker.finish(self.last, failed)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                log.info(
                    f"Cannot write the metrics in {self._run_dir}: {error.strerror}. Training goes "
                    "on, and keeps them in memory until it can."
                )
            self._complained = True

    def _write_settings(self) -> None:
        if self._learner.rank.number == 0:
            self._on_start()
            write_config(self._run_dir, self._learner.job.config)

    def _start_tracking(self) -> None:
        job, rank = self._learner.job, self._learner.rank
        if rank.number:
            return
        layout: list[dict[str, str | int]] = [
            {"stage": stage, "pipeline_rank": holder, "blocks": job.plan.layout.stages[stage]}
            for stage, holder in enumerate(job.plan.program.stage_ranks)
        ]
        if not self._resumed_step and (self._run_dir / METRICS).exists():
            first = self._learner.steps_done + 1
            log.info(
                f"{self._run_dir} holds no checkpoint, so the run starts again at step {first}."
            )
        run_id, step = self._learner.run_id, self._resumed_step
        with run_folder.explained(self._run_dir):
            self._tracker = Tracker(
                self._run_dir, job.config, run_id, step, layout, rank.stop.request
            )

    def _call_back(self, metrics: Metrics) -> None:
        for number, callback in enumerate(self._callbacks):
            try:
                callback(dict(metrics))
            except StopRun as reason:
                log.info(f"A callback ends the run at step {metrics['step']}: {shown(reason)}")
                self.is_asked_to_stop = True
            except (Exception, SystemExit) as error:
                if number not in self._failed_callbacks:
                    log.info(
                        f"A plug-in's callback failed at step {metrics['step']}: "
                        f"{describe_error(error)}. Training goes on, and says this only once."
                    )
                self._failed_callbacks.add(number)
