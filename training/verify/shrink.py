"""Narrows a job until this machine can run it twice, in parallel and in one process."""

import math
from dataclasses import asdict, replace

from model.layout import even_layout
from parallel.planner import Plan, make_plan, model_flops
from parallel.setup import Setup
from training.job import machine

# A step of this size takes about half a minute, on two cores or on one GPU in fp32.
_MOST_FLOPS = {"cpu": 4e11, "gpu": 5e14}
_NARROWEST = {"hidden_size": 32, "head_dim": 4, "ffn_size": 32, "vocab_size": 256, "seq_len": 16}


def shrink(setup: Setup, plan: Plan, local_ranks: int) -> Setup:
    """Depth, heads, micro-batches and every split stay as they are."""
    while not _fits(setup, plan, local_ranks) and (narrower := _halved(setup)) != setup:
        setup = narrower
    return setup


def widths(setup: Setup) -> dict[str, int]:
    values = {**asdict(setup.architecture), "seq_len": setup.seq_len}
    return {name: values[name] for name in _NARROWEST}


def _halved(setup: Setup) -> Setup:
    multiples = {"head_dim": 2, "seq_len": setup.tp}
    halved = {}
    for name, width in widths(setup).items():
        wanted, step = max(width / 2, _NARROWEST[name], setup.tp), multiples.get(name, 1)
        halved[name] = min(width, math.ceil(wanted / step) * step)
    seq_len = halved.pop("seq_len")
    architecture = setup.architecture.from_dict({**asdict(setup.architecture), **halved})
    return replace(setup, architecture=architecture, seq_len=seq_len)


def _fits(setup: Setup, plan: Plan, local_ranks: int) -> bool:
    if model_flops(setup) > _MOST_FLOPS["cpu" if setup.device == "cpu" else "gpu"]:
        return False
    shape = setup.architecture
    alone = Setup(shape, setup.seq_len, setup.micro_batch_size, 1, device=setup.device)
    whole = make_plan(alone, even_layout(shape.num_layers, shape.mtp_layers, 1), "1f1b", None, None)
    rank_bytes = make_plan(setup, plan.layout, plan.schedule, None, None).peak_bytes
    if setup.device != "cpu":
        # The one process is on rank 0's GPU, beside each rank that shares it and their contexts.
        sharing = math.ceil(setup.ranks_per_gpu)
        needed = whole.peak_bytes + sharing * rank_bytes + (sharing - 1) * machine.GIB
        return needed <= machine.gpu_memory_bytes(setup.device) * 0.8
    return whole.peak_bytes + rank_bytes * local_ranks <= machine.host_memory_bytes() / 2
