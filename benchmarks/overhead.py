"""What the executor costs an action, beside torch's pipeline runtime.

The stages do next to nothing, so a step's time is that of Python and of the transfers. On a GPU,
this is the time that the host has to stay ahead by.
"""

import argparse
import statistics

import torch

from benchmarks.emulated import Emulation, Pipeloom, Torch
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from parallel.planner.times import Passes
from parallel.schedule import build_program

PP = 2
# Our schedule, torch's, stages a rank, and computes for each micro-batch on a stage.
CASES = [
    ("gpipe", "GPipe", 1, 2),
    ("1f1b", "1F1B", 1, 2),
    ("1f1b", "Interleaved1F1B", 2, 2),
    ("zero_bubble", "InterleavedZeroBubble", 2, 3),
    ("zbv", "ZBVZeroBubble", 2, 3),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--microbatches", type=int, default=64)
    options = parser.parse_args()
    device, count = "cuda" if torch.cuda.device_count() >= PP else "cpu", options.microbatches

    print(f"Microseconds for a compute action and its transfers, on {PP} {device} ranks\n")
    print("| Schedule | Pipeloom | torch | Pipeloom over torch (target: 1× or less) |")
    print("|---|---|---|---|")
    for ours, theirs, per_rank, computes in CASES:
        program = build_program(ours, PP * per_rank, PP, count)
        emulation = Emulation(program, theirs, [Passes()] * PP * per_rank, tokens=1)
        with (
            Ranks(PP, device, Pipeloom, emulation) as pipeloom,
            Ranks(PP, device, Torch, emulation) as peer,
        ):
            times = alternate({"ours": pipeloom.step, "theirs": peer.step}, options.rounds)
        actions = count * per_rank * computes
        each = [f"{statistics.median(seconds) / actions * 1e6:.0f}" for seconds in times.values()]
        print(f"| {theirs} | {' | '.join(each)} | {paired_ratio(*times.values())} |", flush=True)


if __name__ == "__main__":
    main()
