"""megatron-core's GPTModel under its interleaved 1F1B schedule, with overlapped transfers.

It uses the layers that come with megatron-core, not Transformer Engine's, and torch's attention and
optimizer where Megatron-LM would use those of Transformer Engine.
"""

import contextlib
import functools
import warnings
from dataclasses import replace

import torch
from torch.nn import functional as F

from benchmarks.peers import megatron_moe
from benchmarks.peers.loop import Loop
from support.megatron import import_megatron


def build(device, workload, layout, ep=1, dispatcher="alltoall"):
    """A layout of one stage makes the workload's pipeline ranks data-parallel ones."""
    setup = workload.setup
    if len(layout.stages) == 1:
        setup = replace(setup, pp=1, dp=setup.pp, microbatches=setup.microbatches // setup.pp)
    virtual_stages = len(layout.stages) // setup.pp if setup.pp > 1 else None
    state = join(device, setup.pp, virtual_stages, ep)
    experts = megatron_moe.prepare(device, workload, ep, dispatcher)
    config = _config(setup, str(layout), virtual_stages, experts)
    rank, chunks = state.get_pipeline_model_parallel_rank(), []
    for virtual in range(virtual_stages) if virtual_stages else [None]:
        kinds = layout.stages[(virtual or 0) * setup.pp + rank]
        chunks.append(_model(setup, config, kinds, virtual).to(device))
        if "norm.weight" in (tensors := workload.tensors()):
            _load(chunks[-1], tensors, setup.architecture)
    schedule = import_megatron("pipeline_parallel").get_forward_backward_func()

    def pipeline(inputs, targets):
        size, part = setup.micro_batch_size, state.get_data_parallel_rank()
        inputs, targets = (each.chunk(setup.dp)[part] for each in (inputs, targets))
        batches = list(zip(inputs.split(size), targets.split(size), strict=True))
        losses = schedule(
            forward_step_func=_forward_step,
            data_iterator=[iter(batches) for _ in chunks],
            model=chunks,
            num_microbatches=setup.microbatches,
            seq_length=setup.seq_len,
            micro_batch_size=size,
        )
        if setup.dp > 1:
            _average(parameters, copied, setup.dp)
        return [loss / setup.dp for loss in losses]

    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    copied = [each for each in parameters if setup.dp > 1 and getattr(each, "allreduce", True)]
    return Loop(workload, device, chunks, pipeline, copied)


def join(device, pp, virtual_stages, ep=1):
    warnings.filterwarnings("ignore", module="megatron")  # about GPU extras that are not installed
    warnings.filterwarnings("ignore", category=FutureWarning)
    state = import_megatron("parallel_state")
    state.initialize_model_parallel(
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=virtual_stages,
        expert_model_parallel_size=ep,
    )
    if device.type == "cpu":
        _shim_cuda()
    else:
        import_megatron("tensor_parallel.random").model_parallel_cuda_manual_seed(0)
    return state


def pipeline_settings(pp, virtual_stages):
    return {
        "pipeline_dtype": torch.float32,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": virtual_stages,
        "deallocate_pipeline_outputs": True,
        "overlap_p2p_comm": bool(virtual_stages),
        "batch_p2p_comm": False,  # on two ranks, batched transfers give wrong gradients
        "batch_p2p_sync": False,
    }


def _average(parameters, copied, dp):
    """megatron-core's own data parallelism needs CUDA."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    for work in [torch.distributed.all_reduce(each.grad, async_op=True) for each in copied]:
        work.wait()
    torch._foreach_div_([parameter.grad for parameter in parameters], dp)


def _forward_step(batches, model):
    inputs, targets = next(batches)
    return model(inputs, None, None, labels=targets), _mean_loss


def _mean_loss(token_losses):
    loss = token_losses.float().mean()
    return loss, loss.detach().clone()  # the schedule divides the first in place


def _config(setup, layout, virtual_stages, experts):
    shape = setup.architecture
    return import_megatron("transformer.transformer_config").TransformerConfig(
        num_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        num_attention_heads=shape.num_heads,
        num_query_groups=shape.num_kv_heads,
        kv_channels=shape.head_dim,
        ffn_hidden_size=shape.ffn_size,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
        enable_autocast=setup.precision == "bf16",
        autocast_dtype=torch.bfloat16,
        pipeline_model_parallel_layout=layout if virtual_stages else None,
        **pipeline_settings(setup.pp, virtual_stages),
        **experts,
    )


def _model(setup, config, kinds, virtual):
    specs = import_megatron("models.gpt.gpt_layer_specs")
    layer = specs.get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm")
    layer.submodules.self_attention.submodules.core_attention = _Attention
    return import_megatron("models.gpt").GPTModel(
        config,
        layer,
        vocab_size=setup.architecture.vocab_size,
        max_sequence_length=setup.seq_len,
        pre_process="E" in kinds,
        post_process="L" in kinds,
        position_embedding_type="rope",
        rotary_base=setup.architecture.rope.theta,
        vp_stage=virtual,
    )


class _Attention(torch.nn.Module):
    """SDPA on Megatron's [sequence, batch, heads, head_dim]."""

    def __init__(self, **settings):
        super().__init__()

    def forward(self, query, key, value, mask, **settings):
        q, k, v = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return heads.permute(2, 0, 1, 3).flatten(2)


@torch.no_grad()
def _load(model, tensors, shape):
    weights = {}
    if model.pre_process:
        weights["embedding.word_embeddings"] = tensors["embedding.weight"]
    if model.post_process:
        weights["decoder.final_layernorm"] = tensors["norm.weight"]
        weights["output_layer"] = tensors["lm_head.weight"]
    for index, layer in enumerate(model.decoder.layers):
        for name, weight in _layer_weights(tensors, layer, shape).items():
            weights[f"decoder.layers.{index}.{name}"] = weight
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name.removesuffix(".weight")])


