"""peft's adapters on Qwen3-MoE's experts. A process takes all its samples at once, as peft adds the
adapters to the experts' weights in each pass."""

import torch
import torch.distributed as dist

from benchmarks.peers.compiled import mean_loss
from benchmarks.peers.loop import Loop
from benchmarks.peers.transformers_moe import load_model
from benchmarks.trainer import first_weights
from checkpoint.huggingface.peft_format import adapter_places, adapter_targets
from model.families.tensors import Naming


def build(device, job, workload):
    from peft import LoraConfig, get_peft_model

    shape, ranks = job.setup.architecture, dist.get_world_size()
    base = load_model(job, device, torch.float32)
    published = shape, shape.catalog.family(shape), Naming()
    targets = adapter_targets(*published)
    model = get_peft_model(
        base, LoraConfig(r=shape.lora.rank, lora_alpha=shape.lora.alpha, **targets)
    )
    factors = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    weights = first_weights(job, device)
    for name, place in adapter_places(*published).items():
        factors[place.tensor].detach()[list(place.rows), place.columns] = weights[name]

    def accumulate(inputs, targets):
        tokens, following = (x.chunk(ranks)[dist.get_rank()] for x in (inputs, targets))
        (loss := mean_loss(model(tokens).logits, following) / ranks).backward()
        for factor in factors.values() if ranks > 1 else ():
            dist.all_reduce(factor.grad)
        return [loss.detach()]

    trained = torch.nn.ParameterList(factors.values())
    return Loop(workload, device, [trained], accumulate, copied=list(trained))
