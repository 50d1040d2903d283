"""Fused AdamW on a rank's flat shards."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from conf.schema import OptimConfig
from parallel.weights.shard import Shard
from training.rates import Rates


class Optimizer:
    def __init__(
        self,
        shards: list[Shard],
        config: OptimConfig,
        total_steps: int,
        no_decay: Collection[str] = (),
    ) -> None:
        """`no_decay` names the matrices without weight decay. Vectors never have any."""
        self.shards, self.config = shards, config
        self.steps = 0  # fewer than the run's, if some were skipped
        self.moments = {
            kind: [torch.zeros_like(shard.master) for shard in shards]
            for kind in ("exp_avg", "exp_avg_sq")
        }
        self.learning_rate = Rates(config, total_steps).at
        # Keyed by whether weight decay applies: each flat slice of weights, its gradient and
        # moments.
        self._runs: dict[bool, list[tuple[Tensor, ...]]] = defaultdict(list)
        for shard, *moments in zip(shards, *self.moments.values(), strict=True):
            flats = shard.master, shard.grad, *moments
            if not any(name in no_decay for name, _ in shard.boxes):
                self._runs[shard.spec.decays].append(flats)
                continue
            for pieces in zip(*map(shard.pieces, flats), strict=True):
                decays = shard.spec.decays and pieces[0].name not in no_decay
                self._runs[decays].append(tuple(piece.tensor for piece in pieces))

    def step(self, lr: float, grad_norm: float) -> None:
        """Clips by the global norm inside the fused kernel, which saves a pass."""
        config = self.config
        excess = (grad_norm + 1e-6) / config.clip_norm if config.clip_norm else 0.0
        for decays, runs in self._runs.items():
            masters, grads, averages, squares = map(list, zip(*runs, strict=True))
            adamw(
                masters,
                grads,
                averages,
                squares,
                [],
                list(masters[0].new_full((len(runs),), self.steps)),
                fused=True,
                grad_scale=masters[0].new_full((), excess) if excess > 1 else None,
                amsgrad=False,
                beta1=config.betas[0],
                beta2=config.betas[1],
                lr=lr,
                weight_decay=config.weight_decay if decays else 0.0,
                eps=config.eps,
                maximize=False,
            )
        self.steps += 1
