"""Runs single ranks of a job of any size, on the null runtime, where no peer has to answer.

python -m tools.null_cuda -- -m tools.null_cuda.one_rank +experiment=llama3_70b

It prints planned and measured bytes as JSON: a line each for the first, fullest and last pp rank.
"""

import argparse
import gc
import json
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from data.samples import Samples
from parallel.device import claim_device
from parallel.device.cuda_attention import CudaAttention
from parallel.engine import Engine
from parallel.planner.state import StateSizes
from pipeloom.settings.overrides import load_config
from training.job.job import Job
from training.job.machine import gpu_memory_bytes
from training.job.resolve import plan_job

ALLOCATOR_RESERVE = 5 << 29  # of the 4 GiB that a plan leaves; the rest is for CUDA and NCCL


class _AgreeableStore(dist.Store):
    """Holds every key already. NCCL asks it only for a communicator's id."""

    def get(self, key):
        return bytes(128)

    def set(self, key, value):
        pass

    def add(self, key, value):
        return value

    def check(self, keys):
        return False

    def wait(self, keys, timeout=None):
        pass


class LoneRank:
    """The last tp rank of a pipeline rank's first copy. Its weights are never filled."""

    def __init__(self, job: Job, pipeline_rank: int) -> None:
        setup, plan = job.setup, job.plan
        self.device = claim_device("cuda", 0, 1, deterministic=False)
        self._store = _AgreeableStore()  # torch does not keep it alive
        number = setup.grid.moved(0, pp=pipeline_rank, tp=setup.tp - 1)
        dist.init_process_group("nccl", store=self._store, rank=number, world_size=setup.world_size)
        self.engine = Engine(setup, plan.layout, plan.program, self.device, balance=job.balance)
        self.optimizer = self.engine.new_optimizer(job.config.optim)
        self._objective = job.objective
        shape = setup.microbatches * setup.micro_batch_size, setup.seq_len + 1
        documents = np.broadcast_to(np.arange(shape[1], dtype=np.int32) // 1000, shape)
        self.samples = Samples(np.zeros(shape, np.int64), documents)

    def step(self) -> None:
        self.engine.activity.restart("compute", "a step")
        self.engine.forward_backward(self.samples, self._objective, last=True)
        self.engine.reduce_gradients()  # whose result may be anything, as no kernel runs
        self.optimizer.step(1e-3, 0.0)
        self.engine.weights.start_all_gather()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        dist.destroy_process_group()
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()


def measure(job: Job, pipeline_rank: int) -> dict[str, int]:
    """On a GPU that has only what the plan asks for, and the allocator's part of the reserve."""
    planned = job.plan.memory[pipeline_rank].peak
    room = planned + StateSizes(job.setup).fsdp_stream_bytes() + ALLOCATOR_RESERVE
    torch.cuda.set_per_process_memory_fraction(min(room / gpu_memory_bytes(), 1.0))
    torch.cuda.reset_peak_memory_stats()
    with LoneRank(job, pipeline_rank) as rank:
        rank.step()
        rank.step()
        torch.cuda.reset_accumulated_memory_stats()
        rank.step()
    return {
        "rank": pipeline_rank,
        "planned": planned,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "retries": torch.cuda.memory_stats()["num_alloc_retries"],  # in a warm step; each stalls
    }


def without_values() -> ExitStack:
    """Nothing is computed here. So a kernel's trial would fail, and tuning it tells nothing."""
    from triton.runtime.autotuner import Autotuner

    patches = ExitStack()
    patches.enter_context(patch.object(CudaAttention, "_check_values"))
    patches.enter_context(patch.object(Autotuner, "run", run_first_config))
    return patches


def run_first_config(tuner, *arguments, **options):
    return tuner.fn.run(*arguments, **options, **tuner.configs[0].all_kwargs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    job = plan_job(load_config([*parser.parse_args().overrides, "train.device=cuda"], "train"))
    fullest = max(range(job.setup.pp), key=lambda rank: job.plan.memory[rank].peak)
    with without_values():
        for pipeline_rank in sorted({0, fullest, job.setup.pp - 1}):
            print(json.dumps(measure(job, pipeline_rank)), flush=True)


if __name__ == "__main__":
    main()
