"""How much of a slow link's cost `parallel.overlap_p2p` wins back, with interleaved 1F1B.

Two real nodes train in two network namespaces, on one core each. The link is throttled until one
transfer takes half of a stage's forward pass, and switched between slow and fast every few steps,
so that each slow step has a fast neighbour to be compared with. Needs root and iproute2.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.rounds import paired_ratio
from tests.system.hosts import TRAIN, read_metrics, two_hosts

MICRO_BATCH, SEQ_LEN = 2, 128
WARMUP = 2
BLOCK = 3  # steps on one link; the first is left out, because the link changes during it

ECHO = """
import socket
with socket.create_server(("node1", 5000)) as server:
    print("listening", flush=True)
    link, _ = server.accept()
    while link.recv({size}, socket.MSG_WAITALL):
        link.send(b".")
"""
SEND = """
import socket, statistics, time
link, times = socket.create_connection(("node1", 5000)), []
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
for _ in range(15):
    time.sleep(0.02)  # as between a pipeline's transfers, the throttle's bucket fills
    start = time.perf_counter()
    link.sendall(bytes({size}))
    link.recv(1)
    times.append(time.perf_counter() - start)
print(statistics.median(times))
"""


def set_link(hosts, bits_per_s):
    """Throttle both directions, or neither for None."""
    limited = ["tbf", "rate", f"{bits_per_s or 0:.0f}bit", "burst", "8kb", "limit", "16mb"]
    for host in hosts:
        host.call(
            "tc", "qdisc", "replace", "dev", "eth0", "root", *(limited if bits_per_s else ["pfifo"])
        )


def transfer_seconds(hosts, size):
    """Measured with plain TCP, apart from the trainer."""
    echo = hosts[1].start(sys.executable, "-c", ECHO.format(size=size))
    echo.wait_until(lambda: "listening" in echo.output)
    seconds = float(hosts[0].call(sys.executable, "-c", SEND.format(size=size)))
    echo.finish()
    return seconds


def find_rate(hosts, size, seconds):
    """The rate at which `size` bytes take about `seconds`, and the time that they then take."""
    rate = 8 * size / seconds
    set_link(hosts, rate)
    rate *= transfer_seconds(hosts, size) / seconds  # corrects for headers and the bucket
    set_link(hosts, rate)
    return rate, transfer_seconds(hosts, size)


def start_job(hosts, options, run_dir, *overrides):
    job = [
        "parallel.pp=2",
        "parallel.layout=Ett|tt|tt|ttL",
        "parallel.schedule=1f1b",
        f"model.hidden_size={options.hidden}",
        f"model.ffn_size={3 * options.hidden}",
        f"train.seq_len={SEQ_LEN}",
        f"train.micro_batch_size={MICRO_BATCH}",
        f"train.global_batch_size={MICRO_BATCH * options.microbatches}",
        "train.device=cpu",
        "train.eval_every=0",
        "wandb.mode=disabled",
        "launch.nnodes=2",
        "launch.rendezvous=node0:29500",
        f"run.dir={run_dir}",
        *overrides,
    ]
    cores = sorted(os.sched_getaffinity(0))
    return [
        host.start("taskset", "-c", core, *TRAIN, *job, f"launch.node_rank={number}")
        for number, (host, core) in enumerate(zip(hosts, (cores[0], cores[-1]), strict=True))
    ]


def forward_seconds(hosts, options, run_dir):
    """The median of a traced step's forward passes, on the fast link."""
    for job in start_job(hosts, options, run_dir, "train.steps=3", "train.trace_step=3"):
        job.finish()
    (trace,) = run_dir.glob("trace*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    return statistics.median(e["dur"] for e in events if e["name"].startswith("forward")) / 1e6


def step_seconds(hosts, options, run_dir, overlap, rate):
    """One job's mean step in each block: those on the fast link, and those on the slow one."""
    starts = range(WARMUP, WARMUP + 2 * options.pairs * BLOCK, BLOCK)
    overrides = f"train.steps={starts.stop}", f"parallel.overlap_p2p={overlap}"
    set_link(hosts, None)
    jobs = start_job(hosts, options, run_dir, *overrides)
    for number, start in enumerate(starts):
        jobs[0].wait_until(lambda start=start: len(read_metrics(run_dir)) >= start)
        set_link(hosts, rate if number % 2 else None)
        if len(read_metrics(run_dir)) > start:
            sys.exit("error: a step is over before the link has changed\nRaise --microbatches.")
    for job in jobs:
        job.finish()
    times = [row["step_time_s"] for row in read_metrics(run_dir)]
    means = [statistics.mean(times[start + 1 : start + BLOCK]) for start in starts]
    return means[::2], means[1::2]


def report(fast, slow):
    print(f"{'overlap_p2p':<13}{'fast link':>11}{'slow link':>11}{'cost':>10}   slow / fast")
    cost = {}
    for overlap in (False, True):
        pairs = zip(slow[overlap], fast[overlap], strict=True)
        cost[overlap] = statistics.median(after - before for after, before in pairs)
        medians = "".join(f"{statistics.median(times[overlap]):>9.3f} s" for times in (fast, slow))
        ratio = paired_ratio(slow[overlap], fast[overlap])
        print(f"{str(overlap).lower():<13}{medians}{cost[overlap]:>8.3f} s   {ratio}")
    if cost[False] <= 0:
        sys.exit("error: noise hides the slow link's cost\nRun again on a quiet machine.")
    # Each against its own fast link: what overlap gains there too is not counted as won back.
    print(f"\nOverlap wins back {1 - cost[True] / cost[False]:.0%} of the slow link's cost.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=256, help="width of the model")
    parser.add_argument("--microbatches", type=int, default=16, help="micro-batches a step")
    parser.add_argument("--pairs", type=int, default=4, help="fast and slow blocks in a job")
    parser.add_argument("--rounds", type=int, default=2, help="jobs with and without overlap")
    options = parser.parse_args()
    if os.geteuid() != 0 or not shutil.which("tc"):
        parser.error("making and throttling the link needs root, and ip and tc from iproute2")

    fast, slow = ({False: [], True: []} for _ in range(2))
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        forward = forward_seconds(hosts, options, Path(folder, "trace"))
        size = MICRO_BATCH * SEQ_LEN * options.hidden * 4
        rate, transfer = find_rate(hosts, size, forward / 2)
        print(f"A stage's forward takes {forward * 1e3:.1f} ms.")
        print(f"At {rate / 1e6:.0f} Mbit/s, {size // 1024} KiB take {transfer * 1e3:.1f} ms.\n")
        for number in range(options.rounds):
            for overlap in (True, False) if number % 2 else (False, True):
                run_dir = Path(folder, f"{number}-{overlap}")
                on_fast, on_slow = step_seconds(hosts, options, run_dir, overlap, rate)
                fast[overlap] += on_fast
                slow[overlap] += on_slow
    report(fast, slow)


if __name__ == "__main__":
    main()
