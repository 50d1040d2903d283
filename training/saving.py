"""When a run saves, and what it does so that no good weights are lost."""

import time
from contextlib import suppress
from pathlib import Path

import torch

from checkpoint import folders
from checkpoint.agreement import SharedError, together
from checkpoint.history import METRICS, ValidationLosses, read_metrics
from checkpoint.save import Saver
from parallel.mesh import HostGroup
from support.errors import UserError
from support.log import log
from support.progress import progress
from support.text import some
from training import run_folder
from training.headroom import snapshot_fits
from training.launch.failure import FolderMoved, RunFailure
from training.learner import Learner, Metrics

_MEETING_S = 3  # ranks that fail for one cause do so within this time


class Saving:
    """All ranks call each method together, except `rescue` and `has_moved`."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._rank = learner, learner.rank
        job, self._settings = learner.job, learner.job.config.checkpoint
        # A save in the background uses this group, so nothing else may until `_wait` returns.
        self._group = HostGroup()
        self._folder = run_folder.HeldFolder(job.run_dir) if self._rank.number == 0 else None
        self._saver = Saver(
            job.run_dir,
            self._rank.number,
            self._group.gather,
            self._settings.keep,
            self._settings.async_save and snapshot_fits(learner),
            job.tokenizer_files,
            self._settings.keep_every,
            learner.frozen_weights(),
            learner.kept_files(),
        )
        self._last_time, self._last_step = time.monotonic(), learner.steps_done
        self._losses = ValidationLosses()  # only rank 0 has them, as only it prunes
        self._best_step: int | None = None  # of those that are saved
        together(self._group.gather, self._take_stock)
        learner.wants_to_save = self._is_wanted

    def is_due(self) -> bool:
        step, periods = self._learner.steps_done, (self._settings.every, self._settings.keep_every)
        return self._learner.save_agreed or any(step % n == 0 for n in periods if n)

    def note_validation(self, metrics: Metrics) -> bool:
        """Returns whether to save this step, as the best of a tuning run so far."""
        step, job = self._learner.steps_done, self._learner.job
        if self._rank.number == 0 and self._settings.keep_best:
            self._losses.add(metrics)
            self._best_step = self._losses.best_of([self._best_step or step, step])
        wanted = job.is_tuning and self._best_step == step and self._last_step != step
        return bool(self._rank.host.gather(wanted)[0])

    def save(self) -> None:
        """Start saving this step. If that or the previous save failed, retry once and wait."""
        try:
            self._wait()
            self._begin()
        except SharedError as error:
            self._try_again(error)

    def finish(self) -> Path | None:
        """Wait until the last step is on the disk. Gives its folder, if this job saved any."""
        if self._last_step != self._learner.steps_done:
            self.save()
        try:
            return self._wait()
        except SharedError as error:
            return self._try_again(error)

    def rescue(self, all_failed: bool) -> None:
        """After an error, save if all ranks get here.

        Others may be blocked waiting for this rank.
        """
        learner = self._learner
        with suppress(Exception):
            self._wait()
        try:
            if not (all_failed or self._group.all_arrive(_MEETING_S)):
                return
            steps = self._group.gather(learner.steps_done if learner.intact else None)
            if set(steps) == {learner.steps_done} and (checkpoint := self.finish()):
                log.info(f"Step {learner.steps_done} is saved: {checkpoint}")
        except Exception as error:  # the job must end with the original error
            log.info(f"While saving the last step: {error}")

    def way_back(self) -> str:
        """The advice for a run that has diverged."""
        with suppress(UserError):
            self._wait()
        state, run_dir = self._learner.state(), self._saver.run_dir
        sound = self._folder and self._saver.pruner.newest_sound(run_dir, state)
        if not (found := self._rank.host.gather(sound and str(sound))[0]):
            return "Look at the data, or start again in a new run.dir, with a lower optim.lr."
        return (
            f"The newest checkpoint that a finite step has followed is {found}. Look at the data, "
            "or give that as checkpoint.load to a new run.dir, with a lower optim.lr."
        )

    def has_moved(self) -> bool:
        """Only rank 0 can tell."""
        return self._folder is not None and not self._folder.is_in_place()

    def _take_stock(self) -> None:
        """Recall a resumed run's validations, or fix the checkpoint that a new run starts from."""
        job, step = self._learner.job, self._learner.steps_done
        origin, run_dir = job.origin, job.run_dir
        if self._rank.number:
            return
        if self._learner.resumed:
            lines = read_metrics(run_dir / METRICS) if self._settings.keep_best else ()
            self._losses = ValidationLosses(line for line in lines if line["step"] <= step)
            self._best_step = self._losses.best_of(folders.kept_steps(run_dir))
        elif origin.kind == "checkpoint" and origin.folder and not folders.kept_start(run_dir):
            self._rank.activity.restart("storage", "copying checkpoint.load")
            copying = progress("copying checkpoint.load")
            with run_folder.explained(run_dir), copying:
                folders.keep_start(run_dir, origin.folder, origin.name)

    def _is_wanted(self) -> bool:
        minutes = self._settings.every_minutes
        late = minutes > 0 and time.monotonic() - self._last_time > 60 * minutes
        return late or self.has_moved() or self._saver.failed()

    def _check_in_place(self) -> None:
        """The old path must not be written to, as another job may have taken it."""
        if self._group.gather(self.has_moved())[0]:
            raise FolderMoved(
                f"run.dir {self._saver.run_dir} was moved or deleted during training, so the job "
                f"has stopped without saving step {self._learner.steps_done}\nTo go on from its "
                "last checkpoint, give `pipeloom resume` the folder where it is now."
            )

    def _begin(self) -> None:
        learner = self._learner
        # Finish the all-gather first, or a hang in it would look like slow storage.
        learner.engine.weights.wait_for_all_gather()
        self._rank.activity.restart("storage", "writing a checkpoint")
        self._check_finite()
        self._check_in_place()
        with progress(f"saving step {learner.steps_done}"):
            self._saver.save(learner.state(), learner.changing_tensors(), self._losses)
        self._last_time, self._last_step = time.monotonic(), learner.steps_done

    def _wait(self) -> Path | None:
        self._rank.activity.restart("storage", "writing a checkpoint")
        with progress(f"saving step {self._last_step}"):
            return self._saver.wait()

    def _try_again(self, error: UserError) -> Path | None:
        self._check_in_place()
        log.info(f"Trying once more to save, as {str(error).splitlines()[0]}.")
        self._begin()
        return self._wait()

    def _check_finite(self) -> None:
        engine = self._learner.engine
        shards = [shard for shard in engine.weights.trained if shard.master.numel()]
        # aminmax propagates NaN, and needs no temporary tensor.
        extremes = [value for shard in shards for value in torch.aminmax(shard.master)]
        names = []
        if extremes and (~torch.stack(extremes).isfinite()).any():
            names = [p.name for p in engine.weight_pieces() if not p.tensor.isfinite().all()][:4]
        if names := list(dict.fromkeys(n for own in self._group.gather(names) for n in own)):
            raise RunFailure(
                f"step {self._learner.steps_done} is not saved, because weights are not finite: "
                f"{some(names, 3)}\n{self.way_back()}"
            )
