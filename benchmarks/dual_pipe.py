"""How much of a slow all-to-all `dualpipev` wins back, beside `zbv`.

Two ranks share the experts of +experiment=bench_moe, on a core each. They have a network namespace
of their own, whose link is throttled until the all-to-all takes a third of a step by `zbv`. Both
schedules take turns on the fast and the slow link. It needs root, and iproute2.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import Pipeloom, make_job

WORKLOAD = ["parallel.pp=1", "parallel.dp=2", "parallel.ep=2", "parallel.layout=Et*4|t*4L"]
WORKLOAD += ["train.global_batch_size=32"]  # eight micro-batches, as in the other benchmarks
SCHEDULES = ("zbv", "dualpipev")


def step(ranks, bits_per_s):
    """The rate is for both directions together. None is no limit."""
    limited = ["tbf", "rate", f"{bits_per_s or 0:.0f}bit", "burst", "16kb", "limit", "64mb"]
    queue = limited if bits_per_s else ["pfifo", "limit", "100000"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *queue], check=True)
    return ranks.step()


def find_rate(ranks):
    rate, fast = 1e9, min(step(ranks, None) for _ in range(3))
    for _ in range(3):
        rate *= max(step(ranks, rate) - fast, fast / 10) / (fast / 2)
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to +experiment=bench_moe")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if os.geteuid() != 0 or not shutil.which("tc"):
        parser.error("making and throttling the link needs root, and ip and tc from iproute2")
    if not options.inside:
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv, "--inside"])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("--inside would throttle this machine's own link")
    subprocess.run(["ip", "link", "set", "lo", "mtu", "9000", "up"], check=True)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        ranks = {}
        for name in SCHEDULES:
            own = [f"parallel.schedule={name}", "train.steps=1000", *options.overrides]
            job = make_job([*WORKLOAD, *own], folder, "bench_moe")
            ranks[name] = alive.enter_context(Ranks(job.setup.world_size, "cpu", Pipeloom, job))
        rate = find_rate(ranks["zbv"])
        turns = {
            (name, link): partial(step, ranks[name], link)
            for name in ranks
            for link in (None, rate)
        }
        times = alternate(turns, options.rounds, warmup=1)

    print(f"| Schedule | Fast link | At {rate / 1e6:.0f} Mbit/s |\n|---|---|---|")
    for name in SCHEDULES:
        fast, slow = (statistics.median(times[name, link]) for link in (None, rate))
        print(f"| `{name}` | {fast:.2f} s | {slow:.2f} s |")
    cost = [slow - fast for slow, fast in zip(times["zbv", rate], times["zbv", None], strict=True)]
    gain = [a - b for a, b in zip(times["zbv", rate], times["dualpipev", rate], strict=True)]
    print(f"\nThe slow link's share of zbv's step: {paired_ratio(cost, times['zbv', rate])}")
    print(f"Of that time, dualpipev wins back {paired_ratio(gain, cost)}")


if __name__ == "__main__":
    main()
