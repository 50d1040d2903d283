"""Planned speeds beside those that others have published for the same jobs on H100s.

Where a source does not say what it recomputes, the planner chooses.
"""

from parallel.planner.outlook import outlook
from pipeloom.settings.overrides import load_config
from training.job.resolve import plan_job

_COMMON = "cluster.gpu=H100 train.compile=true parallel.ep_imbalance=1 parallel.layout=auto"
_LLAMA_405B = """model=llama3_405b train.seq_len=8192 train.global_batch_size=2048 parallel.pp=16
    parallel.tp=8 parallel.sequence_parallel=true train.micro_batch_size=1
    parallel.search=[recompute]"""
# Each job's overrides, and its published tokens/s a GPU, or else its MFU.
JOBS = {
    "Llama 3 405B, 8,192 GPUs": (f"{_LLAMA_405B} cluster.gpus=8192", 0.43),
    "Llama 3 405B, 16,384 GPUs": (f"{_LLAMA_405B} cluster.gpus=16384", 0.41),
    "Llama 3 8B, 8 GPUs": (
        """model=llama3_8b cluster.gpus=8 parallel.shard=full parallel.recompute=selective
        train.seq_len=8192 train.micro_batch_size=1 train.global_batch_size=8""",
        6667,
    ),
    "Llama 3 70B, 64 GPUs": (
        """model=llama3_70b cluster.gpus=64 parallel.shard=full parallel.cp=2
        parallel.recompute=full train.seq_len=8192 train.micro_batch_size=1
        train.global_batch_size=128""",
        867,
    ),
    "Qwen3-30B-A3B, 8 GPUs": (
        """model=qwen3_30b_a3b cluster.gpus=8 parallel.shard=full parallel.ep=8
        parallel.search=[recompute] train.seq_len=4096 train.micro_batch_size=4
        train.global_batch_size=512""",
        12040,
    ),
    "DeepSeek-V3, 256 GPUs": (
        """model=deepseek_v3 cluster.gpus=256 parallel.shard=full parallel.pp=4 parallel.ep=64
        parallel.virtual_stages=8 parallel.search=[recompute] train.seq_len=4096
        train.micro_batch_size=1 train.global_batch_size=512""",
        1002,
    ),
}


def main():
    print("| Job | Published | Planned | Ratio | Recompute |\n|---|---|---|---|---|")
    for name, (overrides, published) in JOBS.items():
        job = plan_job(load_config(f"{_COMMON} {overrides}".split(), "plan"))
        run = outlook(job.setup, job.plan)
        planned = run.mfu if published < 1 else run.tokens_per_s / job.setup.world_size
        form = "{:.0%} MFU" if published < 1 else "{:,.0f} tokens/s a GPU"
        figures = " | ".join(map(form.format, (published, planned)))
        print(
            f"| {name} | {figures} | {planned / published:.2f} | {job.setup.recompute} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
