"""A rank's activations and pipeline transfers at each cp, at ten times the usual length.

GPipe holds every micro-batch at once, so what one more adds to the peak is what a forward keeps.
"""

import argparse
import tempfile

import torch.distributed as dist

from benchmarks.ranks import Ranks
from benchmarks.tensor_memory import MIB, tensor_memory
from benchmarks.trainer import Pipeloom, make_job

WORKLOAD = [
    *("model.num_layers=4", "parallel.layout=Ett|ttL", "parallel.schedule=gpipe"),
    *("train.seq_len=2560", "train.micro_batch_size=1"),
]
FEW, MANY = 2, 4


def _peak_and_sent(contender):
    sizes, send = [], dist.isend

    def counting(tensor, *arguments, **options):
        sizes.append(tensor.nbytes)
        return send(tensor, *arguments, **options)

    dist.isend = counting
    with tensor_memory(contender.trainer.engine.device) as memory:
        contender.step()
    return memory.peak_bytes, sum(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to +experiment=bench_cpu")
    overrides = parser.parse_args().overrides

    def first_rank(cp, count):
        sizes = [f"parallel.cp={cp}", f"train.global_batch_size={count}"]
        with tempfile.TemporaryDirectory() as folder:
            job = make_job([*WORKLOAD, *overrides, *sizes], folder)
            with Ranks(job.setup.world_size, job.setup.device, Pipeloom, job) as ranks:
                return ranks.ask(_peak_and_sent)[0]

    print("| `parallel.cp` | MiB kept for a micro-batch | MiB sent on for it |\n|---|---|---|")
    for cp in (1, 2, 4):
        pairs = zip(first_rank(cp, FEW), first_rank(cp, MANY), strict=True)
        kept, sent = ((high - low) / (MANY - FEW) / MIB for low, high in pairs)
        print(f"| {cp} | {kept:.1f} | {sent:.3f} |", flush=True)


if __name__ == "__main__":
    main()
