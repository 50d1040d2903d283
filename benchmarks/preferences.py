"""DPO of SmolLM2-135M-Instruct on two cores beside TRL, each with its reference's pass."""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.peers.trl_trainer import DpoTrainer
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import Pipeloom, make_job, peak_resident_bytes
from training.reference import complete_reference

PAIRS = Path(__file__).parents[1] / "data/shipped/short_replies.jsonl"
WORKLOAD = [
    *("parallel.pp=2", "parallel.layout=auto", "parallel.schedule=auto", "train.epochs=null"),
    *("data.validation_fraction=0", "train.eval_every=0"),
]


class ScoresFirst(Pipeloom):
    """A run scores its pairs once, at its start. Here each step does, as if they were new."""

    def step(self):
        own = self.trainer
        complete_reference(None, own.job, own.rank, own.engine, [next(own.coming_steps())])
        return super().step()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to +experiment=smollm2_dpo")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=8, help="in a step")
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 8], help="TRL's micro-batch")
    options = parser.parse_intermixed_args(arguments)
    lines = PAIRS.read_text().splitlines()[: options.pairs]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as alive:
        (file := Path(folder, "pairs.jsonl")).write_text("\n".join(lines))
        settings = [*WORKLOAD, f"data.sources=[{file}]", f"train.steps={options.rounds + 1}"]
        settings += options.overrides
        rows = make_job(settings, folder, "smollm2_dpo").corpus.training[0].packing.rows
        job = make_job([*settings, f"train.global_batch_size={rows}"], folder, "smollm2_dpo")
        print(f"torch {torch.__version__}; {rows} rows, {job.plan.layout} by {job.plan.schedule}")
        contenders = {"Pipeloom": (job.setup.world_size, ScoresFirst, job)} | {
            f"TRL, {count} at once": (1, DpoTrainer, job, list(map(_as_messages, lines)), count)
            for count in options.at_once
        }
        ranks = {
            name: alive.enter_context(Ranks(size, "cpu", *build))
            for name, (size, *build) in contenders.items()
        }
        times = alternate({name: own.step for name, own in ranks.items()}, options.rounds, warmup=1)
        peaks = {name: sum(own.ask(peak_resident_bytes)) for name, own in ranks.items()}

    print(
        "\n| Run | Step | Over Pipeloom's | Peak GiB | First gradient norm |\n" + "|---" * 5 + "|"
    )
    norms = {name: own.history[0].grad_norm for name, own in ranks.items()}
    for name, own in times.items():
        step = f"{statistics.median(own):.2f} s | {paired_ratio(own, times['Pipeloom'])}"
        print(f"| {name} | {step} | {peaks[name] / 2**30:.2f} | {norms[name]:.4f} |")
    if differ := max(norms.values()) / min(norms.values()) > 1.001:
        print("error: the first gradients differ")
    return int(differ)


def _as_messages(line):
    record = json.loads(line)
    replies = {
        key: [{"role": "assistant", "content": record[key]}] for key in ("chosen", "rejected")
    }
    return {"prompt": [{"role": "user", "content": record["question"]}], **replies}


if __name__ == "__main__":
    sys.exit(main())
