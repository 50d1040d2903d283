"""Tokens a second and MFU on one GPU, beside the same model in plain compiled torch.

The model has Llama 3 8B's shape and 8 of its layers. One GPU does not hold both contenders, so each
turn starts one afresh, from the same weights and on the same samples.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from functools import partial

import torch

from benchmarks.peers import compiled
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import LLAMA_3_8B_LAYER, Pipeloom, make_job, share_workload
from conf.errors import UserError
from parallel.device import peak_tflops
from parallel.planner import model_flops

WARMUP_STEPS, TIMED_STEPS = 1, 3
WORKLOAD = [
    *LLAMA_3_8B_LAYER,
    *("model.num_layers=8", "model.vocab_size=128256", "train.global_batch_size=8"),
    *("parallel.pp=1", "parallel.layout=even", "parallel.schedule=1f1b", "train.compile=true"),
    *("train.device=cuda", "train.precision=bf16", f"train.steps={WARMUP_STEPS + TIMED_STEPS}"),
]
OURS, PEER = "Pipeloom", "plain torch, compiled"
TARGET_MFU, TARGET_RATIO = 0.5, 1.1  # on an H100


def _with_nameless_locks(device, build, *arguments):
    """The rank ends by a kill, after which a library's named lock would be reported leaked."""
    multiprocessing.set_start_method("fork", force=True)
    return build(device, *arguments)


def _turn(build, *arguments):
    """A step's median seconds, the first step's loss, and the peak bytes."""
    with Ranks(1, "cuda", _with_nameless_locks, build, *arguments, watch_memory=True) as ranks:
        times = [ranks.step() for _ in range(WARMUP_STEPS + TIMED_STEPS)]
        return statistics.median(times[WARMUP_STEPS:]), ranks.history[0].loss, *ranks.peak_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to the workload")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        job = make_job([*WORKLOAD, *options.overrides], folder)
        workload = share_workload(job, folder, weights=False)
        turns = {
            OURS: partial(_turn, Pipeloom, job),
            PEER: partial(_turn, compiled.build, job, workload),
        }
        results = alternate(turns, options.rounds, warmup=0)
    times, losses, peaks = (
        {name: [turn[column] for turn in own] for name, own in results.items()}
        for column in range(3)
    )

    setup, gpu = job.setup, torch.device("cuda", 0)
    print(
        f"{torch.cuda.get_device_name(gpu)}, torch {torch.__version__}, {options.rounds} rounds\n"
    )
    if "NULL_CUDA_GPUS" in os.environ:
        print("| | Peak GiB |\n|---|---|")
        print(*(f"| {name} | {max(peaks[name]) / 2**30:.1f} |" for name in peaks), sep="\n")
        print("\nBoth ran. The null runtime has no speed to report.")
        return 0
    tokens = setup.microbatches * setup.micro_batch_size * setup.seq_len
    peak_flops = (setup.device_tflops or peak_tflops(gpu, setup.precision) or math.nan) * 1e12
    print("| | Tokens/s | MFU | Peak GiB | First loss |\n|---|---|---|---|---|")
    for name in results:
        seconds = statistics.median(times[name])
        speed = f"{tokens / seconds:,.0f} | {model_flops(setup) / seconds / peak_flops:.1%}"
        print(f"| {name} | {speed} | {max(peaks[name]) / 2**30:.1f} | {losses[name][0]:.4f} |")
    print(f"\nPipeloom's tokens/s over the peer's: {paired_ratio(times[PEER], times[OURS])}")
    print(f"The targets on an H100 are {TARGET_MFU:.0%} MFU and {TARGET_RATIO}×.")
    if not math.isclose(losses[OURS][0], losses[PEER][0], rel_tol=2e-3):
        print("\nerror: the two did not compute the same loss")
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
