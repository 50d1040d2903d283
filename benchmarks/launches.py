"""What a step asks of a GPU and costs its host, beside megatron-core, on the null runtime.

.venv-cuda/bin/python -m benchmarks.launches

Counts are for a layer of Llama 3 8B, and for one of Qwen3-30B-A3B with fewer experts. The host's
speed is on the reference workload's shape, where nothing but the host takes time.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers import megatron_core
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import LLAMA_3_8B_LAYER, Pipeloom, Unfilled, make_job, share_workload
from tools.null_cuda import build, log

ON_GPUS = ["train.device=cuda", "train.precision=bf16", "parallel.schedule=1f1b"]
SAME_LAYOUT = "parallel.layout=Ett|tt|tt|ttL"
WARMUP_STEPS = 3
EAGER = "train.compile=false"
QWEN3_MOE_LAYER = [
    *("model.family=qwen3_moe", "model.hidden_size=2048", "model.num_kv_heads=4"),
    *("model.head_dim=128", "model.moe.experts=16", "model.moe.top_k=4", "model.moe.ffn_size=768"),
    "train.seq_len=4096",
]


def _pipeloom(device, job):
    return Pipeloom(device, job, trainer=Unfilled)


def _megatron(device, job):
    workload = share_workload(job, tempfile.mkdtemp(dir=job.run_dir.parent), weights=False)
    return megatron_core.build(device, workload, job.plan.layout)


def _logging(device, folder, contender, *arguments):
    os.environ["NULL_CUDA_LOGS"] = folder
    # The rank ends by a kill, after which the compiler's named lock would be reported leaked.
    multiprocessing.set_start_method("fork", force=True)
    return contender(device, *arguments)


def _logged_step(contender):
    path = Path(os.environ["NULL_CUDA_LOGS"], f"{os.getpid()}.log")
    before = len(log.read(path))
    contender.step()
    return log.read(path)[before:]


def _start(contender, folder, overrides, logged=False):
    job = make_job([*ON_GPUS, SAME_LAYOUT, *overrides], folder)
    return Ranks(job.setup.pp, "cuda", *((_logging, folder) if logged else ()), contender, job)


def count(contender, folder, *overrides):
    """A layer's launches, and a step's host syncs on the rank that has most."""
    with _start(
        contender, folder, [*LLAMA_3_8B_LAYER, "train.global_batch_size=2", *overrides], logged=True
    ) as ranks:
        ranks.step()
        steps = ranks.ask(_logged_step)
    return log.launches_per_layer(steps[0]), max(len(log.of_kind(step, "sync")) for step in steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    if "NULL_CUDA_GPUS" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | build.environment(gpus=2))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        counts = {
            "Pipeloom": count(_pipeloom, folder),
            "Pipeloom, `train.compile=false`": count(_pipeloom, folder, EAGER),
            "megatron-core": count(_megatron, folder),
            "Pipeloom, with experts": count(_pipeloom, folder, *QWEN3_MOE_LAYER),
        }
        steps = [f"train.steps={rounds + WARMUP_STEPS}", EAGER]
        turns = {
            contender: alive.enter_context(_start(contender, folder, steps)).step
            for contender in (_pipeloom, _megatron)
        }
        times = alternate(turns, rounds, WARMUP_STEPS)

    print("| | A layer's launches, products and copies | A step's host syncs |\n|---|---|---|")
    for name, (launches, syncs) in counts.items():
        print(f"| {name} | {launches} | {syncs} |")
    ours, theirs = (f"{statistics.median(times[each]) * 1e3:.1f} ms" for each in turns)
    ratio = paired_ratio(times[_megatron], times[_pipeloom])
    print(f"\nThe host's step: {ours}, and megatron-core's {theirs}. Speed over that: {ratio}")


if __name__ == "__main__":
    main()
