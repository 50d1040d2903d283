"""From a schedule's name to a checked program."""

from collections.abc import Callable, Sequence

from conf.errors import UserError
from parallel.schedule.checker import check
from parallel.schedule.costs import Costs, StageCost
from parallel.schedule.lowering import lower
from parallel.schedule.orders import Orders, folded_ranks, gpipe, looped_ranks, one_f_one_b
from parallel.schedule.program import Action, Op, Program
from parallel.schedule.zero_bubble import excess, placements, room_of_1f1b

SPLIT_SCHEDULES = ("zero_bubble", "zbv")
FIXED_ORDERS: dict[str, Callable[[int, int, int], Orders]] = {"1f1b": one_f_one_b, "gpipe": gpipe}
SCHEDULES = (*FIXED_ORDERS, *SPLIT_SCHEDULES)


def place_stages(schedule: str, num_stages: int, pp: int) -> tuple[int, ...]:
    """The pipeline rank of each stage."""
    if schedule not in SCHEDULES:
        raise UserError(
            f"parallel.schedule={schedule} is not a schedule\nChoose from {', '.join(SCHEDULES)}."
        )
    if num_stages < pp or num_stages % pp:
        raise UserError(
            f"parallel.layout has {num_stages} stages, which parallel.pp={pp} does not divide\n"
            "Add or remove a '|', or change parallel.pp."
        )
    return (folded_ranks if schedule == "zbv" else looped_ranks)(num_stages, pp)


def build_program(
    schedule: str,
    num_stages: int,
    pp: int,
    microbatches: int,
    overlap: bool = True,
    costs: Costs | None = None,
    room: Sequence[float] | None = None,
) -> Program:
    """A training step's program. Without `costs`, the stages count as equal.

    `room` is each rank's memory for activations, which only the split schedules adapt to. Without
    it they hold no more than the fullest rank of plain 1F1B.
    """
    stage_ranks = place_stages(schedule, num_stages, pp)
    costs = costs or [StageCost()] * num_stages
    if schedule in SPLIT_SCHEDULES:
        limits = room or room_of_1f1b(stage_ranks, costs)
        orders = min(
            placements(stage_ranks, microbatches, costs, limits),
            key=lambda placement: (excess(placement, limits), placement.length),
        ).orders
    else:
        orders = FIXED_ORDERS[schedule](num_stages, pp, microbatches)
    program = lower(orders, stage_ranks, microbatches, costs, overlap)
    check(program)
    return program


def forward_program(stage_ranks: Sequence[int], microbatches: int, overlap: bool = True) -> Program:
    """Forwards alone, for validation: a wave in which pp micro-batches at a time go round."""
    pp, num_stages = max(stage_ranks) + 1, len(stage_ranks)
    orders: Orders = [[] for _ in range(pp)]
    for _, stage, microbatch in sorted(
        (microbatch // pp * num_stages + microbatch % pp + stage, stage, microbatch)
        for stage in range(num_stages)
        for microbatch in range(microbatches)
    ):
        orders[stage_ranks[stage]].append(Action(Op.FORWARD, stage, microbatch))
    program = lower(orders, stage_ranks, microbatches, [StageCost()] * num_stages, overlap)
    check(program, forward_only=True)
    return program
