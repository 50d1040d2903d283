"""Runs one step on the job's ranks and in one process, and measures how far they lie apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint.shards import view_of
from data.samples import Samples
from model.assembled import model_parameters
from model.objectives.pairs import REFERENCE
from model.objectives.rollouts import Logprobs
from model.ops.nf4 import stored_dtype
from model.pieces import Piece
from model.whole import WholeModel
from parallel.device import platform_of
from parallel.engine import Engine
from parallel.optimizers.adamw import AdamW
from parallel.weights.optimizer_state import optimizer_state
from parallel.weights.shard import Shard
from training.job.job import Job
from training.launch.rank import Rank
from training.verify.replay import Recording, Replay
from training.weights import build_engine, fill_weights

# The reference is always fp32, so in bf16 or fp8 only errors beyond that format's own can show.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.1, "fp8": 0.5}
# A gradient below this share of the model's largest is really zero, and holds only rounding errors.
_ROUNDING = 1e-7
_ADAPTER_SIZE = 0.02
_COMPARED = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "mtp_loss": "multi-token loss",
    "moe/balance_loss": "balance loss",
}


class Difference(NamedTuple):
    """The largest difference in a tensor, divided by the reference's largest magnitude."""

    size: float
    name: str
    rank: int


class RoutingMatch(NamedTuple):
    decisions: int  # one for each token and expert layer
    near_ties: int  # decisions that the ranks would have made differently
    score_difference: float


@dataclass(frozen=True)
class Comparison:
    weights: list[Difference]  # one for each parameter, the worst first
    gradients: list[Difference]
    scalars: dict[str, tuple[float, float]]  # in parallel, and in one process
    miscounted: list[str]  # parameters that the ranks would not count and save exactly once
    tolerance: float
    routing: RoutingMatch | None = None
    updates: list[Difference] = field(default_factory=list)  # unless the optimizer is AdamW

    @property
    def matches(self) -> bool:
        sizes = [self.gradients[0].size, *(relative(*pair) for pair in self.scalars.values())]
        sizes += [self.routing.score_difference] if self.routing else []
        sizes += [each.size for each in self.updates[:1]]
        return max(sizes) <= self.tolerance and not (self.weights[0].size or self.miscounted)


def compare(job: Job, rank: Rank) -> Comparison:
    """Return the same comparison on every rank. Rank 0 also runs the one-process reference."""
    setup, samples = job.setup, _random_samples(job)
    engine = build_engine(job, rank)
    fill_weights(job, engine.weight_pieces(), rank.host.gather)
    perturb_adapters(engine.weight_pieces(), _ADAPTER_SIZE)
    whole = _whole_model(job, rank.device) if rank.number == 0 else None
    rank.host.gather(None)  # all ranks count as loading meanwhile, which has no time limit
    rank.activity.restart("wait", "rank 0 to run the step in one process")
    engine.weights.all_gather()
    recording, expected = Recording(), dict[str, float]()
    if whole:
        rank.activity.restart("compute", "the step in one process")
        perturb_adapters(whole.pieces, _ADAPTER_SIZE)
    if job.objective.needs_reference:
        samples = _with_reference(samples, job, whole, rank)
    if whole:
        expected = _one_process(job, samples, whole, recording)
    expected = rank.host.gather(expected)[0]

    rows, part = len(samples.tokens) // setup.dp, engine.mesh["dp"].rank()
    own = samples.share(part, setup.dp)
    tokens = slice(part * rows * setup.seq_len, (part + 1) * rows * setup.seq_len)
    rank.activity.restart("wait", "the reference's choices of experts")
    replay = Replay(recording, setup.architecture.moe, tokens, rank.device, rank.host.gather)
    engine.forward_backward(own, job.objective, last=True, observer=replay)
    found = engine.reduce_gradients().metrics
    scalars = {
        label: (found[key], expected[key]) for key, label in _COMPARED.items() if key in found
    }
    figures = rank.host.gather([replay.decisions, replay.near_ties, replay.score_difference])
    decisions, near_ties, differences = zip(*figures, strict=True)
    gradients = [piece for shard in engine.weights.trained for piece in shard.pieces(shard.grad)]
    return Comparison(
        _differences(engine.weight_pieces(), whole.weights if whole else {}, job, rank),
        _differences(gradients, whole.gradients if whole else {}, job, rank, gradients=True),
        scalars,
        _miscounted(engine, rank),
        TOLERANCE[setup.precision],
        RoutingMatch(sum(decisions), sum(near_ties), max(differences)) if any(decisions) else None,
        [] if isinstance(setup.optimizer, AdamW) else _updates(job, rank, engine, whole),
    )


