"""The training loop."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from checkpoint.save import Saver
from parallel.mesh import HostGroup
from training import run_folder
from training.evaluate import running_losses
from training.job.job import TrainingJob
from training.launch.failure import RunFailure
from training.launch.rank import Rank
from training.saved_config import write_config
from training.tracking import Tracker
from training.tracking.callbacks import Callbacks
from training.trainer import Metrics, Trainer

_VALIDATION_GRACE_S = 5


@dataclass(frozen=True)
class Ending:
    step: int
    metrics: Metrics  # of the last step; empty if there was nothing to do
    checkpoint: Path | None


class Reporter(Protocol):
    def notify(self, message: str) -> None: ...
    def show_step(self, metrics: Metrics) -> None: ...


def train(job: TrainingJob, rank: Rank, display: Reporter) -> Ending:
    config, run_dir = job.config, job.run_dir
    settings, saving = config.train, config.checkpoint
    trainer = Trainer(job, rank, display.notify)
    saver = Saver(
        run_dir,
        rank.number,
        HostGroup().gather,
        saving.keep,
        saving.async_save,
        job.tokenizer_files,
    )
    rank.activity.begin("storage", "opening or closing the metrics")
    tracker = _start_tracking(job, trainer, display) if rank.number == 0 else None
    callbacks = Callbacks(job.plugins.callbacks if rank.number == 0 else (), display.notify)
    last = settings.exit_at_step or settings.steps
    metrics: Metrics = {}
    diverged = False

    for step in range(trainer.steps_done + 1, last + 1):
        metrics = trainer.step()
        if settings.eval_every and (step % settings.eval_every == 0 or step == settings.steps):
            metrics |= _validate(trainer, display)
        rank.activity.restart("storage", "writing metrics or a checkpoint")
        due = step == last or trainer.stop_agreed or (saving.every and step % saving.every == 0)
        if tracker:
            with run_folder.explained(run_dir):
                tracker.log(metrics)
                if due:
                    tracker.sync()
        display.show_step(metrics)
        callbacks.call(metrics)
        if diverged := trainer.skipped_in_a_row >= config.optim.max_skipped_steps:
            break
        if saver.failed():
            saver.wait()
        if trainer.stop_agreed:
            display.notify(f"Stopping: saving step {step}.")
        if due:
            trainer.engine.weights.finish_publishing()  # or a hang in it would pass for storage
            saver.save(trainer.state(), trainer.tensors(owned_only=True))
        if trainer.stop_agreed:
            break

    checkpoint = saver.wait()
    trainer.stream.close()
    if tracker:
        tracker.finish(metrics, failed=diverged)
    if diverged:
        rank.host.gather(None)
        raise RunFailure(
            f"the loss or the gradient was not finite for {trainer.skipped_in_a_row} steps in a "
            f"row, up to step {trainer.steps_done}\nThose steps changed no weight. Look at the "
            "data, or start a new run.dir from an earlier checkpoint.load, with a lower optim.lr."
        )
    return Ending(trainer.steps_done, metrics, checkpoint)


def _validate(trainer: Trainer, display: Reporter) -> Metrics:
    """A long validation gives way to a request to stop, as the kill may follow within seconds."""
    deadline = time.monotonic() + _VALIDATION_GRACE_S
    metrics = {}
    for loss, _ in running_losses(trainer.job, trainer.engine):
        metrics = {"val_loss": loss}
        if any(trainer.rank.host.gather(trainer.wants_to_stop() and time.monotonic() > deadline)):
            trainer.stop_agreed = True
            display.notify(f"step {trainer.steps_done}: validation left out, to save in time")
            return {}
    return metrics


def _start_tracking(job: TrainingJob, trainer: Trainer, display: Reporter) -> Tracker:
    write_config(job.run_dir, job.config)
    layout: list[dict[str, str | int]] = [
        {"stage": stage, "pipeline_rank": holder, "blocks": job.plan.layout.stages[stage]}
        for stage, holder in enumerate(job.plan.program.stage_ranks)
    ]
    if not trainer.steps_done and (job.run_dir / "metrics.jsonl").exists():
        display.notify(f"{job.run_dir} holds no checkpoint, so the run starts again at step 1.")
    with run_folder.explained(job.run_dir):
        return Tracker(
            job.run_dir,
            job.config,
            trainer.run_id,
            trainer.steps_done,
            layout,
            display.notify,
            trainer.rank.stop.request,
        )
