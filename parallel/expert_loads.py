"""Counts the tokens that each expert gets in a step, and updates the routers' biases from that."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from model.balance import moves_bias
from model.routing import Tally
from model.stage import Stage
from parallel.mesh import Mesh


class ExpertLoads:
    def __init__(self, stages: Iterable[Stage], mesh: Mesh, all_layers: int) -> None:
        self.routers = {name: each for stage in stages for name, each in stage.routers.items()}
        self._mesh, self._all_layers = mesh, all_layers
        self._loads = torch.empty(0)  # [routers, experts]

    def collect(self, tallies: list[Tally], dtype: torch.dtype) -> Tensor:
        """Return this rank's terms for the step's all-reduce.

        Their sums are the mean balance loss, then each pipeline rank's highest load.
        """
        mesh = self._mesh
        totals = torch.zeros(1 + mesh["pp"].size(), dtype=dtype, device=mesh.device)
        if not tallies:  # a rank without experts
            return totals
        by_name = [tally.loads() for tally in tallies]
        loads = [torch.stack([own[name] for name in self.routers]) for own in by_name]
        self._loads = sum(loads[1:], loads[0])
        for group in (mesh["tp"], mesh["dp_cp"]):
            if group.size() > 1:
                dist.all_reduce(self._loads, group=group)
        losses = [loss for tally in tallies for loss in tally.balance_losses()]
        totals[0] = torch.stack(losses).sum() / (self._all_layers * len(tallies))
        if mesh.is_first("dp", "cp", "tp"):
            totals[1 + mesh["pp"].rank()] = highest_load(self._loads.to(dtype))
        return totals

    def update_biases(self, rate: float) -> None:
        """Apply DeepSeek's bias update.

        It compares integers, so every layout takes the same step.
        """
        if rate and self.routers:
            loads = self._loads
            steps = (loads.sum(1, keepdim=True) - loads * loads.shape[1]).sign()
            for router, step in zip(self.routers.values(), steps, strict=True):
                if moves_bias(router.context.tuning, router.name):
                    router.e_score_correction_bias.add_(step, alpha=rate)


def highest_load(loads: Tensor) -> Tensor:
    """The highest expert load in [layers, experts], divided by the mean of its layer."""
    return (loads.amax(1) * loads.shape[1] / loads.sum(1).clamp(min=1)).amax()
