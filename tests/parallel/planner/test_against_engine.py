"""Planned parameters and peak memory against real ranks that train."""

import numpy as np
import pytest
import torch

from benchmarks.tensor_memory import tensor_memory
from conf.schema import LoraConfig, MoeShape, OptimConfig
from data.samples import Samples
from model.objectives.distill import Distill
from model.objectives.dpo import Dpo
from model.objectives.pairs import REFERENCE
from model.objectives.reward import Reward
from parallel.engine import Engine
from parallel.optimizers.muon import Muon
from parallel.planner import make_plan
from tests.marks import slow
from tests.one_process import tiny
from tests.parallel.harness import case

SHAPE = {"hidden_size": 64, "head_dim": 16, "ffn_size": 176, "vocab_size": 601}
TIED = {"tie_embeddings": True}
SHARED = {"family": "qwen2_moe", "moe": MoeShape(4, 2, 88, 100, dense_layers=1)}
LATENT = {"family": "deepseek_v3", "num_kv_heads": 4, "moe": MoeShape(4, 2, 48, 48, dense_layers=1)}
HYBRID = {"family": "qwen3_5", "options": {"full_attention_interval": 2}}
ROUTED = {"moe": MoeShape(4, 2, 88), "sliding_window": 16}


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
    "chunks": sized("EtttL", tp=2, sequence_parallel=True, tp_chunks=4),
    "cut layers": sized("Ea|fta|f|L", "zbv", pp=2),
    "cut layers, full recompute": sized("Eta|ftL", pp=2, recompute="full"),
    "sharded optimizer": sized("Ett|tL", pp=2, dp=2, shard="optimizer"),
    "fully sharded": sized("Ett|tL", pp=2, dp=2, shard="full"),
    "bf16": sized("Et|tL", pp=2, precision="bf16", microbatches=2),
    "offload": sized("Ett|tL", pp=2, offload=True),
    "experts": sized("Ett|tL", model={"moe": MoeShape(8, 2, 88)}, pp=2),
    "experts, ep": sized("Ett|tL", "zero_bubble", SHARED, pp=2, dp=2, ep=2, shard="optimizer"),
    "experts, tp": sized("EtttL", model=SHARED, tp=2, ep=2),
    "latent, mtp": sized("Ett|tmL", model=LATENT, pp=2),
    "latent, full recompute": sized("EttL", model=LATENT, dp=2, ep=2, recompute="full"),
    "latent, fully sharded": sized("EttL", model=LATENT, dp=4, ep=2, shard="full"),
    "fp8": sized("Ett|tL", pp=2, precision="fp8", microbatches=2),
    "cp": sized("Ett|tL", pp=2, cp=2, seq_len=200),
    "cp, repeated keys": sized("EttL", cp=4, seq_len=400, shard="optimizer", recompute="selective"),
    "cp, latent": sized("EtttL", model=LATENT, cp=2, ep=2, seq_len=200),
    "lora": sized("Ett|tL", "zero_bubble", {"lora": LoraConfig(4)}, pp=2),
    "lora on two matrices": sized("EtttL", model={"lora": LoraConfig(4, 8, ["q_proj", "v_proj"])}),
    "frozen start": sized("Et|ttL", model={"freeze": ["embedding", "layers.[01]"]}, pp=2),
    "hybrid": sized("Ett|ttL", model=HYBRID, pp=2, seq_len=100),
    "hybrid, tp, cp": sized("EttL", "zero_bubble", HYBRID, tp=2, cp=2, seq_len=600),
    "sinks": sized("Ett|tL", model={"family": "gpt_oss", **ROUTED}, pp=2, seq_len=100),
    "gemma4": sized("Ett|tL", model={"family": "gemma4", **ROUTED}, pp=2),
    "tp beyond the key heads": sized("EttL", tp=4),
    "one rank, documents": sized("EttL", mask_documents=True),
}
NF4 = {"lora": LoraConfig(4), "quantize": "nf4", "ffn_size": 192}
PAIRS = {"pp": 2, "mask_documents": True}
TEACHER = tiny(**SHAPE | {"hidden_size": 96}, num_layers=4, freeze=["*"])
METHODS = {
    "muon": sized("Ett|tL", pp=2, optimizer=Muon()),
    "muon, sharded": sized("EtttL", dp=2, tp=2, shard="optimizer", optimizer=Muon()),
    # The plan always leaves room for unpacking a band, which in so small a model needs long rows.
    "nf4": sized("Ett|tL", model=NF4, pp=2, seq_len=200),
    "lora on experts": sized(
        "Ett|tL", model={"moe": MoeShape(8, 2, 88), "lora": LoraConfig(4, 8, ["experts"])}, pp=2
    ),
    "dpo": sized("Ett|tL", objective=Dpo(), **PAIRS),
    "reward": sized("Ett|tL", model={"head": Reward().head}, objective=Reward(), **PAIRS),
    "distill": sized("Ett|tL", pp=2, objective=Distill(0.0, 0.0, 2.0, 0.5, TEACHER, 601)),
}


