"""A step of `bench_cpu` through `pipeloom.load`, beside one of the built-in loop."""

import argparse
import tempfile

import numpy as np

import pipeloom
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio, timed
from benchmarks.trainer import Pipeloom, make_job


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    rounds = parser.parse_args(arguments).rounds
    with tempfile.TemporaryDirectory() as folder:
        job = make_job([f"train.steps={rounds + 1}"], folder)
        train, vocabulary = job.config.train, job.setup.architecture.vocab_size
        ids = np.random.default_rng(0).integers(
            vocabulary, size=(train.global_batch_size, train.seq_len)
        )
        rows = [{"tokens": row, "weights": [1 / ids.size] * (len(row) - 1)} for row in ids.tolist()]
        settings = ["+experiment=bench_cpu", "parallel.dp=1", f"run.dir={folder}/own"]
        with pipeloom.load(settings) as trainer, Ranks(2, "cpu", Pipeloom, job) as built_in:

            def own_step():
                trainer.forward_backward(rows)
                trainer.optim_step()

            times = alternate({"own": timed(own_step), "built in": built_in.step}, rounds, warmup=1)
    print(f"A step's time over the built-in loop's: {paired_ratio(*times.values())}")


if __name__ == "__main__":
    main()
