"""What a plan means for a whole run."""

from typing import NamedTuple

from parallel.planner.estimate import Plan
from parallel.planner.flops import model_flops
from parallel.planner.hardware import hardware_of
from parallel.setup import Setup


class Outlook(NamedTuple):
    """Estimates for the training steps alone, without start-up, validation and checkpoints."""

    tokens_per_s: float
    mfu: float
    days: float | None  # these three: if the number of steps is known
    gpu_hours: float | None
    cost: float | None


def outlook(
    setup: Setup, plan: Plan, steps: int | None = None, price: float | None = None
) -> Outlook:
    """`price` is the cost of one GPU for an hour."""
    seconds, ranks = plan.step_seconds, setup.world_size
    mfu = model_flops(setup) / (seconds * ranks * hardware_of(setup).peak_flops)
    if steps is None:
        return Outlook(setup.step_tokens / seconds, mfu, None, None, None)
    hours = steps * seconds / 3600
    cost = None if price is None else price * hours * ranks
    return Outlook(setup.step_tokens / seconds, mfu, hours / 24, hours * ranks, cost)
