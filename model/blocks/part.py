"""What every part of a model says about itself. Defaults add up the parts inside it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from model.blocks.costs import Effort, Footprint, Workload
from model.parameters import ParameterSpec
from support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from model.ops.context import Context


class Narrowest(NamedTuple):
    """How far `pipeloom verify` may halve a setting."""

    least: int
    multiple: int = 1


class Table(Protocol):
    """Values for each position, made once for all the layers that name an equal table."""

    def build(self, positions: Tensor) -> Tensor: ...
    def bytes(self, work: Workload) -> int: ...


@dataclass(frozen=True)
class Part:
    """A spec: plain values that can be compared. Only `build` and `run` may need torch."""

    def parts(self) -> dict[str, Part]:
        """The parts inside this one, by the names of their modules."""
        return {}

    def parameters(self, path: str) -> list[ParameterSpec]:
        inner = self.parts().items()
        return [spec for name, part in inner for spec in part.parameters(inside(path, name))]

    def flops(self, seq_len: int) -> float:
        """The FLOPs of one token's forward pass, over all ranks. This is what MFU counts."""
        return sum(part.flops(seq_len) for part in self.parts().values())

    def effort(self, work: Workload) -> Effort:
        return sum(
            (part.effort(work.within(name)) for name, part in self.parts().items()), Effort()
        )

    def footprint(self, work: Workload) -> Footprint:
        """The activation memory. Only whole blocks and sublayers need to implement this."""
        raise NotImplementedError

    def deferred_bytes(self, work: Workload) -> int:
        """The bytes that its deferred weight gradients hold."""
        return sum(part.deferred_bytes(work.within(name)) for name, part in self.parts().items())

    def check_degrees(self, work: Workload) -> None:
        """Raise a UserError if the degrees cannot split it. Inner parts are asked separately."""

    def shrinkable(self) -> dict[str, Narrowest]:
        """The `model.*` keys that make it smaller. Inner parts are asked separately."""
        return {}

    def tables(self) -> list[Table]:
        """The tables that it reads from a micro-batch. Inner parts are asked separately."""
        return []

    def build(self, context: Context) -> nn.Module:
        """A module without parameters; the stage attaches those that `parameters` lists."""
        from model.ops.part_module import PartModule

        inner = {name: part.build(context) for name, part in self.parts().items()}
        return PartModule(context, self.run, inner)

    def run(self, own: Any, *inputs: Any) -> Tensor:
        """The forward pass. `own` is the part's module, which has `context` and the submodules."""
        raise NotImplementedError

    def walk(self) -> Iterator[Part]:
        """Yield this part and all parts inside it."""
        yield self
        for part in self.parts().values():
            yield from part.walk()


def inside(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def check_divides(axis: str, degree: int, count: int, named: str) -> None:
    if count % degree:
        raise UserError(
            f"parallel.{axis}={degree} does not divide {named}\n"
            f"Set parallel.{axis} to one of {', '.join(map(str, divisors(count)))}."
        )