def draw_small(engine):
    """So that the routers spread the tokens. In place: the seeded init has large temporaries."""
    for piece in engine.weight_pieces():
        piece.tensor.normal_(std=0.1 * (piece.tensor.dim() - 1)).add_(
            piece.name.endswith("norm.weight")
        )
    engine.weights.all_gather()


def train_and_measure(case, program):
    """This rank's parameters and peak bytes. It counts its shards once for each part."""
    with tensor_memory() as memory:
        engine = Engine(case.setup, case.layout, program, torch.device("cpu"))
        if case.setup.ep > 1:  # else the weights may stay zero, which takes as much room
            draw_small(engine)
        optimizer = engine.new_optimizer(OptimConfig(lr=1e-3, min_lr=0.0))
        short = case.own_samples(engine)
        samples = Samples(short.tokens, short.documents // 8)  # longer documents
        if isinstance(objective := case.setup.objective, Dpo | Reward):
            halves = np.broadcast_to(np.arange(49, dtype=np.int32) // 25, short.tokens.shape)
            scored, fields = np.diff(halves, prepend=-1) == 0, np.zeros_like(halves[:, 1:], "f")
            samples = Samples(short.tokens, halves.copy(), scored, {REFERENCE: fields})
        engine.forward_backward(samples, objective, last=True)
        engine.optim_step(optimizer, 1e-3)
        engine.weights.wait_for_all_gather()
    held = 0
    for shard in engine.weights.shards:
        spread = shard.spec.spread
        is_split = case.setup.shard != "none" and not spread.buffer
        parts = case.setup.degrees[spread.data_axis] if is_split else 1
        count = sum(piece.tensor.numel() for piece in shard.pieces(shard.master))
        held += parts * (count if shard.master.is_floating_point() else count // 9 * 64)  # NF4
    return held, memory.peak_bytes


QUICK = {"uneven", "interleaved, tied, mtp", "zbv, full recompute", "chunks", "cut layers", "bf16"}
QUICK |= {"fully sharded", "offload", "experts, ep", "latent, mtp", "cp", "lora", "hybrid"}


@pytest.mark.parametrize("name", [slow(name, unless=name in QUICK) for name in CASES | METHODS])
def test_parameters_are_exact_and_peak_memory_is_within_a_tenth(ranks, name):
    case = (CASES | METHODS)[name]
    setup = case.setup
    plan = make_plan(setup, case.layout, case.schedule, None, None)
    measured = np.array(ranks.run(setup.world_size, train_and_measure, case, plan.program))
    parameters, peaks = measured.T.reshape(2, setup.pp, setup.dp * setup.cp, setup.tp)

    assert list(plan.parameters) == parameters.mean(1).max(1).tolist()
    planned = [memory.peak for memory in plan.memory]
    assert planned == pytest.approx(peaks.max((1, 2)).tolist(), rel=0.1)
