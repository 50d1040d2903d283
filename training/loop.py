"""The training loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from checkpoint.agreement import SharedError
from support.errors import UserError
from support.log import log
from training.evaluate import validate
from training.headroom import check_device_memory
from training.job.job import Job
from training.job.plugins import describe_error
from training.launch.failure import RunFailure
from training.launch.rank import Rank
from training.learner import Metrics
from training.recording import Recorder, Reporter
from training.saving import Saving
from training.trainer import Trainer

_VALIDATION_GRACE_S = 5


@dataclass(frozen=True)
class Ending:
    step: int
    metrics: Metrics  # of the last step; empty if there was nothing to do
    checkpoint: Path | None


def train(job: Job, rank: Rank, display: Reporter, on_start: Callable[[], None]) -> Ending:
    """Rank 0 calls `on_start` before the job's settings become the run's, if they ever do."""
    return _Loop(job, rank, display, on_start).run()


class _Loop:
    def __init__(
        self, job: Job, rank: Rank, display: Reporter, on_start: Callable[[], None]
    ) -> None:
        self.job, self.rank = job, rank
        self.trainer = Trainer(job, rank)
        check_device_memory(self.trainer)
        self.saving = Saving(self.trainer)
        self.recorder = Recorder(self.trainer, display, on_start)
        self.all_failed = True  # False after an error that may have struck only this rank
        self.before_training: Metrics = {}  # for the first step's line

    def run(self) -> Ending:
        trainer, recorder = self.trainer, self.recorder
        try:
            if trainer.stop_agreed:  # while scoring DPO's reference; a save keeps the scores
                recorder.start()
                self.saving.save()
            else:
                self._begin()
            while trainer.steps_done < self.job.last_step and not trainer.stop_agreed:
                self._step()
            recorder.sync()
            checkpoint = self.saving.finish()
        except (UserError, RunFailure):
            if self.all_failed:
                recorder.finish(failed=True)
                self.rank.host.gather(None)  # a barrier: an early exit would kill rank 0 mid-write
            raise
        trainer.stream.close()
        recorder.finish(failed=False)
        return Ending(trainer.steps_done, recorder.last, checkpoint)

    def _begin(self) -> None:
        job, recorder = self.job, self.recorder
        if not self.trainer.resumed:  # a resumed run's settings change only with a step
            recorder.start()
        elif held := self.rank.host.gather(None if self.rank.number else recorder.held())[0]:
            recorder.open_metrics()
            self._validate_and_log(held)
        validates = job.is_tuning and job.config.train.eval_every and not self.trainer.steps_done
        if validates and (found := self._validate()):
            self.before_training = {"initial_val_loss": found["val_loss"]}
            log.info(f"before training: validation loss {found['val_loss']:.4f}")

    def _step(self) -> None:
        trainer = self.trainer
        try:
            metrics = trainer.step() | self.before_training
        except Exception as error:
            self._rescue(all_failed=isinstance(error, SharedError))
            raise
        step, self.before_training = trainer.steps_done, {}
        self.recorder.start()
        if trainer.skipped_in_a_row >= self.job.config.optim.max_skipped_steps:
            self.recorder.log(metrics)
            raise RunFailure(
                f"the loss or the gradient was not finite for {trainer.skipped_in_a_row} steps in "
                f"a row, up to step {step}, and those changed no weight\n{self.saving.way_back()}"
            )
        validates = self._validates(step)
        ends = step == self.job.last_step or trainer.stop_agreed
        if not validates:
            self.recorder.log(metrics)
        if ends or self.saving.is_due():
            self._save(ends, unlogged=metrics if validates else None)
        if validates:
            self._validate_and_log(metrics)
        if self.job.plugins.callbacks:
            trainer.stop_agreed |= self.rank.host.gather(self.recorder.is_asked_to_stop)[0]

    def _validates(self, step: int) -> bool:
        settings, epoch = self.job.config.train, self.job.steps_per_epoch
        if not settings.eval_every:
            return False
        ends_epoch = self.job.is_tuning and step // epoch > (step - 1) // epoch
        return ends_epoch or step % settings.eval_every == 0 or step == settings.steps

    def _save(self, ends: bool, unlogged: Metrics | None) -> None:
        if ends and self.trainer.stop_agreed:
            log.info(f"Stopping: saving step {self.trainer.steps_done}.")
        self.recorder.sync()
        try:
            if unlogged and not self.saving.has_moved():
                self.recorder.hold(unlogged)
            if ends:
                self.saving.finish()
            else:
                self.saving.save()
        except (UserError, RunFailure):
            if unlogged:
                self.recorder.log(unlogged)
            raise

    def _rescue(self, all_failed: bool) -> None:
        self.all_failed = all_failed
        self.recorder.sync()
        self.saving.rescue(all_failed)

    def _validate_and_log(self, metrics: Metrics) -> None:
        try:
            metrics = metrics | self._validate()
        except Exception:
            self.recorder.log(metrics)
            self._rescue(all_failed=False)
            raise
        self.recorder.log(metrics)
        if self.saving.note_validation(metrics):
            self._save(ends=False, unlogged=None)

    def _validate(self) -> Metrics:
        """Validate, but give up on a request to stop, as the kill may follow within seconds."""
        trainer, deadline = self.trainer, time.monotonic() + _VALIDATION_GRACE_S
        setup, step = self.job.setup, trainer.steps_done
        try:
            scores = validate(
                self.job,
                trainer.engine,
                self.rank.host.gather,
                gives_up=lambda: trainer.wants_to_stop() and time.monotonic() > deadline,
                reference=trainer.reference,
            )
        except Exception as error:
            # Ranks that were cut off in the middle of a pass cannot begin another together.
            alone = setup.world_size == 1 and setup.shard != "full"
            if not (alone or isinstance(error, SharedError)):
                self.all_failed = False
                raise
            cause = str(error) if isinstance(error, UserError) else describe_error(error)
            log.info(f"step {step}: validation failed, and training goes on: {cause}")
            return {}
        if scores is None:
            trainer.stop_agreed = True
            log.info(f"step {step}: validation left out, to save in time")
            return {}
        by_source = {f"val_loss/{label}": loss for label, loss in scores.by_source.items()}
        others = {f"val_{name}": mean for name, mean in scores.others(self.job.objective).items()}
        return {"val_loss": scores.loss, **others, **by_source}
