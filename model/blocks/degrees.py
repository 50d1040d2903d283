"""Refusals of a degree of parallelism that a part cannot be split by."""

from conf.errors import UserError
from model.blocks.costs import Workload


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def check_divides(axis: str, degree: int, count: int, named: str) -> None:
    if count % degree:
        raise UserError(
            f"parallel.{axis}={degree} does not divide {named}\n"
            f"Set parallel.{axis} to one of {', '.join(map(str, divisors(count)))}."
        )


def check_heads_allow_cp(heads: int, work: Workload) -> None:
    own, named = heads // work.tp, f"model.num_heads={heads}"
    if work.tp > 1:
        named = f"the {own} head(s) that parallel.tp={work.tp} leaves a rank of {named}"
    check_divides("cp", work.cp, own, named)