def _updates(job: Job, rank: Rank, engine: Engine, whole: WholeModel | None) -> list[Difference]:
    """One step from zero weights and from the same gradients, as it may magnify their rounding."""
    table, shards = job.setup.architecture.all_parameters, []
    weights, whole_gradients = (whole.weights, whole.gradients) if whole else ({}, {})
    for name, grad in whole_gradients.items():
        flat, boxes = weights[name].zero_().view(-1), ((name, table[name].box()),)
        shards.append(Shard(flat, grad.view(-1), table[name], boxes, 0))
    trained = engine.weights.trained
    gradients = [piece for shard in trained for piece in shard.pieces(shard.grad)]
    for _, own in _beside(gradients, whole_gradients, job, rank, trained_only=True):
        for piece, expected in own:
            piece.tensor.copy_(expected)
    engine.weights.wait_for_all_gather()
    for shard in trained:
        shard.master.zero_()
    if whole:
        optimizer_state(job.setup, shards, job.config.optim, rank.device).step(1.0, 0.0)
    engine.new_optimizer(job.config.optim).step(1.0, 0.0)
    found = [piece for shard in trained for piece in shard.pieces(shard.master)]
    reference = {name: weights[name] for name in whole_gradients}
    return _differences(found, reference, job, rank, gradients=True)


def relative(ours: float, reference: float) -> float:
    return _share(abs(ours - reference), abs(reference))


def perturb_adapters(pieces: Iterable[Piece], size: float) -> None:
    """Add values up to `size` to each adapter's B. At zero, it leaves A without a gradient."""
    for name, offsets, tensor in pieces:
        if ".lora_B." in name:
            rows, columns = (
                at + torch.arange(n) for at, n in zip(offsets, tensor.shape, strict=True)
            )
            pattern = (5 * rows[:, None] + 7 * columns + len(name)) % 17 - 8
            tensor.add_((pattern * (size / 8)).to(tensor))


def _random_samples(job: Job) -> Samples:
    """Random tokens, with about four documents per sample."""
    setup, random = job.setup, np.random.default_rng(job.config.train.seed)
    shape = setup.dp * setup.microbatches * setup.micro_batch_size, setup.seq_len + 1
    starts = random.random(shape) < min(3 / setup.seq_len, 0.25)
    starts[:, 0] = False
    tokens = random.integers(setup.architecture.vocab_size, size=shape)
    if not job.objective.reads_pairs:
        return Samples(tokens, starts.cumsum(1).astype(np.int32))
    # One pair, whose sides end in replies of a few tokens.
    places, cuts = np.arange(shape[1]), random.integers(2, setup.seq_len - 1, (shape[0], 1))
    documents = np.where(places < setup.seq_len, places >= cuts, -1).astype(np.int32)
    ends = np.where(places < cuts, cuts, setup.seq_len)
    return Samples(tokens, documents, places >= ends - 8)


def _with_reference(samples: Samples, job: Job, whole: WholeModel | None, rank: Rank) -> Samples:
    """The model's own logprobs, a little off, so that no pair's loss is flat or ln 2."""
    logprobs = torch.zeros(samples.tokens[:, 1:].shape, device=rank.device)
    if whole:
        batches = whole.forward(samples, Logprobs(), True, job.setup.micro_batch_size)
        logprobs = torch.cat([batch.reports[0] for batch in batches]).view_as(logprobs)
    dist.broadcast(logprobs, 0)
    noise = np.random.default_rng(0).uniform(0.9, 1.1, logprobs.shape).astype(np.float32)
    return replace(samples, fields={REFERENCE: logprobs.cpu().numpy() * noise})


