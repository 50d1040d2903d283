"""What the ranks, the planner and checkpoints ask of an optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from conf.schema import OptimConfig
from model.parameters import Role

if TYPE_CHECKING:
    from torch import Tensor


class ParameterGroup(NamedTuple):
    """Slices of a rank's fp32 master weights that decay alike and have the same kinds of state."""

    weights: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]
    weight_decay: float


class Update(NamedTuple):
    lr: float
    number: int  # of the updates before this one
    grad_scale: float  # what clipping divides the gradients by; at least 1


class Optimizer:
    """It works element by element, as a rank's slices begin and end anywhere."""

    def state(self, role: Role) -> tuple[str, ...]:
        """The fp32 tensors that it keeps beside each parameter, by their kinds in checkpoints.

        They have the parameter's shape, start at zero, and are sharded with its master weights.
        """
        raise NotImplementedError

    def update_bytes(self, role: Role) -> int:
        """The memory traffic of updating one element: its gradient is read, the rest rewritten."""
        return 4 + 8 * (1 + len(self.state(role)))

    def update(self, group: ParameterGroup, update: Update, config: OptimConfig) -> None:
        """Change the weights and the state in place, without waiting for the device."""
        raise NotImplementedError


class MatrixOptimizer(Optimizer):
    """For some roles, `update` only leaves a direction in `grads`.

    Each whole matrix of directions is then transformed, and lr times that is taken off its weights.
    """

    matrix_roles: tuple[Role, ...] = ()

    def transform(self, directions: Tensor) -> Tensor:
        """Of [matrices, rows, columns], in the run's precision."""
        raise NotImplementedError

    def flops(self, rows: int, columns: int) -> float:
        raise NotImplementedError
