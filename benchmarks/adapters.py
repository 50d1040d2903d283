"""A step with adapters on experts beside peft's, and a step on a 4-bit base beside plain LoRA's."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack

import torch

from benchmarks.peers import peft_experts
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.throughput import TOLERANCES, gap
from benchmarks.trainer import Pipeloom, make_job, share_workload

LORA, NF4 = ["model.lora.rank=16"], "model.quantize=nf4"
# Qwen3-30B-A3B's layers at a quarter of their width.
MIXTURE = [
    *("model.family=qwen3_moe", "model.hidden_size=512", "model.num_heads=8", "model.head_dim=128"),
    *(
        "model.num_kv_heads=1",
        "model.moe.experts=128",
        "model.moe.top_k=8",
        "model.moe.ffn_size=192",
    ),
    *("model.num_layers=4", "model.moe.balance_weight=0", "train.global_batch_size=8"),
    *("model.lora.targets=[experts,self_attn]", "model.lora.gate_up_rank=16", *LORA),
    *("parallel.pp=1", "parallel.dp=2", "train.micro_batch_size=4"),
]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to both workloads")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_intermixed_args(arguments)
    changes = [*options.overrides, f"train.steps={options.rounds + 1}"]
    with tempfile.TemporaryDirectory() as folder:
        print(f"torch {torch.__version__}")
        job = make_job([*MIXTURE, *changes], folder, "bench_moe")
        workload = share_workload(job, folder, False, "qwen3_moe", dp=2)
        peers = {f"peft, dp={dp}": (dp, peft_experts.build, job, workload) for dp in (1, 2)}
        ranks = compare({"Pipeloom": (2, Pipeloom, job), **peers}, options.rounds)
        gaps = [gap(ranks[name].history, ranks["Pipeloom"].history) for name in peers]
        plain, small = (make_job([*LORA, *more, *changes], folder) for more in ([], [NF4]))
        compare({"LoRA": (2, Pipeloom, plain), NF4: (2, Pipeloom, small)}, options.rounds)
    if differs := any(a > b for own in gaps for a, b in zip(own, TOLERANCES["fp32"], strict=True)):
        print(f"error: peft did not compute Pipeloom's loss and gradient norm: {gaps}")
    return int(differs)


def compare(contenders, rounds):
    with ExitStack() as alive:
        ranks = {
            name: alive.enter_context(Ranks(size, "cpu", *build))
            for name, (size, *build) in contenders.items()
        }
        times = alternate({name: each.step for name, each in ranks.items()}, rounds, warmup=1)
    first = next(iter(times))
    print(f"\n| Run | Step | Its time over {first}'s |\n|---|---|---|")
    for name, own in times.items():
        print(f"| {name} | {statistics.median(own):.2f} s | {paired_ratio(own, times[first])} |")
    return ranks


if __name__ == "__main__":
    sys.exit(main())
