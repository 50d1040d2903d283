"""The tokens that Muon needs for AdamW's final validation loss, and the time of its update."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pipeloom
from benchmarks.ranks import Ranks
from benchmarks.rounds import alternate, paired_ratio
from benchmarks.trainer import Pipeloom, make_job

RATES, STEPS, SHARES = (3e-3, 6e-3, 1.2e-2, 2.4e-2, 4.8e-2), 300, (0.625, 0.75, 0.8, 0.85)
# One rank gives the same losses as the preset's four, and leaves the other core to another run.
ONE_RANK = ["+experiment=llama_pp4", "parallel.pp=1", "parallel.layout=even"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tokens", "time"])
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args(arguments)
    if options.what == "tokens":
        tokens(options.rates)
    else:
        update_time(options.rounds)


def tokens(rates):
    """Each shorter run has its own whole warm-up and decay, at Muon's best rate."""
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [(kind, rate, STEPS) for kind in ("adamw", "muon") for rate in rates]
        losses = dict(zip(runs, pool.map(final_loss, runs), strict=True))
        _, rate, _ = min(runs[len(rates) :], key=losses.get)
        shorter = [("muon", rate, round(share * STEPS)) for share in SHARES]
        losses |= zip(shorter, pool.map(final_loss, shorter), strict=True)
    print("\n| Optimizer | Rate | Steps | Validation loss |\n|---|---|---|---|")
    for (kind, rate, steps), loss in losses.items():
        print(f"| {kind} | {rate:g} | {steps} | {loss:.4f} |")
    goal = min(losses[run] for run in runs[: len(rates)])
    enough = [run[2] / STEPS for run, loss in losses.items() if run[0] == "muon" and loss <= goal]
    print(
        f"Share of AdamW's tokens with which Muon reaches {goal:.4f}: {min(enough, default=None)}"
    )


def final_loss(run):
    kind, rate, steps = run
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"optim.kind={kind}", f"optim.lr={rate}", f"train.steps={steps}"]
        return pipeloom.train([*ONE_RANK, *keys, f"run.dir={folder}/run"]).metrics[-1]["val_loss"]


def update_time(rounds):
    with tempfile.TemporaryDirectory() as folder:
        keys = ["train.global_batch_size=64", f"train.steps={rounds + 1}"]
        muon, adamw = (
            make_job([*keys, f"optim.kind={kind}"], folder) for kind in ("muon", "adamw")
        )
        with Ranks(2, "cpu", Pipeloom, muon) as first, Ranks(2, "cpu", Pipeloom, adamw) as second:
            times = alternate({"muon": first.step, "adamw": second.step}, rounds, warmup=1)
    print(f"Muon's step over AdamW's, at 4 times the batch: {paired_ratio(*times.values())}")


if __name__ == "__main__":
    main()
