"""Muon's updates against the rule in fp64, against torch's, and in every mix of parallelism."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from conf.schema import MoeShape, OptimConfig
from parallel.optimizers.muon import Muon
from tests.marks import slow
from tests.parallel.harness import case, compute_gradients, region, report
from tests.parallel.test_experts import LATENT, SHARED

CONFIG = OptimConfig(momentum=0.9, weight_decay=0.3, clip_norm=0.5, no_decay=["o_proj"])
RATE, STEPS = 0.05, 3
IDLE = {"moe": MoeShape(64, 1, 8, normalize=False)}  # more experts than a step's tokens reach
HYBRID = {"family": "qwen3_next", "moe": MoeShape(4, 2, 8, 8)}
HYBRID["options"] = {"full_attention_interval": 2, "partial_rotary_factor": 0.5}
HYBRID["options"] |= {"linear_key_head_dim": 3, "linear_value_head_dim": 5}
HYBRID["options"] |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ON_MUON = re.compile(r"(_proj\w*|\.proj|mlp\.gate)\.weight")
# Which matrix each row of one head belongs to, where a tensor has several.
OF_HYBRID = {
    "q_proj": "qqqqgggg",
    "in_proj_qkvz": "qqqkkk" + "v" * 10 + "z" * 10,
    "in_proj_ba": "bbaa",
}


def orthogonalized(direction):
    x = direction / max(np.linalg.norm(direction), 1e-7)
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    for _ in range(5):  # an iteration applies this polynomial to each singular value
        singular = 3.4445 * singular - 4.775 * singular**3 + 2.0315 * singular**5
    return 0.2 * math.sqrt(max(x.shape)) * (left * singular) @ right


def steps(split):
    """The weights before each step and after the last, and each step's gradients and their norm."""
    engine, transformed = split.engine(), []
    optimizer = engine.new_optimizer(CONFIG)

    class Counted(Muon):
        def transform(self, directions):
            transformed.append(directions.shape)
            return super().transform(directions)

    optimizer._matrices._optimizer = Counted()
    weights, gradients, norms = [report(engine, "master")], [], []
    for step in range(STEPS):
        norms.append(compute_gradients(engine, split.own_samples(engine, step)).grad_norm)
        gradients.append(report(engine, "grad"))
        optimizer.step(RATE, norms[-1])
        engine.weights.all_gather()
        weights.append(report(engine, "master"))
    momentum = sum(len(flat) for _, flat in optimizer.tensors.get("momentum", ()))
    return weights, gradients, norms, transformed, momentum


def joined(reports, table):
    """Whole tensors, once all copies are found to be equal."""
    whole = {}
    for name, offsets, values, _ in (piece for own in reports for piece in own):
        part = whole.setdefault(name, np.full(table[name].shape, np.nan))[region(offsets, values)]
        assert np.isnan(part).all() or np.array_equal(part, values), name
        part[...] = values
    return whole


def run(ranks, split):
    split = replace(split, settings=split.settings | {"optimizer": Muon()})
    weights, gradients, norms, *others = zip(
        *ranks.run(split.setup.world_size, steps, split), strict=True
    )
    table = split.setup.architecture.all_parameters
    weights, gradients = (
        [joined(step, table) for step in zip(*each, strict=True)] for each in (weights, gradients)
    )
    return weights, gradients, norms[0], *others


