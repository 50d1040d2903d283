"""How much of a slow link's cost is won back by hiding collectives behind compute.

Two ranks have a core each, and a network namespace of their own. Its link is throttled until it
costs a set share of a step that does not hide them. Both set-ups take turns on the fast and the
slow link. It needs root, and iproute2.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import Pipeloom, make_job
from parallel import tensor
from parallel.mesh import all_gather


class LikeNccl(Pipeloom):
    """tp's gathers and scatters run in order, and a scatter sends each part to its owner alone.

    gloo would run two chunks at once, so that the first came late, and it reduce-scatters by an
    all-reduce of twice the bytes.
    """

    def __init__(self, device, job):
        stream = ThreadPoolExecutor(1)

        def queued(collective):
            def start(*tensors, group, async_op=False):
                result = stream.submit(collective, *tensors, group=group).result
                return SimpleNamespace(wait=result) if async_op else result()

            return start

        tensor.all_gather, tensor.reduce_scatter = queued(all_gather), queued(_reduce_scatter)
        super().__init__(device, job)


def _reduce_scatter(own, whole, group):
    dist.all_to_all_single(parts := torch.empty_like(whole), whole, group=group)
    torch.sum(parts.view(group.size(), *own.shape), 0, out=own)


class Case(NamedTuple):
    experiment: str
    workload: str
    plain: str
    hiding: str
    share: float  # of the plain step on the slow link
    contender: type = Pipeloom


_EXPERTS = """parallel.pp=1 parallel.dp=2 parallel.ep=2 parallel.layout=Et*4|t*4L
    train.global_batch_size=32"""
# Llama 3 8B's layers at a quarter of their width. In narrower ones, a core spends as long on
# copying the bytes as the link does on moving them, and no overlap hides that.
_TP = """parallel.pp=1 parallel.tp=2 parallel.layout=even parallel.schedule=1f1b model.num_layers=4
    model.hidden_size=1024 model.ffn_size=3584 model.num_kv_heads=2 model.vocab_size=2048
    train.micro_batch_size=4 train.global_batch_size=4"""
_SEQUENCE = f"{_TP} parallel.sequence_parallel=true"
_SCHEDULES = "parallel.schedule=zbv", "parallel.schedule=dualpipev"
_CHUNKS = "parallel.tp_chunks=1", "parallel.tp_chunks=4"
CASES = {
    "experts": Case("bench_moe", _EXPERTS, *_SCHEDULES, 1 / 3),
    "tp": Case("bench_cpu", _TP, *_CHUNKS, 1 / 4),
    "sequence": Case("bench_cpu", _SEQUENCE, *_CHUNKS, 1 / 4),
    "sequence-like-nccl": Case("bench_cpu", _SEQUENCE, *_CHUNKS, 1 / 4, LikeNccl),
}


def step(ranks, bits_per_s):
    """The rate is for both directions together. None is no limit."""
    limited = ["tbf", "rate", f"{bits_per_s or 0:.0f}bit", "burst", "128kb", "limit", "64mb"]
    queue = limited if bits_per_s else ["pfifo", "limit", "100000"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *queue], check=True)
    return ranks.step()


def find_rate(ranks, share):
    rate, fast = 1e9, min(step(ranks, None) for _ in range(3))
    for _ in range(3):
        rate *= max(step(ranks, rate) - fast, fast / 10) / (fast * share / (1 - share))
    return rate


def compare(case, overrides, rounds):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        ranks = {}
        for name in (case.plain, case.hiding):
            own = [*case.workload.split(), name, "train.steps=1000", *overrides]
            job = make_job(own, folder, case.experiment)
            ranks[name] = alive.enter_context(
                Ranks(job.setup.world_size, "cpu", case.contender, job)
            )
        rate = find_rate(ranks[case.plain], case.share)
        turns = {
            (name, link): partial(step, ranks[name], link)
            for name in ranks
            for link in (None, rate)
        }
        times = alternate(turns, rounds, warmup=1)

    print(f"| | Fast link | At {rate / 1e6:.0f} Mbit/s |\n|---|---|---|")
    for name in ranks:
        fast, slow = (statistics.median(times[name, link]) for link in (None, rate))
        print(f"| `{name}` | {fast:.2f} s | {slow:.2f} s |")
    slow = times[case.plain, rate]
    cost, gain = (
        [a - b for a, b in zip(slow, times[other], strict=True)]
        for other in ((case.plain, None), (case.hiding, rate))
    )
    print(f"\nThe slow link's share of a step with {case.plain}: {paired_ratio(cost, slow)}")
    print(f"Of that time, {case.hiding} wins back {paired_ratio(gain, cost)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("overrides", nargs="*", help="changes to the workload")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if os.geteuid() != 0 or not shutil.which("tc"):
        parser.error("making and throttling the link needs root, and ip and tc from iproute2")
    if not options.inside:
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv, "--inside"])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("--inside would throttle this machine's own link")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    compare(CASES[options.case], options.overrides, options.rounds)


if __name__ == "__main__":
    main()
