"""Narrows a job until this machine can run it twice, in parallel and in one process."""

import math
from collections.abc import Sequence
from dataclasses import replace

from conf.values import flatten
from model.assembled import Model
from model.blocks.part import Narrowest
from model.layout import even_layout
from model.objectives.distill import Distill
from model.parameters import NF4_BLOCK
from parallel.planner import Plan, make_plan, model_flops
from parallel.schedule.schedules import Schedule
from parallel.setup import Setup
from training.job import machine

# A step of this size takes about half a minute, on two cores or on one GPU in fp32.
_MOST_FLOPS = {"cpu": 4e11, "gpu": 5e14}


def shrink(setup: Setup, plan: Plan, local_ranks: int, known: Sequence[Schedule]) -> Setup:
    """Depth, heads, micro-batches and every split stay as they are."""
    chunks = setup.workload.tp_chunks  # unless they are fixed, shorter rows get fewer
    while not _fits(setup, plan, local_ranks, known) and (narrower := _halved(setup)) != setup:
        setup = replace(narrower, tp_chunks=chunks)
    return setup


def widths(setup: Setup) -> dict[str, int]:
    """The sizes that can shrink: `seq_len`, and the others by their keys under `model`."""
    values = {**flatten(setup.architecture.to_dict()), "seq_len": setup.seq_len}
    return {name: values[name] for name in _limits(setup) if values.get(name)}


def _limits(setup: Setup) -> dict[str, Narrowest]:
    parts = setup.architecture.specs.parts
    limits = {name: limit for part in parts for name, limit in part.shrinkable().items()}
    return limits | {"seq_len": Narrowest(16, multiple=setup.cp * setup.tp)}


def _halved(setup: Setup) -> Setup:
    limits, halved = _limits(setup), {}
    for name, width in widths(setup).items():
        least, step = limits[name]
        if setup.architecture.quantize and name != "seq_len":
            step = math.lcm(step, NF4_BLOCK * setup.tp)
        halved[name] = min(width, math.ceil(max(width / 2, least, setup.tp) / step) * step)
    seq_len, values = halved.pop("seq_len"), setup.architecture.to_dict()
    for name, width in halved.items():
        group, _, key = name.rpartition(".")
        values |= {group: values[group] | {key: width}} if group else {key: width}
    architecture = Model.from_dict(values | {"catalog": setup.architecture.catalog})
    objective = setup.objective
    if isinstance(objective, Distill) and setup.of_teacher:
        teacher = replace(
            _halved(setup.of_teacher).architecture, vocab_size=architecture.vocab_size
        )
        objective = replace(objective, teacher=teacher)
    return replace(setup, architecture=architecture, seq_len=seq_len, objective=objective)


def _fits(setup: Setup, plan: Plan, local_ranks: int, known: Sequence[Schedule]) -> bool:
    if model_flops(setup) > _MOST_FLOPS["cpu" if setup.device == "cpu" else "gpu"]:
        return False
    shape = setup.architecture
    alone = Setup(
        shape,
        setup.seq_len,
        setup.micro_batch_size,
        1,
        device=setup.device,
        objective=setup.objective,
    )
    whole = make_plan(alone, even_layout(shape.num_layers, shape.mtp_layers, 1), "1f1b", None, None)
    rank_bytes = make_plan(setup, plan.layout, plan.schedule, None, None, known).peak_bytes
    if setup.device != "cpu":
        # The reference runs on rank 0's GPU, beside the ranks that share it and their contexts.
        sharing = math.ceil(setup.ranks_per_gpu)
        needed = whole.peak_bytes + sharing * rank_bytes + (sharing - 1) * machine.GIB
        return needed <= machine.gpu_memory_bytes(setup.device) * 0.8
    return whole.peak_bytes + rank_bytes * local_ranks <= machine.host_memory_bytes() / 2
