"""Runs one step on real ranks, and compares it with one process."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from conf.schema import FsdpConfig, OptimConfig
from data.samples import Samples
from model.balance import Balance
from model.layout import parse_layout
from model.objectives.next_token import NextTokenLoss
from parallel.engine import Engine
from parallel.fsdp_units import choose_units
from parallel.planner import make_plan
from parallel.setup import Setup
from parallel.weights.optimizer_state import OptimizerState
from tests.one_process import OneProcess, initialize_all, random_samples, tiny

SEED, STD, MTP_WEIGHT = 0, 0.3, 0.3
STRONG = Balance(0.7, 0.2, 0.05)  # so that a wrong scale of either loss shows in the gradients


@dataclass
class Case:
    layout_text: str
    schedule: str = "1f1b"
    model: dict = field(default_factory=dict)
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    settings: dict = field(default_factory=dict)
    z_loss: float = 0.0
    balance: Balance = STRONG
    replies_only: bool = False  # only some tokens carry a loss

    def __post_init__(self):
        self.layout = parse_layout(self.layout_text, self.settings.get("pp", 1))
        depth = {"num_layers": self.layout.num_layers, "mtp_layers": self.layout.mtp_layers}
        architecture = tiny(**depth, **self.model)
        batch = {"seq_len": 6, "micro_batch_size": 2, "microbatches": 3}
        units = choose_units(architecture, self.fsdp)
        self.setup = Setup(architecture, **{**batch, "fsdp_units": units, **self.settings})

    def samples(self, step=0):
        setup = self.setup
        count = setup.dp * setup.microbatches * setup.micro_batch_size
        return random_samples(count, setup.seq_len, setup.architecture.vocab_size, step)

    def own_samples(self, engine, step=0):
        part = engine.mesh["dp"].rank()
        samples = Samples(*(np.split(array, self.setup.dp)[part] for array in self.samples(step)))
        return replace(samples, scored=self.scored(samples.tokens))

    def scored(self, tokens):
        """The first token of a sample decides whether it has any."""
        return (tokens % 3 == 0) & (tokens[:, :1] % 4 > 0) if self.replies_only else None

    @property
    def objective(self):
        return NextTokenLoss(MTP_WEIGHT, self.z_loss)

    def program(self):
        """By the route that a run takes."""
        return make_plan(self.setup, self.layout, self.schedule, None, None).program

    def engine(self):
        """Inside a rank: its engine, with fresh weights."""
        cpu = torch.device("cpu")
        engine = Engine(self.setup, self.layout, self.program(), cpu, balance=self.balance)
        initialize_all(engine.weight_pieces(), self.setup.architecture, SEED, STD)
        engine.weights.all_gather()
        return engine


def case(layout, schedule="1f1b", model=None, fsdp=None, **settings):
    return Case(layout, schedule, model or {}, fsdp or FsdpConfig(), settings)


def report(engine, of):
    """(name, offsets, values, owned) for each piece of each shard's `master` or `grad`."""
    return [
        (piece.name, piece.offsets, _as_array(piece.tensor), engine.owns(shard))
        for shard in (engine.weights.trained if of == "grad" else engine.weights.shards)
        for piece in shard.pieces(getattr(shard, of))
    ]


def _as_array(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy().copy()


def compute_gradients(engine, samples, objective=None):
    """A step without its update."""
    engine.forward_backward(samples, objective or NextTokenLoss(MTP_WEIGHT), last=True)
    return engine.reduce_gradients()


def train_step(engine, samples, optimizer, lr):
    engine.forward_backward(samples, NextTokenLoss(MTP_WEIGHT), last=True)
    engine.optim_step(optimizer, lr)
    engine.weights.wait_for_all_gather()


def adamw(engine, config=None, no_decay=()):
    config = config or OptimConfig(lr=1e-3, min_lr=0.0)
    return OptimizerState(engine.setup.optimizer, engine.weights.trained, config, no_decay)


def one_step(case):
    engine = case.engine()
    # The step before must leave nothing behind.
    for step in (1, 0):
        result = compute_gradients(engine, case.own_samples(engine, step), case.objective)
    return result, report(engine, "master"), report(engine, "grad")


def region(offsets, values):
    return tuple(slice(o, o + length) for o, length in zip(offsets, values.shape, strict=True))


def assert_equals_one_process(ranks, case, tolerance=2e-5, step=one_step):
    setup = case.setup
    reference = OneProcess(setup.architecture, SEED, STD, case.z_loss, case.balance)
    tokens, documents = case.samples()
    documents = documents if setup.mask_documents else None
    losses = reference.backward(tokens, documents, MTP_WEIGHT, scored=case.scored(tokens))
    norm = torch.cat([grad.flatten() for grad in reference.gradients.values()]).norm().item()
    owners = {name: np.zeros(weight.shape) for name, weight in reference.weights.items()}

    for result, weights, gradients in ranks.run(setup.world_size, step, case):
        assert result.loss == pytest.approx(losses[0], rel=tolerance)
        assert result.grad_norm == pytest.approx(norm, rel=tolerance)
        if losses[1:]:
            assert result.metrics["mtp_loss"] == pytest.approx(np.mean(losses[1:]), rel=tolerance)
        if loads := [load.double() for load in reference.tally.loads().values()]:
            assert result.metrics["moe/balance_loss"] == pytest.approx(
                reference.balance_loss, rel=tolerance
            )
            highest = max(load.max() / load.mean() for load in loads)
            assert result.metrics["moe/max_load"] == pytest.approx(highest.item(), rel=tolerance)
        for name, offsets, values, owned in weights:
            expected = reference.weights[name]
            has_master = name in reference.gradients or not expected.is_floating_point()
            if setup.precision == "bf16" and not has_master:
                expected = expected.bfloat16().float()
            expected = expected.numpy()[region(offsets, values)]
            assert np.array_equal(values, expected), name
            owners[name][region(offsets, values)] += owned
        for name, offsets, values, _ in gradients:
            expected = reference.gradients[name].numpy()
            error = np.abs(values - expected[region(offsets, values)]).max()
            assert error <= tolerance * np.abs(expected).max(), name
    assert all((count == 1).all() for count in owners.values())
