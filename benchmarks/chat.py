"""Chat fine-tuning of SmolLM2-135M-Instruct on two cores, whole and by LoRA, beside TRL.

All four train on the very same packed rows, so their first losses must agree.
"""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.peers.trl_trainer import SftTrainer
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import Pipeloom, make_job, peak_resident_bytes
from data.stream import TrainingStream

WORKLOAD = [
    *("train.seq_len=256", "train.global_batch_size=8", "train.micro_batch_size=1"),
    *("parallel.pp=2", "parallel.layout=auto", "parallel.schedule=auto", "train.eval_every=0"),
]
WAYS = {"whole": [], "LoRA": ["model.lora.rank=16"]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to +experiment=smollm2_chat")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_intermixed_args(arguments)
    steps = options.rounds + 1
    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        ranks = {}
        for way, settings in WAYS.items():
            overrides = [*WORKLOAD, *settings, f"train.steps={steps}", *options.overrides]
            job = make_job(overrides, folder, "smollm2_chat")
            print(f"{way}: Pipeloom runs {job.plan.layout} by {job.plan.schedule}")
            ours = Ranks(job.setup.world_size, "cpu", Pipeloom, job)
            ranks["Pipeloom", way] = alive.enter_context(ours)
            ranks["TRL", way] = alive.enter_context(Ranks(1, "cpu", SftTrainer, job, _batches(job)))
        times = alternate({name: own.step for name, own in ranks.items()}, options.rounds, warmup=1)
        peaks = {name: sum(own.ask(peak_resident_bytes)) for name, own in ranks.items()}

    print("\n| Run | Step | Peak GiB of its processes | First loss |\n|---|---|---|---|")
    firsts = [own.history[0].loss for own in ranks.values()]
    for name, loss in zip(ranks, firsts, strict=True):
        seconds = statistics.median(times[name])
        print(f"| {', '.join(name)} | {seconds:.2f} s | {peaks[name] / 2**30:.2f} | {loss:.5f} |")
    for way in WAYS:
        print(
            f"{way}, over TRL's tokens/s: {paired_ratio(times['TRL', way], times['Pipeloom', way])}"
        )
    lora, whole = times["Pipeloom", "LoRA"], times["Pipeloom", "whole"]
    print(f"A LoRA step's time over a whole one's: {paired_ratio(lora, whole)}")
    if differ := max(firsts) / min(firsts) > 1.0001:
        print("error: the first losses differ")
    return int(differ)


def _batches(job):
    train = job.config.train
    stream = TrainingStream(job.corpus, train.seq_len, train.global_batch_size, train.seed, 0, 1)
    batches = [stream.next() for _ in range(train.steps)]
    stream.close()
    return batches


if __name__ == "__main__":
    sys.exit(main())