def _layer_weights(tensors, layer, shape):
    def weight(name):
        return tensors[f"layers.{layer.layer_number - 1}.{name}.weight"]

    def mlp(theirs, ours):
        gate, up, down = (weight(f"{ours}.{name}_proj") for name in ("gate", "up", "down"))
        return {f"{theirs}.linear_fc1": torch.cat([gate, up]), f"{theirs}.linear_fc2": down}

    feed_forward = {"mlp.router": weight("mlp.gate")} if shape.moe.experts else mlp("mlp", "mlp")
    for index, number in enumerate(getattr(layer.mlp, "local_expert_indices", ())):
        feed_forward |= mlp(f"mlp.experts.local_experts.{index}", f"mlp.experts.{number}")

    # Megatron keeps each group's query heads next to its key and value head.
    by_group = [weight(f"self_attn.{x}_proj").unflatten(0, (shape.num_kv_heads, -1)) for x in "qkv"]
    return {
        "input_layernorm": weight("input_layernorm"),
        "self_attention.linear_qkv": torch.cat(by_group, 1).flatten(0, 1),
        "self_attention.linear_proj": weight("self_attn.o_proj"),
        "pre_mlp_layernorm": weight("post_attention_layernorm"),
        **feed_forward,
    }


def _shim_cuda():
    """Megatron asks for CUDA in a few places. These processes run nothing else."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    rotary = import_megatron("models.common.embeddings.rotary_pos_embedding").RotaryEmbedding
    table = functools.cache(rotary.get_emb)
    rotary.forward = lambda self, length, **_: table(self, length)
    zeros = torch.zeros

    @functools.wraps(zeros)
    def zeros_on_cpu(*arguments, device=None, **options):
        return zeros(*arguments, device="cpu" if device == "cuda" else device, **options)

    torch.zeros = zeros_on_cpu
    tracker = import_megatron("tensor_parallel.random").get_cuda_rng_tracker()
    tracker.fork = lambda *name: contextlib.nullcontext()  # there is no dropout to seed
