"""Fused AdamW on a rank's flat shards, with megatron-core's learning-rate schedule."""

import torch
from torch.optim.adamw import adamw

from conf.megatron import import_megatron
from conf.schema import OptimConfig
from parallel.weights.shard import Shard


class Optimizer:
    def __init__(self, shards: list[Shard], config: OptimConfig, total_steps: int) -> None:
        self.shards, self.config = shards, config
        self.steps = 0  # fewer than the run's, if some were skipped
        self.moments = {
            kind: [torch.zeros_like(shard.master) for shard in shards]
            for kind in ("exp_avg", "exp_avg_sq")
        }
        self.param_groups: list[dict[str, float]] = []  # the scheduler expects them
        warmup = config.warmup_steps or 0
        self._scheduler = import_megatron("optimizer_param_scheduler").OptimizerParamScheduler(
            self,
            init_lr=0.0,
            max_lr=config.lr,
            min_lr=config.min_lr,
            lr_warmup_steps=warmup,
            lr_decay_steps=max(total_steps, warmup + 1),
            lr_decay_style=config.decay_style,
            start_wd=config.weight_decay,
            end_wd=config.weight_decay,
            wd_incr_steps=total_steps,
            wd_incr_style="constant",
        )

    def learning_rate(self, step: int) -> float:
        self._scheduler.num_steps = step
        return float(self._scheduler.get_lr({}))

    def step(self, lr: float, grad_norm: float) -> None:
        """Clips by the global norm inside the fused kernel, which saves a pass."""
        config = self.config
        excess = (grad_norm + 1e-6) / config.clip_norm if config.clip_norm else 0.0
        for decays in {shard.spec.decays for shard in self.shards}:
            alike = [n for n, shard in enumerate(self.shards) if shard.spec.decays == decays]
            masters = [self.shards[n].master for n in alike]
            adamw(
                masters,
                [self.shards[n].grad for n in alike],
                [self.moments["exp_avg"][n] for n in alike],
                [self.moments["exp_avg_sq"][n] for n in alike],
                [],
                list(masters[0].new_full((len(alike),), self.steps)),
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