def _whole_model(job: Job, on: torch.device) -> WholeModel:
    platform = platform_of(on.type)
    whole = WholeModel(
        job.setup.architecture, on, platform.kernels(), job.balance, platform.sum_dtype
    )
    fill_weights(job, whole.pieces, lambda value: [value])
    if theirs := job.of_teacher:
        whole.teacher = _whole_model(theirs, on)
    return whole


def _one_process(
    job: Job, samples: Samples, whole: WholeModel, recording: Recording
) -> dict[str, float]:
    setup = job.setup
    totals = whole.forward_backward(
        samples, job.objective, setup.mask_documents, setup.micro_batch_size, recording
    )
    others = {"grad_norm": _norm(whole.gradients.values()), "moe/balance_loss": whole.balance_loss}
    return job.objective.metrics(totals) | others


def _norm(tensors: Iterable[Tensor]) -> float:
    wide = (tensor.to(platform_of(tensor.device.type).sum_dtype) for tensor in tensors)
    return math.hypot(*(tensor.norm().item() for tensor in wide))


def _beside(
    pieces: list[Piece], reference: dict[str, Tensor], job: Job, rank: Rank, trained_only: bool
) -> Iterator[tuple[Tensor, list[tuple[Piece, Tensor]]]]:
    """Each of rank 0's `reference` in turn, and this rank's pieces of it with their regions."""
    by_name = defaultdict(list)
    for piece in pieces:
        by_name[piece.name].append(piece)
    for name, spec in model_parameters(job.setup.architecture).items():
        if trained_only and not spec.spread.trains:
            continue
        rank.activity.restart("wait", f"the other ranks, to compare {name}")
        empty = partial(torch.empty, spec.shape, dtype=stored_dtype(spec), device=rank.device)
        dist.broadcast(expected := reference[name] if reference else empty(), 0)
        whole = Piece(name, (0,) * expected.dim(), expected)
        yield expected, [(piece, view_of(whole, piece.box)) for piece in by_name[name]]


def _differences(
    pieces: list[Piece], reference: dict[str, Tensor], job: Job, rank: Rank, gradients: bool = False
) -> list[Difference]:
    own: dict[str, float] = {}
    peaks = (tensor.abs().max().item() for tensor in reference.values())
    largest = rank.host.gather(max(peaks, default=0))[0]
    for expected, pairs in _beside(pieces, reference, job, rank, gradients):
        magnitude = expected.abs().max().item()
        if gradients and magnitude < _ROUNDING * largest:
            magnitude = largest
        for piece, part in pairs:
            error = (piece.tensor - part.to(piece.tensor.dtype)).abs().max().item()
            own[piece.name] = max(_share(error, magnitude), own.get(piece.name, 0))
    found = [
        Difference(size, name, number)
        for number, sizes in enumerate(rank.host.gather(own))
        for name, size in sizes.items()
    ]
    return sorted({each.name: each for each in sorted(found)}.values(), reverse=True)


def _share(difference: float, magnitude: float) -> float:
    if difference == 0:
        return 0
    return difference / magnitude if magnitude > 0 and math.isfinite(difference) else math.inf


def _miscounted(engine: Engine, rank: Rank) -> list[str]:
    owned: Counter[str] = Counter()
    for shard in filter(engine.owns, engine.weights.shards):
        for piece in shard.pieces(shard.master):
            owned[piece.name] += piece.tensor.numel()
    total = sum(map(Counter, rank.host.gather(owned)), Counter[str]())
    table = model_parameters(engine.setup.architecture)
    return [name for name, spec in table.items() if total[name] != spec.numel()]
