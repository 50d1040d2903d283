"""Whole steps on ranks, against torch's AdamW and clipping in one process."""

import math

import numpy as np
import pytest
import torch

from conf.schema import OptimConfig
from model.assembled import select_parameters
from tests.marks import slow
from tests.one_process import OneProcess
from tests.parallel.harness import MTP_WEIGHT, SEED, STD, adamw, case, region, report, train_step
from training.rates import Rates

STEPS = 10


def config(clip_norm=1.0, **changes):
    # A large epsilon keeps Adam from hiding the gradients' scale, and with it the clipping.
    usual = {"lr": 0.05, "min_lr": 0.005, "warmup_steps": 2, "eps": 0.1}
    return OptimConfig(**{**usual, "clip_norm": clip_norm, **changes})


def train_on_ranks(case, config):
    engine = case.engine()
    spared = select_parameters(case.setup.architecture, config.no_decay, "optim.no_decay")
    optimizer, rates = adamw(engine, config, spared), Rates(config, STEPS)
    for step in range(1, STEPS + 1):
        train_step(engine, case.own_samples(engine, step), optimizer, rates.at(step))
    return report(engine, "master")


def train_with_torch(case, config):
    model = OneProcess(case.setup.architecture, SEED, STD)
    for name, weight in model.weights.items():
        weight.grad = model.gradients[name]
    weights = list(model.weights.values())
    spared = ("embedding", "k_proj") if config.no_decay else ()
    groups = [
        {"params": [weight], "weight_decay": config.weight_decay * decays}
        for name, weight in model.weights.items()
        for decays in [weight.dim() == 2 and not any(word in name for word in spared)]
    ]
    optimizer = torch.optim.AdamW(groups, betas=tuple(config.betas), eps=config.eps)
    for step in range(1, STEPS + 1):
        model.backward(case.samples(step)[0], None, MTP_WEIGHT)
        torch.nn.utils.clip_grad_norm_(weights, config.clip_norm or math.inf)
        cosine = 0.005 + 0.045 * (1 + math.cos(math.pi * (step - 2) / (STEPS - 2))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * step / 2 if step <= 2 else cosine
        optimizer.step()
    return model.weights


@pytest.mark.parametrize(
    ("shard", "clip_norm", "no_decay"),
    [
        ("none", 0, []),
        ("optimizer", 0.5, ["embed_tokens", "*.k_proj"]),
        slow("full", 0.5, ["embedding.weight", "k_proj"]),
    ],
)
def test_ten_steps_equal_torchs_and_tied_copies_stay_bit_equal(ranks, shard, clip_norm, no_decay):
    job = case("Et|mL", model={"tie_embeddings": True}, pp=2, dp=2, shard=shard, microbatches=2)
    expected = train_with_torch(job, config(clip_norm, no_decay=no_decay))
    reports = ranks.run(4, train_on_ranks, job, config(clip_norm, no_decay=no_decay))
    for name, offsets, values, _ in (piece for pieces in reports for piece in pieces):
        np.testing.assert_allclose(values, expected[name][region(offsets, values)], atol=1e-5)
    copies = [
        b"".join(values.tobytes() for name, _, values, _ in pieces if name == "embedding.weight")
        for pieces in reports
    ]
    assert all(copies) and copies[:2] == copies[2:]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_updates_too_small_for_bf16_reach_the_master_weights(ranks, precision):
    job = case("EtL", precision=precision, microbatches=1)
    (pieces,) = ranks.run(1, train_on_ranks, job, config(lr=1e-5, min_lr=1e-5, eps=1e-8))
    norm = next(values for name, _, values, _ in pieces if name == "norm.weight")
    assert 0 < np.abs(norm - 1).min() <= np.abs(norm - 1).max() < 2e-4


@pytest.mark.parametrize(
    ("style", "rates"),
    [
        ("constant", [0.025, 0.05, 0.05, 0.05]),
        ("linear", [0.025, 0.05, 0.03875, 0.005]),
        ("inverse-square-root", [0.025, 0.05, 0.05 * 0.5**0.5, 0.05 * 0.2**0.5]),
    ],
)
def test_learning_rates(style, rates):
    schedule = Rates(config(decay_style=style), STEPS)
    assert [schedule.at(step) for step in (1, 2, 4, 10)] == pytest.approx(rates)
