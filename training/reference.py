"""DPO's reference: each reply's logprob under the run's first weights.

The engine scores the replies before it trains, so there is no second model. Checkpoints keep the
scores by the replies' tokens, which no layout, packing or order changes.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import xxhash
from safetensors.numpy import load, save

from checkpoint.agreement import together
from checkpoint.base import Base
from checkpoint.damage import file_checksum
from checkpoint.folders import kept_start
from checkpoint.manifest import REFERENCE_FILE, read_manifest_only
from conf.values import with_keys
from data.samples import Samples
from model.objectives.pairs import REFERENCE
from model.objectives.rollouts import Logprobs
from parallel.engine import Engine
from support.errors import UserError
from support.progress import progress
from training.job.job import Job
from training.job.origin import Origin, from_pretrained
from training.launch.rank import Rank
from training.weights import fill_engine, identify_base, open_base

_TENSORS = "start", "keys", "logprobs"


class Reference:
    def __init__(self, start: dict[str, Any], scores: dict[int, float]) -> None:
        self.start, self.scores = start, scores  # `start` tells where the first weights are

    @classmethod
    def stored(cls, job: Job, rank: Rank) -> Self | None:
        """That of the checkpoint which the job goes on from, if it has one."""
        found: list[Self] = []

        def read() -> None:
            if not (job.origin.folder and job.origin.goes_on_from(job.config)):
                return
            if path := read_manifest_only(job.origin.folder).kept_file(REFERENCE_FILE):
                start, keys, scores = map(load(path.read_bytes()).__getitem__, _TENSORS)
                scored = dict(zip(keys.tolist(), scores.tolist(), strict=True))
                found.append(cls(json.loads(start.tobytes()), scored))

        together(rank.host.gather, read)
        return next(iter(found), None)

    def as_file(self) -> bytes:
        start = np.frombuffer(json.dumps(self.start).encode(), np.uint8)
        keys, scores = np.fromiter(self.scores, np.uint64), list(self.scores.values())
        return save(dict(zip(_TENSORS, (start, keys, np.array(scores, np.float32)), strict=True)))

    def note(self, samples: Samples, logprobs: np.ndarray[Any, Any]) -> None:
        for key, row, own in _replies(samples):
            self.scores.setdefault(key, float(logprobs[row, own].sum(dtype=np.float64)))


def with_reference(samples: Samples, job: Job, reference: Reference | None) -> Samples:
    if not (reference and job.objective.needs_reference):
        return samples
    field = np.zeros(samples.tokens[:, 1:].shape, np.float32)
    for key, row, own in _replies(samples):
        field[row, own.start] = reference.scores[key]
    return replace(samples, fields={REFERENCE: field})


def _replies(samples: Samples) -> Iterator[tuple[int, int, slice]]:
    """Each document's key, row and positions."""
    assert samples.scored is not None
    for row, documents in enumerate(samples.documents):
        starts = np.flatnonzero(np.diff(documents, prepend=-1, append=-1))
        for own in map(slice, starts[:-1], starts[1:]):
            content = samples.tokens[row, own].tobytes() + samples.scored[row, own].tobytes()
            yield xxhash.xxh3_64_intdigest(content), row, own


def complete_reference(
    stored: Reference | None,
    job: Job,
    rank: Rank,
    engine: Engine,
    steps: Iterable[Samples],
    gives_up: Callable[[], bool] = lambda: False,
) -> Reference:
    """Score the replies that `stored` lacks. `steps` have the rows of all dp ranks.

    The engine has the weights of `job.origin`, before and after. Without `stored`, those are the
    reference.
    """
    if not stored and job.origin.kind == "resume":
        raise UserError(
            f"objective.loss={job.config.objective.loss} needs a reference, and {job.origin.name} "
            "has kept none\nGive it as checkpoint.load with checkpoint.weights_only=true, in a "
            "new run.dir."
        )
    reference, setup = stored or Reference(_start_of(job, rank), {}), job.setup
    rows, size = _unscored_rows(reference, steps), setup.step_tokens // setup.seq_len
    rank.activity.restart("storage", "looking for pairs without a reference")
    if not (first := list(islice(rows, 1))):
        return reference
    if stored:
        fill_engine(_at_the_start(job, rank, reference.start), rank, engine)
    rows = chain(first, rows)
    with progress(doing := "scoring the pairs with the first weights") as meter:
        while (own := list(islice(rows, size))) and not any(rank.host.gather(gives_up())):
            samples = _joined(own, setup.dp * setup.micro_batch_size)
            rank.activity.restart("compute", "the reference")
            share = samples.share(engine.mesh["dp"].rank(), setup.dp)
            reference.note(samples, engine.reported(engine.predict(share, Logprobs())).numpy())
            meter.doing = f"{doing} ({len(reference.scores):,} replies)"
            rank.activity.restart("storage", "looking for pairs without a reference")
    if stored:
        fill_engine(job, rank, engine)
    return reference


def _unscored_rows(reference: Reference, steps: Iterable[Samples]) -> Iterator[Samples]:
    known = set(reference.scores)
    for samples in steps:
        new = [(key, row) for key, row, _ in _replies(samples) if key not in known]
        known.update(key for key, _ in new)
        yield from (samples.take([row]) for row in dict.fromkeys(row for _, row in new))


def _joined(rows: list[Samples], multiple: int) -> Samples:
    padding = Samples.padding(-len(rows) % multiple, rows[0].tokens.shape[1] - 1)
    parts = [(s.tokens, s.documents, s.scored) for s in rows]
    parts.append((padding.tokens, padding.documents, padding.documents >= 0))
    tokens, documents, scored = map(np.concatenate, zip(*parts, strict=True))
    return Samples(tokens, documents, scored)


def _start_of(job: Job, rank: Rank) -> dict[str, Any]:
    origin, base = job.origin, identify_base(job, rank)
    if origin.kind == "checkpoint" and origin.folder:
        kept = kept_start(job.folder) if job.folder else None
        step = str(kept[1] if kept else origin.folder.resolve())
        base = Base(step, None, read_manifest_only(origin.folder).fingerprint, is_checkpoint=True)
    file = origin.adapter.file.absolute() if origin.adapter else None
    adapter = file and [str(file.parent), file_checksum(file)]
    return {"base": base and vars(base), "adapter": adapter, "seed": job.config.train.seed}


def _at_the_start(job: Job, rank: Rank, start: dict[str, Any]) -> Job:
    origins = [Origin()]

    def reopen() -> None:
        try:
            if start["base"]:
                origins.append(open_base(job, Base(**start["base"]), checks=rank.number == 0))
            if start["adapter"]:
                folder, checksum = start["adapter"]
                adapter = from_pretrained(folder, job.plugins.catalog).adapter
                if not adapter or file_checksum(adapter.file) != checksum:
                    raise UserError(f"{folder} holds another adapter by now")
                origins.append(replace(origins[-1], adapter=adapter))
        except UserError as error:
            raise UserError(
                "this job has pairs that the run has not scored, and needs its first weights for "
                f"them: {str(error).splitlines()[0]}\nPut those back, or keep the run's data and "
                "length. For a new reference, start a run with checkpoint.weights_only=true."
            ) from error

    together(rank.host.gather, reopen)
    config = with_keys(job.config, {"train.seed": start["seed"]})
    return replace(job, config=config, origin=origins[-1])
