"""The part of a training step that the peers share: data, clipping and the optimizer."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from conf.schema import OptimConfig
from parallel.setup import Setup


@dataclass(frozen=True)
class Workload:
    """Pipeloom's settings, and a file with its first weights by name, its `tokens`
    [steps, samples, seq_len + 1] and its `learning_rates` [steps]."""

    setup: Setup
    optim: OptimConfig
    file: str
    balance_weight: float = 0.0

    def tensors(self):
        return load_file(self.file)


class Loop:
    """`pipeline(inputs, targets)` leaves the gradients and returns the losses on this rank.

    All ranks have the parameters in `copied`, and the first counts them in the norm.
    """

    def __init__(self, workload, device, modules, pipeline, copied=()):
        self.optim, self.device, self.pipeline = workload.optim, device, pipeline
        tensors = workload.tensors()
        rates = tensors["learning_rates"].tolist()
        self.batches = zip(tensors["tokens"], rates, strict=True)
        self.parameters = [parameter for module in modules for parameter in module.parameters()]
        uncounted = set(copied if dist.get_rank() else ())
        self.counted = [parameter for parameter in self.parameters if parameter not in uncounted]
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in self.parameters if p.dim() > 1]},
                {"params": [p for p in self.parameters if p.dim() == 1], "weight_decay": 0.0},
            ],
            betas=tuple(self.optim.betas),
            eps=self.optim.eps,
            weight_decay=self.optim.weight_decay,
            fused=True,
        )

    def step(self):
        tokens, rate = next(self.batches)
        tokens = tokens.to(self.device, non_blocking=True)
        losses = self.pipeline(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())

        gradients = [p.grad for p in self.counted if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        loss = torch.stack(losses).detach().mean() if losses else torch.zeros_like(norm)
        totals = torch.stack([loss, norm.square()])
        dist.all_reduce(totals)
        loss, norm = totals[0], totals[1].sqrt()
        if self.optim.clip_norm:
            limit = self.optim.clip_norm
            torch.nn.utils.clip_grads_with_norm_(self.parameters, limit, norm, foreach=True)

        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), norm.item()
