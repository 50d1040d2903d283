"""The plain Llama on one device, as one would write it: autocast, torch.compile and fused AdamW."""

import torch
from torch.nn import functional as F

from benchmarks.peers.llama import LlamaStage
from benchmarks.peers.loop import Loop
from benchmarks.trainer import first_weights


def build(device, job, workload):
    setup = workload.setup
    with device:
        model = LlamaStage(setup, job.plan.layout.blocks[0], fused=True)
    model.load(first_weights(job, device))
    # Layer by layer compiles once for all of them, and is what torchtitan does.
    for module in (*model.layers.values(), model.norm):
        module.compile(fullgraph=True)
    mean_loss = torch.compile(_mean_loss, fullgraph=True)

    def accumulate(inputs, targets):
        losses, size = [], setup.micro_batch_size
        for tokens, following in zip(inputs.split(size), targets.split(size), strict=True):
            loss = mean_loss(model(tokens), following)
            (loss / setup.microbatches).backward()
            losses.append(loss.detach())
        return losses

    return Loop(workload, device, [model], accumulate)


def _mean_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
