"""What every rank is handed. It is resolved once, and nothing changes it afterwards."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

from conf.schema import Config
from conf.values import with_keys
from model.balance import Balance
from model.objectives.objective import Objective
from parallel.planner import Plan
from parallel.planner.auto import Entry
from parallel.setup import Setup
from support.log import held_back
from training.job.data import JobData
from training.job.defaults import is_tuning
from training.job.origin import Origin
from training.job.placement import Placement
from training.job.plugins import Plugins

if TYPE_CHECKING:
    from data.corpus import Corpus


@dataclass(frozen=True)
class Job:
    """In `config`, all that was unset or `auto` is filled in."""

    # This field is first, so that a spawned rank loads the plug-ins before it unpickles their
    # classes.
    plugins: Plugins
    config: Config
    setup: Setup
    plan: Plan
    origin: Origin
    outer: Placement | None  # where torchrun or srun has put this process
    data: JobData | None = None  # a plan opens it only if a setting depends on it
    folder: Path | None = None  # of a job that trains: this node's proposal, then rank 0's
    runners_up: tuple[Entry, ...] = ()  # the next best plans of parallel=auto
    # The keys that a resume derives again: what was asked for, and what this job made of it.
    derived: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    notices: tuple[str, ...] = ()  # what was logged while it was resolved
    started: float = field(default_factory=time.time)
    teacher: Origin | None = None

    @property
    def corpus(self) -> "Corpus":
        assert self.data
        return self.data.corpus

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.data.files if self.data else {}

    @property
    def tokenizer_fingerprint(self) -> str:
        return self.data.tokenizer_fingerprint if self.data else ""

    @property
    def run_dir(self) -> Path:
        assert self.folder
        return self.folder

    @property
    def is_tuning(self) -> bool:
        """A run from a tuning run's checkpoint may show it only by its base."""
        return is_tuning(self.config) or self.origin.base is not None

    @property
    def steps_per_epoch(self) -> float:
        return self.corpus.training_tokens / self.setup.step_tokens

    @property
    def headline(self) -> str:
        setup, plan = self.setup, self.plan
        return (
            f"{plan.layout} by {plan.schedule} on {setup.world_size} {setup.device} rank(s) in "
            f"{setup.precision}: {setup.named_degrees}"
        )

    @property
    def objective(self) -> Objective:
        return self.setup.objective

    @property
    def of_teacher(self) -> "Job | None":
        """The job from which the teacher's weights are filled. A shrunk one's are fresh."""
        if not (setup := self.setup.of_teacher):
            return None
        config = with_keys(self.config, {"train.seed": self.config.train.seed + 1})
        return replace(self, config=config, setup=setup, origin=self.teacher or Origin())

    @property
    def last_step(self) -> int:
        return self.config.train.exit_at_step or self.config.train.steps

    @property
    def is_finished(self) -> bool:
        """Whether the run's newest checkpoint leaves this job no step to take."""
        state = self.origin.state if self.origin.kind == "resume" else None
        return state is not None and state.step >= self.last_step

    @property
    def balance(self) -> Balance:
        return Balance(*(getattr(self.config.model.moe, name) or 0.0 for name in Balance._fields))


Arguments = ParamSpec("Arguments")


def keeping_notices(resolve: Callable[Arguments, Job]) -> Callable[Arguments, Job]:
    """Put what `resolve` logs into the job, for rank 0 to show and to write to the run's log.

    So a job that is refused prints its error alone.
    """

    @wraps(resolve)
    def resolved(*arguments: Arguments.args, **options: Arguments.kwargs) -> Job:
        with held_back() as notices:
            job = resolve(*arguments, **options)
        return replace(job, notices=(*job.notices, *notices))

    return resolved
