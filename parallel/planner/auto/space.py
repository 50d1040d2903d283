"""The set-ups that a search may choose among."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from model.blocks.costs import Workload
from model.blocks.part import divisors
from model.layout import Layout
from parallel.planner.plan import LayoutChoice, shapes_of
from parallel.planner.search import Shapes
from parallel.schedule.schedules import BUILT_IN, Schedule
from parallel.setup import Setup, check_degrees
from support.errors import UserError

DEGREES = ("pp", "dp", "cp", "tp", "ep")
SETTINGS = (*DEGREES, "sequence_parallel", "shard", "recompute", "micro_batch_size")

# Planning takes time and memory in proportion to a step's forward passes, over all stages. Programs
# over the first number are tried only if no shorter one fits, and those over the second never.
_LONG_PROGRAM, _LONGEST_PROGRAM = 35_000, 140_000


@dataclass(frozen=True)
class Space:
    """`base` supplies each setting that is not in `free`, and the `fsdp_units` for shard=full."""

    base: Setup
    free: frozenset[str]  # the names in SETTINGS that the search may vary
    ranks: int
    global_batch_size: int
    memory_limit: Callable[[Setup], int | None]
    layout: LayoutChoice = "auto"
    schedule: str = "auto"
    virtual_stages: int | None = None
    known: Sequence[Schedule] = BUILT_IN
    refusals: list[UserError] = field(default_factory=list)  # why set-ups were rejected
    _limits: dict[object, int | None] = field(default_factory=dict)
    _allowed: dict[Workload, bool] = field(default_factory=dict)

    def degrees(self) -> Iterator[dict[str, int]]:
        model = self.base.architecture
        experts = self.base.experts or 1
        blocks = model.num_layers + model.mtp_layers + 2
        stages = len(self.layout.stages) if isinstance(self.layout, Layout) else 0
        parts = divisors(self.ranks)
        depths = [pp for pp in self._options("pp", parts) if stages % pp == 0]
        if stages and self.virtual_stages:
            depths = [pp for pp in depths if pp * self.virtual_stages == stages]
        widths = [n for n in parts if model.num_heads % n == 0]
        for pp, cp, tp in product(depths, self._options("cp", widths), self._options("tp", widths)):
            dp, left_over = divmod(self.ranks, pp * cp * tp)
            if left_over or self.global_batch_size % dp or dp not in self._options("dp", [dp]):
                continue
            for ep in self._options("ep", divisors(math.gcd(experts, self.ranks // pp))):
                if self.ranks // pp % ep == 0 and (pp <= blocks or "pp" not in self.free):
                    yield {"pp": pp, "dp": dp, "cp": cp, "tp": tp, "ep": ep}

    def splits(self) -> Iterator[dict[str, Any]]:
        """The degrees, with each way to shard. `none` is never faster than `optimizer`."""
        for degrees in self.degrees():
            shards = ["optimizer", "full"] if degrees["dp"] * degrees["cp"] > 1 else ["none"]
            by_tokens = [True, False] if degrees["tp"] > 1 else [False]
            options = self._options("shard", shards), self._options("sequence_parallel", by_tokens)
            for shard, sequence_parallel in product(*options):
                yield {**degrees, "shard": shard, "sequence_parallel": sequence_parallel}

    def micro_batch_sizes(self, dp: int) -> list[int]:
        own = self.global_batch_size // dp
        return [size for size in self._options("micro_batch_size", divisors(own)) if not own % size]

    def recomputes(self) -> list[str]:
        return self._options("recompute", ["none", "selective", "full"])

    def setup(self, split: dict[str, Any], micro_batch_size: int, recompute: str) -> Setup | None:
        """The set-up with these choices, or None if it cannot run."""
        setup = replace(
            self.base,
            **split,
            micro_batch_size=micro_batch_size,
            microbatches=self.global_batch_size // (split["dp"] * micro_batch_size),
            recompute=recompute,
            fsdp_units=self.base.fsdp_units if split["shard"] == "full" else frozenset(),
        )
        return setup if self.allows(setup) and self._accepts(self.shapes, setup) else None

    def allows(self, setup: Setup) -> bool:
        """Whether the model can be split by this set-up's degrees."""
        if (work := setup.workload) not in self._allowed:
            self._allowed[work] = self._accepts(check_degrees, setup)
        return self._allowed[work]

    def shapes(self, setup: Setup) -> Shapes:
        """The shapes whose programs are not long, or else those with the fewest stages."""
        choices = self.layout, self.schedule, self.virtual_stages, self.known
        shapes = shapes_of(setup, *choices, most_passes=_LONGEST_PROGRAM)
        most = max(_LONG_PROGRAM // setup.microbatches, min(count for _, count in shapes))
        return [(schedule, count) for schedule, count in shapes if count <= most]

    def is_long(self, setup: Setup) -> bool:
        return self.shapes(setup)[0][1] * setup.microbatches > _LONG_PROGRAM

    def limit(self, setup: Setup) -> int | None:
        # FSDP's reserve, which a default limit leaves out, depends on these.
        key = setup.shard == "full", setup.cp, setup.tp, setup.ep, setup.pp
        if key not in self._limits:
            self._limits[key] = self.memory_limit(setup)
        return self._limits[key]

    def _accepts(self, check: Callable[[Setup], object], setup: Setup) -> bool:
        try:
            check(setup)
        except UserError as error:
            if not self.refusals:
                self.refusals.append(error)
            return False
        return True

    def _options(self, name: str, options: list[Any]) -> list[Any]:
        return options if name in self.free else [getattr(self.base, name)]
