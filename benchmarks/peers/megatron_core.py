"""megatron-core's GPTModel under its interleaved 1F1B schedule, with overlapped transfers.

It uses the layers that come with megatron-core, not Transformer Engine's, and torch's attention and
optimizer where Megatron-LM would use those of Transformer Engine.
"""

import contextlib
import functools
import warnings

import torch
from torch.nn import functional as F

from benchmarks.peers.loop import Loop
from conf.megatron import import_megatron


def build(device, workload, layout):
    warnings.filterwarnings("ignore", module="megatron")  # about GPU extras that are not installed
    setup = workload.setup
    virtual_stages = len(layout.stages) // setup.pp
    state = import_megatron("parallel_state")
    state.initialize_model_parallel(
        pipeline_model_parallel_size=setup.pp, virtual_pipeline_model_parallel_size=virtual_stages
    )
    if device.type == "cpu":
        _shim_cuda()
    else:
        import_megatron("tensor_parallel.random").model_parallel_cuda_manual_seed(0)

    config = _config(setup, str(layout), virtual_stages)
    rank, chunks = state.get_pipeline_model_parallel_rank(), []
    for virtual in range(virtual_stages):
        kinds = layout.stages[virtual * setup.pp + rank]
        chunks.append(_model(setup, config, kinds, virtual).to(device))
        if "norm.weight" in (tensors := workload.tensors()):
            _load(chunks[-1], tensors, setup.architecture)
    schedule = import_megatron("pipeline_parallel").get_forward_backward_func()

    def pipeline(inputs, targets):
        size = setup.micro_batch_size
        batches = list(zip(inputs.split(size), targets.split(size), strict=True))
        return schedule(
            forward_step_func=_forward_step,
            data_iterator=[iter(batches) for _ in chunks],
            model=chunks,
            num_microbatches=setup.microbatches,
            seq_length=setup.seq_len,
            micro_batch_size=size,
        )

    return Loop(workload, device, chunks, pipeline)


def _forward_step(batches, model):
    inputs, targets = next(batches)
    return model(inputs, None, None, labels=targets), _mean_loss


def _mean_loss(token_losses):
    loss = token_losses.float().mean()
    return loss, loss.detach().clone()  # the schedule divides the first in place


def _config(setup, layout, virtual_stages):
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
        pipeline_dtype=torch.float32,
        pipeline_model_parallel_size=setup.pp,
        virtual_pipeline_model_parallel_size=virtual_stages,
        pipeline_model_parallel_layout=layout,
        deallocate_pipeline_outputs=True,
        overlap_p2p_comm=True,
        batch_p2p_comm=False,  # on two ranks, batched transfers give wrong gradients
        batch_p2p_sync=False,
    )


def _model(setup, config, kinds, virtual):
    specs = import_megatron("models.gpt.gpt_layer_specs")
    layer = specs.get_gpt_layer_local_spec(normalization="RMSNorm")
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
        for name, weight in _layer_weights(tensors, layer.layer_number - 1, shape).items():
            weights[f"decoder.layers.{index}.{name}"] = weight
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name.removesuffix(".weight")])


def _layer_weights(tensors, number, shape):
    def weight(name):
        return tensors[f"layers.{number}.{name}.weight"]

    # Megatron keeps each group's query heads next to its key and value head.
    by_group = [weight(f"self_attn.{x}_proj").unflatten(0, (shape.num_kv_heads, -1)) for x in "qkv"]
    return {
        "input_layernorm": weight("input_layernorm"),
        "self_attention.linear_qkv": torch.cat(by_group, 1).flatten(0, 1),
        "self_attention.linear_proj": weight("self_attn.o_proj"),
        "pre_mlp_layernorm": weight("post_attention_layernorm"),
        "mlp.linear_fc1": torch.cat([weight("mlp.gate_proj"), weight("mlp.up_proj")]),
        "mlp.linear_fc2": weight("mlp.down_proj"),
    }


def _shim_cuda():
    """Megatron asks for CUDA in three places. These processes run nothing else."""
    torch.cuda.current_device = lambda: "cpu"
    zeros = torch.zeros

    @functools.wraps(zeros)
    def zeros_on_cpu(*arguments, device=None, **options):
        return zeros(*arguments, device="cpu" if device == "cuda" else device, **options)

    torch.zeros = zeros_on_cpu
    tracker = import_megatron("tensor_parallel.random").get_cuda_rng_tracker()
    tracker.fork = lambda *name: contextlib.nullcontext()  # there is no dropout to seed
