"""Where a step's metrics go: the disk, W&B, the display and callbacks. None can end training."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from checkpoint.folders import write_durably
from training import run_folder
from training.saved_config import write_config
from training.tracking import Tracker
from training.tracking.callbacks import Callbacks
from training.tracking.metrics_file import has_step
from training.trainer import Metrics, Trainer

_HELD = ".unvalidated_step.json"


class Reporter(Protocol):
    def notify(self, message: str) -> None: ...

    def show_step(self, metrics: Metrics) -> None: ...


class Recorder:
    """All ranks have one, and only rank 0's does anything."""

    def __init__(self, trainer: Trainer, display: Reporter) -> None:
        job, leads = trainer.job, trainer.rank.number == 0
        self._display, self._run_dir, self._activity = display, job.run_dir, trainer.rank.activity
        self._activity.begin("storage", "opening the metrics")
        self._tracker = _start_tracking(trainer, display) if leads else None
        self._callbacks = Callbacks(job.plugins.callbacks if leads else (), display.notify)
        self._holding = self._complained = False
        self.last: Metrics = {}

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
        self._callbacks.call(metrics)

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

    def held(self, step: int) -> Metrics | None:
        """The metrics of this step that an earlier job held back and never logged."""
        try:
            metrics: Metrics = json.loads((self._run_dir / _HELD).read_bytes())
        except (OSError, ValueError):
            return None
        self._holding = True
        logged = has_step(self._run_dir / "metrics.jsonl", step)
        return metrics if metrics["step"] == step and not logged else None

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
                self._display.notify(
                    f"Cannot write the metrics in {self._run_dir}: {error.strerror}. Training goes "
                    "on, and keeps them in memory until it can."
                )
            self._complained = True


def _start_tracking(trainer: Trainer, display: Reporter) -> Tracker:
    job, stop = trainer.job, trainer.rank.stop.request
    write_config(job.run_dir, job.config)
    layout: list[dict[str, str | int]] = [
        {"stage": stage, "pipeline_rank": holder, "blocks": job.plan.layout.stages[stage]}
        for stage, holder in enumerate(job.plan.program.stage_ranks)
    ]
    step = trainer.steps_done
    if not step and (job.run_dir / "metrics.jsonl").exists():
        display.notify(f"{job.run_dir} holds no checkpoint, so the run starts again at step 1.")
    with run_folder.explained(job.run_dir):
        return Tracker(job.run_dir, job.config, trainer.run_id, step, layout, display.notify, stop)