@pytest.mark.parametrize(
    ("layout", "model", "settings"),
    [
        ("EttL", HYBRID, {}),
        ("Et|tmL", {"tie_embeddings": True}, {"pp": 2, "dp": 2, "shard": "optimizer"}),
        ("EttL", HYBRID, {"dp": 2, "tp": 2, "shard": "full", "sequence_parallel": True}),
        ("EttmL", LATENT, {"cp": 2, "tp": 2, "ep": 2, "shard": "optimizer"}),
        ("EtL", IDLE, {"dp": 2, "ep": 2, "shard": "none"}),
        slow("E|ttL", SHARED, {"pp": 2, "dp": 3, "shard": "optimizer"}),  # a stage without matrices
        slow("Et|tL", LATENT, {"pp": 2, "dp": 2, "tp": 2, "ep": 4, "shard": "full"}),
        slow("EttL", {"freeze": ["v_proj", "layers.0.mlp"]}, {"dp": 2, "tp": 2, "shard": "none"}),
        slow("EttL", {"family": "gpt_oss", "moe": MoeShape(4, 2, 8)}, {"tp": 4, "ep": 2}),
    ],
)
def test_updates_follow_the_rule_on_whole_matrices(ranks, layout, model, settings):
    weights, gradients, norms, transformed, _ = run(ranks, case(layout, "1f1b", model, **settings))
    momenta, matrices = dict.fromkeys(gradients[0], 0.0), 0
    for before, after, grads, norm in zip(weights, weights[1:], gradients, norms, strict=False):
        assert norm > CONFIG.clip_norm
        for name in filter(ON_MUON.search, grads):
            grad = grads[name] * CONFIG.clip_norm / norm
            momenta[name] = 0.9 * momenta[name] + grad
            direction, update = grad + 0.9 * momenta[name], np.empty_like(grad)
            of_a_head = OF_HYBRID.get(name.split(".")[-2], "x") if model is HYBRID else "x"
            owners = np.resize(list(of_a_head), len(grad))
            for rows in (owners == each for each in set(of_a_head)):
                update[rows], matrices = orthogonalized(direction[rows]), matrices + 1
            decay = 0 if "o_proj" in name else CONFIG.weight_decay
            found = (before[name] * (1 - RATE * decay) - after[name]) / RATE
            np.testing.assert_allclose(found, update, atol=2e-4, err_msg=name)
    assert sum(shape[0] for own in transformed for shape in own) == matrices  # each of them once
    first = {name: np.abs(weights[1][name] - weights[0][name]).max() for name in gradients[0]}
    assert first["norm.weight"] == pytest.approx(RATE, rel=1e-3)  # AdamW's first step
    if model is IDLE:
        assert any(not grad.any() for grad in gradients[1].values())


def test_it_is_near_torchs_which_iterates_in_bf16(ranks):
    weights, gradients, norms, *_ = run(ranks, case("EtL", tp=2))
    name = "layers.0.mlp.up_proj.weight"
    weight = torch.nn.Parameter(torch.tensor(weights[0][name]).float())
    theirs = torch.optim.Muon([weight], RATE, 0.3, 0.9, adjust_lr_fn="match_rms_adamw")
    for grads, norm in zip(gradients, norms, strict=True):
        weight.grad = torch.tensor(grads[name] * CONFIG.clip_norm / norm).float()
        theirs.step()
    moved = weight.detach().numpy() - weights[0][name]
    assert np.linalg.norm(weights[-1][name] - weight.detach().numpy()) < 0.03 * np.linalg.norm(
        moved
    )


@pytest.mark.parametrize(("precision", "most"), [("fp32", 2e-4), slow("bf16", 0.25)])
def test_layouts_take_the_steps_of_one_process(ranks, precision, most):
    shape = {"precision": precision, "seq_len": 32}
    alone, *_ = run(ranks, case("EttL", microbatches=4, **shape))
    split = case("EttL", dp=2, tp=2, shard="optimizer", microbatches=2, **shape)
    spread, _, _, transformed, momenta = run(ranks, split)
    names = list(filter(ON_MUON.search, alone[0]))
    gaps = [
        np.linalg.norm(spread[1][n] - alone[1][n]) / np.linalg.norm(alone[1][n] - alone[0][n])
        for n in names
    ]
    print(precision, np.median(gaps), max(gaps))
    assert max(gaps) < most
    assert max(momenta) < 0.3 * sum(alone[0][name].size for name in names)  # it stays sharded
    work = [sum(count * Muon().flops(*shape) for count, *shape in own) for own in transformed]
    assert max(work) < 1.3 * np.mean(work)


def test_equal_shapes_go_in_batches(ranks):
    (transformed,) = run(ranks, case("EttL"))[3]
    assert sorted(count for count, *_ in transformed[:4]) == [2, 4, 4, 4]
