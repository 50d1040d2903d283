"""An optimizer at work on one rank's flat shards."""

from collections.abc import Collection

import torch
from torch import Tensor

from conf.schema import OptimConfig
from model.assembled import select_parameters
from parallel.device import DTYPES
from parallel.optimizers.optimizer import MatrixOptimizer, Optimizer, ParameterGroup, Update
from parallel.setup import Setup
from parallel.weights.matrices import Peers, WholeMatrices
from parallel.weights.shard import Shard


class OptimizerState:
    def __init__(
        self,
        optimizer: Optimizer,
        shards: list[Shard],
        config: OptimConfig,
        no_decay: Collection[str] = (),
        matrices: WholeMatrices | None = None,
    ) -> None:
        """`no_decay` names the matrices without weight decay. Vectors never have any."""
        assert bool(matrices) == isinstance(optimizer, MatrixOptimizer)
        self._optimizer, self._config, self._matrices = optimizer, config, matrices
        self.steps = 0  # the updates begun; fewer than the run's steps, if some were skipped
        self.tensors: dict[str, list[tuple[Shard, Tensor]]] = {}  # by kind, laid out as the shard
        self._groups: dict[object, ParameterGroup] = {}
        for shard in shards:
            kinds = optimizer.state(shard.spec.role)
            state = [torch.zeros_like(shard.master) for _ in kinds]
            for kind, flat in zip(kinds, state, strict=True):
                self.tensors.setdefault(kind, []).append((shard, flat))
            flats = [shard.master, shard.grad, *state]
            if not any(name in no_decay for name, _ in shard.boxes):
                self._add(flats, kinds, shard.spec.decays)
                continue
            for pieces in zip(*map(shard.pieces, flats), strict=True):
                decays = shard.spec.decays and pieces[0].name not in no_decay
                self._add([piece.tensor for piece in pieces], kinds, decays)

    def step(self, lr: float, grad_norm: float) -> None:
        """Update the master weights from their gradients, clipped by the global norm."""
        clip_norm = self._config.clip_norm
        grad_scale = max((grad_norm + 1e-6) / clip_norm, 1.0) if clip_norm else 1.0
        update = Update(lr, self.steps, grad_scale)
        self.steps += 1
        for group in self._groups.values():
            self._optimizer.update(group, update, self._config)
        if self._matrices:
            self._matrices.step(lr)

    def _add(self, tensors: list[Tensor], kinds: tuple[str, ...], decays: bool) -> None:
        weight_decay = self._config.weight_decay if decays else 0.0
        empty = ParameterGroup([], [], {kind: [] for kind in kinds}, weight_decay)
        group = self._groups.setdefault((kinds, decays), empty)
        lists = group.weights, group.grads, *group.state.values()
        for own, tensor in zip(lists, tensors, strict=True):
            own.append(tensor)


def optimizer_state(
    setup: Setup,
    shards: list[Shard],
    config: OptimConfig,
    device: torch.device,
    peers: Peers | None = None,
) -> OptimizerState:
    """Without `peers`, the shards must hold whole matrices."""
    optimizer, model, matrices = setup.optimizer, setup.architecture, None
    if isinstance(optimizer, MatrixOptimizer):
        own = [shard for shard in shards if shard.spec.role in optimizer.matrix_roles]
        dtype = DTYPES[setup.precision]
        matrices = WholeMatrices(optimizer, own, model.all_parameters, dtype, device, peers)
    no_decay = select_parameters(model, config.no_decay, "optim.no_decay")
    return OptimizerState(optimizer, shards, config, no_decay, matrices)
