"""Time to the first step, and how time and memory grow with ten times the work."""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.tensor_memory import MIB
from benchmarks.trainer import Pipeloom, make_job

TRAIN = Path(__file__).parent.parent / "train.py"
# Small, so that the runtime's own costs show beside the arithmetic.
SMALL = [
    "model.num_layers=4",
    "model.hidden_size=64",
    "model.ffn_size=192",
    "model.vocab_size=512",
    "train.seq_len=64",
    "parallel.layout=even",
    "parallel.schedule=1f1b",
]
TENFOLD = {
    "base": [],
    "micro-batches": ["train.global_batch_size=160"],
    "layers": ["model.num_layers=40"],
}
AUTO = ["parallel.layout=auto", "parallel.schedule=auto"]


def first_step(runs):
    seconds = [_seconds_to_first_step() for _ in range(runs)]
    print(
        f"Time to the end of llama_pp4's first step: {statistics.median(seconds):.1f} s"
        f" ({min(seconds):.1f}–{max(seconds):.1f}; target: 15 s or less)\n"
    )


def _seconds_to_first_step():
    """From the command's start to its first line of metrics, with no data prepared before."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["+experiment=llama_pp4", "train.exit_at_step=2", f"run.dir={folder}/run"]
        # Offline, as for a new user; and no run is sent to the account of one who is logged in.
        environment = {**os.environ, "PIPELOOM_CACHE": f"{folder}/cache", "WANDB_MODE": "offline"}
        metrics, start = Path(folder, "run/metrics.jsonl"), time.monotonic()
        command = [sys.executable, TRAIN, *arguments]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.05)
            seconds = time.monotonic() - start
        if process.returncode:
            raise SystemExit(process.returncode)
        return seconds


def larger_steps(rounds):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        ranks, planning = {}, {}
        for name, change in TENFOLD.items():
            job = make_job([*SMALL, *change, f"train.steps={rounds + 4}"], folder)
            start = time.perf_counter()
            make_job([*SMALL, *change, *AUTO], folder)
            planning[name] = time.perf_counter() - start
            ranks[name] = alive.enter_context(_start(job, watch_memory=True))
        turns = {name: ranks[name].step for name in ranks}
        alternate(turns, 0)
        peaks = {name: max(ranks[name].peak_bytes()) for name in ranks}
        times = alternate(turns, rounds)

    print("| Ten times the | Step time | Peak tensor MiB | Seconds to plan with auto |")
    print("|---|---|---|---|")
    for name in TENFOLD:
        ratio = paired_ratio(times[name], times["base"])
        print(f"| {name} | {ratio} | {peaks[name] / MIB:.2f} | {planning[name]:.2f} |")
    print("\nLinear growth is 10× or less. Micro-batches should add only their tokens' memory.\n")


def more_steps(steps, rounds):
    """The aged run takes turns with a young one, so that the machine's drift cancels."""
    with tempfile.TemporaryDirectory() as folder:
        job = make_job([*SMALL, f"train.steps={10 * steps + rounds}"], folder)
        with _start(job) as young, _start(job) as aged:
            alternate({"young": young.step, "aged": aged.step}, 0, warmup=steps)
            early = aged.ask(_holdings)
            alternate({"aged": aged.step}, 0, warmup=9 * steps)
            late = aged.ask(_holdings)
            times = alternate({"young": young.step, "aged": aged.step}, rounds, warmup=0)

    print(f"| On each rank | After {steps} steps | After {10 * steps} |\n|---|---|---|")
    for name in early[0]:
        cells = [", ".join(f"{rank[name]:,}" for rank in moment) for moment in (early, late)]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nLate step time over early: {paired_ratio(times['aged'], times['young'])}")


def _holdings(contender):
    gc.collect()
    objects, process = gc.get_objects(), psutil.Process()
    tensors = [item for item in objects if issubclass(type(item), torch.Tensor)]
    storages = {id(storage): storage for storage in map(torch.Tensor.untyped_storage, tensors)}
    return {
        "Tensor KiB": sum(storage.nbytes() for storage in storages.values()) // 1024,
        "Resident KiB": process.memory_info().rss // 1024,
        "Python objects": len(objects),
        "Threads": process.num_threads(),
        "Open files": process.num_fds(),
    }


def _start(job, watch_memory=False):
    return Ranks(job.setup.pp, job.setup.device, Pipeloom, job, watch_memory=watch_memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["start", "size", "steps"])
    parser.add_argument("--starts", type=int, default=3, help="runs of llama_pp4")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=30, help="compared with ten times as many")
    options = parser.parse_args()
    if options.only in (None, "start"):
        first_step(options.starts)
    if options.only in (None, "size"):
        larger_steps(options.rounds)
    if options.only in (None, "steps"):
        more_steps(options.steps, options.rounds)


if __name__ == "__main__":
    main()
