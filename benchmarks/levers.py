"""The activation bytes that recompute and offload save on a stage of eight layers, and their time.

GPipe holds every micro-batch at once, so what one more adds to the peak is what a forward keeps.
"""

import argparse
import tempfile
from contextlib import ExitStack

from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.tensor_memory import MIB, tensor_memory
from benchmarks.trainer import Pipeloom, make_job
from parallel.device import CopyStream

ONE_STAGE = ["parallel.pp=1", "parallel.layout=Et*8L", "parallel.schedule=gpipe"]
LEVERS = {
    "none": [],
    "`recompute=selective`": ["parallel.recompute=selective"],
    "`recompute=full`": ["parallel.recompute=full"],
    "`offload=true`": ["parallel.offload=true"],
    "`recompute=full`, `offload=true`": ["parallel.recompute=full", "parallel.offload=true"],
}
FEW, MANY = 3, 5  # with two, activations are needed again too soon to be offloaded


class _CountingStream(CopyStream):
    host_bytes = 0

    def host_buffer(self, like):
        self.host_bytes += like.nbytes
        return super().host_buffer(like)


def _peak_on_device(contender):
    """A CPU is its own host, so there the bytes that were moved to the host are taken off."""
    engine = contender.trainer.engine
    stream = _CountingStream(engine.device)
    if engine.setup.offload:
        engine.executor.copies = stream
    with tensor_memory(engine.device) as memory:
        contender.step()
    return memory.peak_bytes - stream.host_bytes * (engine.device.type == "cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to +experiment=bench_cpu")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        size = make_job([*ONE_STAGE, *options.overrides], folder).setup.micro_batch_size

        def start(lever, microbatches):
            batch = f"train.global_batch_size={size * microbatches}"
            job = make_job([*ONE_STAGE, *options.overrides, *LEVERS[lever], batch], folder)
            return Ranks(1, job.setup.device, Pipeloom, job)

        ranks, kept = {}, {}
        for lever in LEVERS:
            ranks[lever] = alive.enter_context(start(lever, FEW))
            with start(lever, MANY) as more:
                low, high = (each.ask(_peak_on_device)[0] for each in (ranks[lever], more))
            kept[lever] = (high - low) / (MANY - FEW)
        times = alternate({lever: ranks[lever].step for lever in LEVERS}, options.rounds)

    print("| Lever | MiB kept for a micro-batch | Saved | Step time |\n|---|---|---|---|")
    for lever, size in kept.items():
        ratio = paired_ratio(times[lever], times["none"])
        print(f"| {lever} | {size / MIB:.1f} | {1 - size / kept['none']:.0%} | {ratio} |")
    print("\nTarget: full recompute saves at least 70%.")


if __name__ == "__main__":
    main()
