"""Jobs that between them have every schedule and every kind of parallelism, and fit one GPU."""

STEPS = 3
# Few weights, so that saving is quick, and gigabytes of activations. The vocabulary is odd.
_COMMON = f"""
    model.hidden_size=512 model.num_heads=4 model.num_kv_heads=2 model.ffn_size=3584
    model.vocab_size=4099 parallel.layout=Ett|ttL parallel.dp=1 parallel.share_gpus=true
    train.device=cuda train.seq_len=2048 train.micro_batch_size=16 train.global_batch_size=64
    train.steps={STEPS} optim.lr=1e-3
"""
_OWN = {
    "1f1b": "parallel.pp=2 parallel.layout=Et|t|tm|L model.tie_embeddings=true",
    "gpipe-compiled": "parallel.pp=2 parallel.schedule=gpipe parallel.layout=Eta|fttL",
    "zero_bubble-sequence": "parallel.pp=2 parallel.schedule=zero_bubble parallel.tp=2 "
    "parallel.sequence_parallel=true parallel.recompute=selective",
    "zbv-offload-masks": "parallel.pp=2 parallel.layout=Et|t|t|tL parallel.schedule=zbv "
    "parallel.offload=true data.mask_documents=true",
    "frozen-offload": "parallel.pp=2 parallel.layout=Ett|t|t|L parallel.offload=true "
    "parallel.recompute=full model.freeze=[embedding,layers.0]",
    "sharded-optimizer": "parallel.dp=3 train.global_batch_size=96 model.family=qwen2",
    "fully-sharded": "parallel.dp=2 parallel.shard=full parallel.recompute=full model.family=qwen3",
    "sequence": "parallel.tp=2 parallel.sequence_parallel=true parallel.tp_chunks=4",
    "all-blocking": "parallel.pp=2 parallel.dp=2 parallel.tp=2 parallel.shard=none "
    "parallel.overlap_p2p=false model.tie_embeddings=true train.global_batch_size=128",
    "context": "parallel.pp=2 parallel.cp=2 parallel.schedule=zero_bubble data.mask_documents=true",
    "muon": "parallel.dp=2 parallel.tp=2 optim.kind=muon train.global_batch_size=128",
    "lora": "parallel.pp=2 model.lora.rank=16",
    "fp32-masks": "train.precision=fp32 data.mask_documents=true",
    "gemma3": "parallel.pp=2 model.family=gemma3 model.sliding_window=48 "
    "model.sliding_layers=[0,2] model.tie_embeddings=true model.options.final_logit_softcapping=30",
    "biases": "parallel.tp=2 model.attention_bias=true model.mlp_bias=true",
}
_EXPERTS = "model.moe.experts=8 model.moe.ffn_size=1024 model.moe.dense_layers=1"
_LATENT = f"""{_EXPERTS} model.family=deepseek_v3 model.num_kv_heads=4 parallel.ep_imbalance=1
    model.moe.shared_ffn_size=1024 model.moe.groups=4 model.moe.top_groups=2"""
_OWN |= {
    "experts": f"{_EXPERTS} model.family=qwen3_moe parallel.pp=2 parallel.schedule=zero_bubble",
    "experts-ep": f"{_LATENT} parallel.dp=2 parallel.ep=2 parallel.layout=Ett|tmL",
    "experts-ep-sharded": f"{_LATENT} parallel.dp=2 parallel.tp=2 parallel.ep=2 "
    "parallel.shard=full parallel.sequence_parallel=true parallel.recompute=full "
    "data.mask_documents=true",
    "experts-dualpipev": f"{_LATENT} parallel.dp=2 parallel.ep=2 parallel.schedule=dualpipev "
    "train.global_batch_size=128",
    "experts-fp8": f"{_EXPERTS} train.precision=fp8",
    "fp8-sequence": "parallel.tp=2 parallel.sequence_parallel=true parallel.tp_chunks=2 "
    "train.precision=fp8",
    "fp8": "parallel.pp=2 parallel.schedule=zero_bubble train.precision=fp8",
    "experts-lora": f"{_EXPERTS} model.family=qwen3_moe parallel.pp=2 model.lora.rank=16 "
    "model.lora.targets=[experts,self_attn]",
    "experts-fp32": f"{_EXPERTS} train.precision=fp32 parallel.recompute=full",
}
_OWN |= {
    # Deterministic, it takes the portable delta rule. test_delta_rule.py has the other.
    "hybrid": "parallel.pp=2 parallel.tp=2 model.family=qwen3_5 model.num_kv_heads=1 "
    "model.options.full_attention_interval=2 data.mask_documents=true train.deterministic=true",
    "experts-sinks": f"{_EXPERTS} model.family=gpt_oss model.sliding_window=48 parallel.pp=2 "
    "data.mask_documents=true",
    "experts-gemma4": f"{_EXPERTS} model.family=gemma4 model.sliding_window=48 parallel.pp=2 "
    "model.options.global_head_dim=512 model.options.attention_k_eq_v=true",
}
# These keep the default. Even with its kernels cached, a rank takes twice as long if it compiles.
_COMPILED = {"gpipe-compiled", "zbv-offload-masks", "experts", "experts-dualpipev", "experts-fp8"}
_COMPILED |= {"hybrid", "experts-sinks"}


def merged(*overrides):
    """A later override replaces an earlier."""
    return list({each.partition("=")[0]: each for each in overrides}.values())


JOBS = {
    name: merged(*f"{_COMMON} {own} {'' if name in _COMPILED else 'train.compile=false'}".split())
    for name, own in _OWN.items()
}


def short(name, *overrides):
    """The same with short samples, for the tests of values."""
    return merged(*JOBS[name], "train.seq_len=128", *overrides)


def tiny(name, *overrides):
    """The same for CPU ranks, with as many micro-batches, and about the least widths."""
    own = dict(each.split("=") for each in JOBS[name])
    sizes = {
        "train.global_batch_size": int(own["train.global_batch_size"]) // 8,
        "model.hidden_size": 32,
        "model.ffn_size": 48,
        "model.vocab_size": 259,
        "model.sliding_window": 5,
        "model.options.global_head_dim": 264,  # too wide for FlashAttention
        "model.moe.ffn_size": 16,
        "model.moe.shared_ffn_size": 16,
    }
    return merged(
        *JOBS[name],
        *(f"{key}={size}" for key, size in sizes.items() if key in own),
        *("train.device=cpu", "parallel.share_gpus=false", "model.init_std=0.05"),
        *("train.seq_len=16", "train.micro_batch_size=2", "model.head_dim=16", *overrides),
    )
