"""A rank's weights and optimizer, from where they come to what a checkpoint saves of them."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from checkpoint.folders import kept_start, start_folder
from checkpoint.load import load_newest
from checkpoint.manifest import CARRIED, REFERENCE_FILE, Manifest, RunState
from conf.values import flatten
from model.pieces import Piece
from parallel.engine import StepResult
from parallel.weights.shard import Shard
from support.log import log
from support.progress import progress
from training.job.job import Job
from training.job.origin import differences
from training.launch.rank import Rank
from training.reference import Reference
from training.tracking.labels import check_trial, new_run_id
from training.weights import (
    build_engine,
    carried_tensors,
    fill_state,
    fill_weights,
    identify_base,
    recover_adapters,
)

Metrics = dict[str, float]


class Learner:
    def __init__(self, job: Job, rank: Rank) -> None:
        self.job, self.rank = job, rank
        self.engine = build_engine(job, rank)
        if self.engine.attention_notice:
            log.info(self.engine.attention_notice)
        self.optimizer = self.engine.new_optimizer(job.config.optim)
        self.steps_done = self.tokens = 0
        self.wants_to_save: Callable[[], bool] = lambda: False
        self.save_agreed = False  # some rank wanted to save in the last step, and all know it
        self.base = job.origin.base
        self.loaded = job  # with the origin that the weights really came from
        self.reference: Reference | None = None
        self._carried: bytes | None = None  # on rank 0: the tensors that the run leaves alone
        self.resumed = False  # from a checkpoint of its own, as is also a restarted new run
        self.run_id: str = rank.host.gather(new_run_id())[0]
        with progress("loading the weights"):
            self.restored = self._restore()
        rank.activity.restart("wait", "the weights of the other ranks")
        self.engine.weights.all_gather()
        self._updates_done = self.optimizer.steps

    @property
    def intact(self) -> bool:
        """Whether the weights, the optimizer's state and the counts are those of one step."""
        return self.optimizer.steps == self._updates_done

    def count_step(self, tokens: int) -> None:
        self.steps_done, self.tokens = self.steps_done + 1, self.tokens + tokens
        self._updates_done = self.optimizer.steps

    def step_metrics(self, result: StepResult, lr: float, tokens: int, seconds: float) -> Metrics:
        """The metrics of the step that was just counted, which trained on `tokens`."""
        metrics = {"step": self.steps_done, **result.metrics, "lr": lr, "tokens": self.tokens}
        metrics |= {"step_time_s": seconds, "tokens_per_s": tokens / seconds}
        return metrics if result.finite else metrics | {"skipped": 1}

    def data_state(self) -> dict[str, Any]:
        return self.restored.data if self.restored else {}

    def kept_files(self) -> dict[str, bytes]:
        """What rank 0 adds to every checkpoint."""
        reference = self.reference.as_file() if self.reference and not self.rank.number else None
        files = {CARRIED: self._carried, REFERENCE_FILE: reference}
        return {name: content for name, content in files.items() if content}

    def state(self) -> RunState:
        return RunState(
            self.steps_done,
            self.tokens,
            self.optimizer.steps,
            self.run_id,
            self.data_state(),
            asdict(self.job.config),
            self.job.setup.architecture,
            self.job.tokenizer_fingerprint,
            self.base,
        )

    def tensors(self, owned_only: bool) -> dict[str, list[Piece]]:
        """This rank's weights and optimizer state, by kind. Only trained weights have a state."""
        return self._pieces(lambda shard: self.engine.owns(shard) or not owned_only)

    def changing_tensors(self) -> dict[str, list[Piece]]:
        """The tensors that this rank writes at every save: all that it owns but the frozen ones."""
        return self._pieces(lambda shard: self.engine.owns(shard) and not shard.is_frozen)

    def frozen_weights(self) -> list[Piece]:
        return self._pieces(lambda shard: self.engine.owns(shard) and shard.is_frozen)["weight"]

    def _pieces(self, wanted: Callable[[Shard], bool]) -> dict[str, list[Piece]]:
        masters = [(shard, shard.master) for shard in self.engine.weights.shards]
        flats = {"weight": masters, **self.optimizer.tensors}
        return {
            kind: [piece for shard, flat in own if wanted(shard) for piece in shard.pieces(flat)]
            for kind, own in flats.items()
        }

    def _restore(self) -> RunState | None:
        job, origin, gather = self.job, self.job.origin, self.rank.host.gather
        self.rank.activity.restart("storage", "loading weights")
        tensors = self.tensors(owned_only=False)
        if origin.kind == "checkpoint" and kept_start(job.run_dir):  # copied before a restart
            job = replace(job, origin=replace(origin, folder=start_folder(job.run_dir)))
        recover = self._recover if job.setup.architecture.lora.rank else None
        if manifest := load_newest(job.run_dir, tensors, self.rank.number, gather, recover):
            state, folder = manifest.state, manifest.folder
            self.run_id, self.base, self.resumed = state.run_id, state.base, True
            check_trial(self.run_id, job.run_dir)
            job = replace(job, origin=replace(origin, kind="resume", folder=folder))
        elif origin.folder and (loaded := origin.goes_on_from(job.config)):
            fill_state(job, tensors, gather)
            state = replace(loaded, data={} if origin.new_tokenizer else loaded.data)
            folder = origin.folder
        else:
            fill_weights(job, tensors["weight"], gather)
            self.loaded = job
            self.base = identify_base(job, self.rank)
            self._carried = carried_tensors(job, self.rank)
            if origin.folder:
                log.info(f"Starting from the weights of {origin.name}.")
            return None
        self._carried, self.loaded = carried_tensors(job, self.rank), job
        self.reference = Reference.stored(job, self.rank)
        self.steps_done, self.tokens = state.step, state.tokens
        self.optimizer.steps = state.optimizer_steps
        log.info(f"Resuming from step {state.step}: {folder}")
        now = flatten(json.loads(json.dumps(asdict(job.config))))
        if changes := differences(now, flatten(state.config), "  {key}: {theirs} -> {ours}"):
            log.info("\n".join(["Settings that changed since then:", *changes]))
        return state

    def _recover(self, folder: Path) -> Manifest | None:
        trained = self._pieces(lambda shard: not shard.is_frozen)
        frozen = self._pieces(lambda shard: shard.is_frozen)["weight"]
        return recover_adapters(self.job, self.rank, trained, frozen, folder)
