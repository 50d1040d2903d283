"""What only a real GPU can tell, with the most telling first. One GPU of 80 GB is enough.

It holds one contender at a time, so each starts afresh, from the same weights and on the same
samples. Each result is printed as it comes, and a contender that fails does not stop the others.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from functools import cached_property
from typing import NamedTuple

import torch

from benchmarks import waiting_receive
from benchmarks.peers import compiled, transformers_moe
from benchmarks.ranks import Ranks
from benchmarks.trainer import LLAMA_3_8B_LAYER, Pipeloom, make_job, share_workload
from model.attention_kernels import check_fla, installed
from parallel.device import peak_tflops, platform_of
from parallel.device.cuda_attention import major_capability
from parallel.planner import model_flops
from support.errors import UserError

WARMUP_STEPS, TIMED_STEPS = 1, 3
_ONE_GPU = [
    *("parallel.pp=1", "parallel.layout=even", "parallel.schedule=1f1b", "train.device=cuda"),
    *("train.precision=bf16", f"train.steps={WARMUP_STEPS + TIMED_STEPS}"),
]
DENSE = [
    *LLAMA_3_8B_LAYER,
    *("model.num_layers=8", "model.vocab_size=128256", "train.global_batch_size=8"),
]
EXPERTS = [
    *("model.family=qwen3_moe", "model.num_layers=4", "model.vocab_size=151936"),
    *("model.hidden_size=2048", "model.num_heads=32", "model.num_kv_heads=4", "model.head_dim=128"),
    *("model.moe.experts=128", "model.moe.top_k=8", "model.moe.ffn_size=768"),
    *("train.seq_len=4096", "train.micro_batch_size=2", "train.global_batch_size=32"),
]
HYBRID = [
    *(
        "model.family=qwen3_5",
        "model.num_layers=4",
        "model.vocab_size=248320",
        "model.head_dim=256",
    ),
    *(
        "model.hidden_size=4096",
        "model.num_heads=16",
        "model.num_kv_heads=4",
        "model.ffn_size=12288",
    ),
    *("train.seq_len=8192", "train.micro_batch_size=1", "train.global_batch_size=4"),
]
_SMALL = [
    *("model.num_layers=1", "model.hidden_size=256", "model.num_heads=2", "model.num_kv_heads=1"),
    *("model.ffn_size=256", "model.vocab_size=512", "train.seq_len=128"),
    "train.global_batch_size=2",
]
_FEW_EXPERTS = ["model.moe.experts=8", "model.moe.top_k=2", "model.moe.ffn_size=128"]
TARGET_MFU, TARGET_DENSE, TARGET_EXPERTS = 0.5, 1.1, 1.5  # on an H100
_LOSS_TOLERANCE = {"bf16": 2e-3, "fp8": 2e-2}
_ANSWER_S = 180  # for a step, with the start and compiling before the first


class Result(NamedTuple):
    seconds: float  # of the median step
    first_loss: float


class Benchmark:
    def __init__(self, folder, small, overrides):
        self.folder, self.small, self.overrides = folder, small, overrides
        self.real, self.failed = "NULL_CUDA_GPUS" not in os.environ, False

    def dense(self):
        """Eight layers of Llama 3 8B beside plain torch, compiled layer by layer"""
        job = self._job(DENSE)
        if ours := self._default:
            self._print_figure("MFU", self._mfu(job, ours.seconds), "{:.1%}", TARGET_MFU)
        workload = share_workload(job, self.folder, weights=False)
        peer = self._measure("plain torch, compiled", compiled.build, job, workload)
        self._compare("Pipeloom over plain torch", ours, peer, TARGET_DENSE)

    def experts(self):
        """Four layers of Qwen3-30B-A3B beside transformers, in pure bf16 with grouped products"""
        job = self._job(EXPERTS, *(_FEW_EXPERTS if self.small else []))
        ours = self._measure("Pipeloom", Pipeloom, job)
        workload = share_workload(job, self.folder, weights=False, family="qwen3_moe")
        peers = [
            self._measure(f"transformers, {how}", transformers_moe.build, job, workload, compiles)
            for how, compiles in {"compiled": True, "uncompiled": False}.items()
        ]
        fastest = min(filter(None, peers), default=None)
        self._compare("Pipeloom over transformers' faster run", ours, fastest, TARGET_EXPERTS)

    def receive(self):
        """A matrix product beside a pipeline's receive that waits for its sender"""
        shape = (128, 128, 128) if self.small else waiting_receive.SHAPE
        with Ranks(2, "cpu", waiting_receive.Link, shape, timeout_s=_ANSWER_S / 3) as ranks:
            alone, beside, waited = ranks.ask(waiting_receive.measure)[0]
        if self.real:
            if not waited:
                raise RuntimeError("the receive ended before the products did")
            flops = 2 * math.prod(shape) / 1e12
            print(f"- alone {flops / alone:.0f} TFLOP/s, and beside it {flops / beside:.0f}")
        self._print_figure("The product's time beside it, over alone", beside / alone)

    def fp8(self):
        """The dense model in fp8"""
        if not platform_of("cuda").has_fp8():
            print("- not measured: this GPU has no fp8")
            return
        fp8 = self._measure("Pipeloom, fp8", Pipeloom, self._job(DENSE, "train.precision=fp8"))
        self._compare("fp8 over bf16", fp8, self._default, precision="fp8")

    def compiling(self):
        """The dense model uncompiled"""
        eager = self._job(DENSE, "train.compile=false")
        uncompiled = self._measure("Pipeloom, uncompiled", Pipeloom, eager)
        self._compare("Compiled over uncompiled", self._default, uncompiled)

    def hybrid(self):
        """Four layers of Qwen3.5-9B, and the same deterministic, with the portable delta rule"""
        if not (self.real and installed("fla-core")):
            print("- not measured: it needs fla-core, and a GPU to tune its kernels on")
            return
        job = self._job(HYBRID, "train.deterministic=true")
        portable = self._measure("Pipeloom, deterministic", Pipeloom, job)
        try:
            check_fla(major_capability())
        except UserError as refusal:
            print(f"- not compared: {str(refusal).splitlines()[0]}")
            return
        ours = self._measure("Pipeloom", Pipeloom, self._job(HYBRID))
        self._compare("flash-linear-attention over the portable form", ours, portable)

    def fail(self, what, error):
        print(f"- **FAILED: {what}**\n\n```\n{str(error) or 'its process died'}\n```")
        self.failed = True

    @cached_property
    def _default(self):
        return self._measure("Pipeloom", Pipeloom, self._job(DENSE))

    def _job(self, model, *changes):
        sizes = _SMALL if self.small else []
        return make_job([*_ONE_GPU, *model, *sizes, *self.overrides, *changes], self.folder)

    def _measure(self, name, build, job, *more):
        arguments = _with_nameless_locks, build, job, *more
        try:
            with Ranks(1, "cuda", *arguments, watch_memory=True, timeout_s=_ANSWER_S) as ranks:
                times = [ranks.step() for _ in range(WARMUP_STEPS + TIMED_STEPS)][WARMUP_STEPS:]
                (peak,) = ranks.peak_bytes()
        except (RuntimeError, OSError, EOFError) as error:
            return self.fail(name, error)
        result, setup = Result(statistics.median(times), ranks.history[0].loss), job.setup
        tokens = setup.microbatches * setup.micro_batch_size * setup.seq_len
        speed = (
            f"{tokens / result.seconds:,.0f} tokens/s (steps from {tokens / max(times):,.0f} to "
            f"{tokens / min(times):,.0f}), {self._mfu(job, result.seconds):.1%} of bf16's peak, "
            f"first loss {result.first_loss:.4f} and grad norm {ranks.history[0].grad_norm:.3f}, "
        )
        print(f"- {name}: {speed if self.real else ''}{peak / 2**30:.1f} GiB at most")
        return result

    def _mfu(self, job, seconds):
        peak = (
            job.setup.speeds.device_tflops
            or peak_tflops(torch.device("cuda", 0), "bf16")
            or math.nan
        )
        return model_flops(job.setup) / seconds / (peak * 1e12)

    def _compare(self, name, result, other, target=None, precision="bf16"):
        if not (result and other):
            return
        if math.isclose(result.first_loss, other.first_loss, rel_tol=_LOSS_TOLERANCE[precision]):
            self._print_figure(name, other.seconds / result.seconds, target=target)
        else:
            self.fail(name, f"the first losses are {result.first_loss} and {other.first_loss}")

    def _print_figure(self, name, figure, form="{:.2f}×", target=None):
        shown = form.format(figure) if self.real else "no figure without a GPU"
        if target:
            verdict = ", met" if figure >= target else ", MISSED"
            shown += f" (an H100's target is {form.format(target)}{verdict if self.real else ''})"
        print(f"- **{name}: {shown}**")


def _with_nameless_locks(device, build, *arguments):
    """The rank ends by a kill, after which a library's named lock would be reported leaked."""
    multiprocessing.set_start_method("fork", force=True)
    return build(device, *arguments)


PARTS = ("dense", "experts", "receive", "fp8", "compiling", "hybrid")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to all jobs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_intermixed_args()
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU\nRun this on a GPU, or under tools.null_cuda.")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # as for a job's ranks
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(folder, options.small, options.overrides)
        for part in (getattr(benchmark, name) for name in options.parts):
            print(f"\n### {part.__doc__}\n")
            try:
                part()
            except (UserError, RuntimeError, OSError, EOFError) as error:
                benchmark.fail(part.__name__, error)
    return int(benchmark.failed)


if __name__ == "__main__":
    sys.exit(main())
