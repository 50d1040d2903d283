"""Muon by Moonlight's rule, so that AdamW's rate and decay carry over."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from conf.schema import OptimConfig
from model.parameters import Role
from parallel.optimizers.adamw import AdamW
from parallel.optimizers.optimizer import MatrixOptimizer, ParameterGroup, Update

if TYPE_CHECKING:
    from torch import Tensor

_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2  # about that of AdamW's updates


@dataclass(frozen=True)
class Muon(MatrixOptimizer):
    """All but the layers' matrices and the routers stay on AdamW."""

    matrix_roles = "matrix", "router"

    def state(self, role: Role) -> tuple[str, ...]:
        return ("momentum",) if role in self.matrix_roles else AdamW().state(role)

    def update_bytes(self, role: Role) -> int:
        return 80 if role in self.matrix_roles else super().update_bytes(role)  # it is not fused

    def update(self, group: ParameterGroup, update: Update, config: OptimConfig) -> None:
        import torch

        if not (momenta := group.state.get("momentum")):
            AdamW().update(group, update, config)
            return
        if update.grad_scale > 1:
            torch._foreach_div_(group.grads, update.grad_scale)
        torch._foreach_mul_(momenta, config.momentum)
        torch._foreach_add_(momenta, group.grads)
        torch._foreach_add_(group.grads, momenta, alpha=config.momentum)  # Nesterov's look ahead
        if group.weight_decay:
            torch._foreach_mul_(group.weights, 1 - update.lr * group.weight_decay)

    def transform(self, directions: Tensor) -> Tensor:
        """Newton-Schulz iterations, which move all singular values near 1."""
        import torch

        (rows, columns), (a, b, c) = directions.shape[1:], _COEFFICIENTS
        x = directions.mT if rows > columns else directions
        norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x = x.div_(norms.clamp_(min=1e-7))
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return (x.mT if rows > columns else x).mul_(_ADAMW_RMS * math.sqrt(max(rows, columns)))

    def flops(self, rows: int, columns: int) -> float:
        short, long = sorted((rows, columns))
        return _ITERATIONS * (4 * short**2 * long + 2 * short**3)
