"""Planned parameters and peak memory against real ranks that train."""

import numpy as np
import pytest
import torch

from benchmarks.tensor_memory import tensor_memory
from conf.schema import OptimConfig
from data.samples import Samples
from parallel.engine import Engine
from parallel.planner import make_plan
from tests.parallel.harness import case
from training.optimizer import Optimizer

SHAPE = {"hidden_size": 64, "head_dim": 16, "ffn_size": 176, "vocab_size": 601}
TIED = {"tie_embeddings": True}


def sized(layout, schedule="1f1b", model=None, **settings):
    batch = {"seq_len": 48, "microbatches": 4}
    return case(layout, schedule, SHAPE | (model or {}), **batch | settings)


CASES = {
    "uneven": sized("Et*3|tL", pp=2),
    "long sequences": sized("Et|tL", pp=2, seq_len=200),
    "gpipe, blocking links": sized("Et|ttL", "gpipe", pp=2, overlap_p2p=False),
    "interleaved, tied, mtp": sized("E|t|t|t|m|m||L", model=TIED, pp=4),
    "zero_bubble, selective": sized("Ett|tL", "zero_bubble", pp=2, recompute="selective"),
    "zbv, tied, qwen3": sized("Et|t|tt|L", "zbv", TIED | {"family": "qwen3"}, pp=2),
    "zbv, full recompute": sized("Et|t|tt|L", "zbv", pp=2, recompute="full"),
    "full recompute, qwen2": sized("Ett|ttL", model={"family": "qwen2"}, pp=2, recompute="full"),
    "gemma3, layers that differ": sized(
        "Et|ttL", model={"family": "gemma3", "sliding_window": 16, "sliding_layers": [1, 2]}, pp=2
    ),
    "biases, a window": sized(
        "Et|tL",
        model={"attention_bias": True, "mlp_bias": True, "sliding_window": 100},
        pp=2,
        seq_len=200,
    ),
    "tp": sized("Ett|tL", pp=2, tp=2),
    "sequence parallel": sized("Ett|tmL", "zero_bubble", pp=2, tp=2, sequence_parallel=True),
    "sharded optimizer": sized("Ett|tL", pp=2, dp=2, shard="optimizer"),
    "fully sharded": sized("Ett|tL", pp=2, dp=2, shard="full"),
    "bf16": sized("Et|tL", pp=2, precision="bf16", microbatches=2),
    "offload": sized("Ett|tL", pp=2, offload=True),
    "one rank, documents": sized("EttL", mask_documents=True),
}


def train_and_measure(case, program):
    """This rank's parameters and peak bytes. The weights stay zero, which takes as much room."""
    with tensor_memory() as memory:
        engine = Engine(case.setup, case.layout, program, torch.device("cpu"), 0.1)
        optimizer = Optimizer(engine.weights.trained, OptimConfig(min_lr=0.0), total_steps=2)
        short = case.own_samples(engine)
        samples = Samples(short.tokens, short.documents // 8)  # longer documents
        result = engine.compute_gradients(samples if engine.needs_samples else None)
        optimizer.step(1e-3, result.grad_norm)
        engine.weights.publish()
    return sum(piece.tensor.numel() for piece in engine.weight_pieces()), memory.peak_bytes


@pytest.mark.parametrize("name", CASES)
def test_parameters_are_exact_and_peak_memory_is_within_a_tenth(ranks, name):
    case = CASES[name]
    setup = case.setup
    plan = make_plan(setup, case.layout, case.schedule, None, None)
    measured = np.array(ranks.run(setup.world_size, train_and_measure, case, plan.program))
    parameters, peaks = measured.T.reshape(2, setup.pp, setup.dp, setup.tp)

    of_one_copy = parameters[:, 0] if setup.shard == "none" else parameters.sum(1)
    assert list(plan.parameters) == of_one_copy.max(1).tolist()
    planned = [memory.peak for memory in plan.memory]
    assert planned == pytest.approx(peaks.max((1, 2)).tolist(), rel=0.1)
