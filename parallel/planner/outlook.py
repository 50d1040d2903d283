"""The FLOPs that the model needs, and what a plan means for a whole run: its MFU, days and cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from model.assembled import Model, block_parameters, frozen_blocks
from model.blocks.part import Part
from model.layout import Block
from model.parameters import parameters_in
from parallel.planner.estimate import Plan
from parallel.planner.hardware import hardware_of
from parallel.setup import Setup

# What a real step may take, as shares of the planned time. docs/planning.md gives the grounds.
TIME_RANGE = 0.85, 1.4


def model_flops(setup: Setup, blocks: Sequence[Block] | None = None) -> float:
    """The FLOPs of one step over all ranks, for these blocks or else the whole model.

    Recompute and masked attention do not count.
    """
    if blocks is None:
        blocks = setup.architecture.whole_blocks
    passes: defaultdict[Part, float] = defaultdict(float)
    for block, count in zip(blocks, _passes(setup.architecture, blocks), strict=True):
        passes[setup.architecture.specs[block]] += count
    flops = sum(count * spec.flops(setup.seq_len) for spec, count in passes.items())
    return setup.step_tokens * flops


def _passes(model: Model, blocks: Sequence[Block]) -> Iterator[float]:
    """Each block's work in forward passes: its own, the input's gradient and the weights'."""
    if not model.tuning.frozen:
        yield from [3.0] * len(blocks)
        return
    frozen = frozen_blocks(model)
    for block in blocks:
        specs = block_parameters(model, block)
        trained = sum(spec.numel() for spec in specs if spec.spread.trains)
        held = sum(parameters_in(spec.numel(), spec.role) for spec in specs)
        yield 1 if block in frozen else 2 + trained / held


class Outlook(NamedTuple):
    """Estimates for the training steps alone, without start-up, validation and checkpoints."""

    tokens_per_s: float
    mfu: float
    tokens: int | None  # these four: if the number of steps is known
    days: float | None
    gpu_hours: float | None
    cost: float | None


def outlook(
    setup: Setup, plan: Plan, steps: int | None = None, price: float | None = None
) -> Outlook:
    """`price` is the cost of one GPU for an hour. A reference is taken to score every step."""
    seconds, ranks = plan.step_seconds, setup.world_size
    mfu = model_flops(setup) / (seconds * ranks * hardware_of(setup).peak_flops)
    if steps is None:
        return Outlook(setup.step_tokens / seconds, mfu, None, None, None, None)
    hours = steps * seconds / 3600
    if setup.objective.needs_reference:
        blocks = setup.architecture.whole_blocks
        hours *= 1 + 1 / fmean(_passes(setup.architecture, blocks))
    cost = None if price is None else price * hours * ranks
    tokens = steps * setup.step_tokens
    return Outlook(setup.step_tokens / seconds, mfu, tokens, hours / 24, hours * ranks, cost)
