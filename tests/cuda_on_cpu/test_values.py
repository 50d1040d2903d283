"""The jobs of tests/cuda through CUDA's branches, on real ranks, against one portable process."""

from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from parallel.activity import ActivityLog
from parallel.device.cuda_attention import CudaAttention
from parallel.mesh import HostGroup
from pipeloom.settings.overrides import load_config
from tests.cuda.jobs import JOBS, tiny
from tests.cuda_on_cpu.gpu import BLACKWELL, HOPPER, cuda_branches
from tests.marks import slow
from training.job.resolve import plan_job
from training.launch.rank import Rank
from training.launch.signals import StopRequest
from training.verify.comparison import compare

FLASH, COPIES = {"flash_forward", "flash_backward"}, {"copy_to_host", "copy_to_device"}


def _compare(job, half, capability, fault):
    cpu = torch.device("cpu")
    rank = Rank(dist.get_rank(), cpu, HostGroup(), ActivityLog(cpu), StopRequest())
    with cuda_branches(half, capability) as calls, fault():
        return compare(job, rank), calls


@pytest.fixture
def compared(ranks):
    def compared(name, *overrides, half=torch.bfloat16, capability=HOPPER, fault=nullcontext):
        job = plan_job(load_config(tiny(name, *overrides), "verify"))
        results = ranks.run(job.setup.world_size, _compare, job, half, capability, fault)
        called = set(sum((calls for _, calls in results), Counter()))
        assert ("compiled" in called) == job.setup.compile
        return results[0][0], called - {"compiled"}

    return compared


QUICK = {"1f1b", "zbv-offload-masks", "fully-sharded", "context", "lora", "hybrid", "experts-ep"}


def fast_kernels(name):
    """The stand-ins that a job must call in bf16, besides the products with an fp32 result."""
    job = " ".join(JOBS[name])
    return (
        (FLASH if "mask_documents=true" in job or "sliding_window" in job else set())
        | (COPIES if "offload=true" in job else set())
        | ({"grouped_mm"} if "moe.experts" in job else set())
    )


@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        slow(
            name,
            compiled,
            unless=name in QUICK and compiled != ("train.compile=false" in JOBS[name]),
        )
        for name in JOBS
        for compiled in (False, True)
        if "fp8" not in name
    ],
)
def test_the_fast_kernels_give_the_portable_gradients_in_fp32(compared, name, compiled):
    as_bf16 = "fp32" not in name
    half = torch.float32 if as_bf16 else torch.bfloat16
    found, called = compared(name, "train.precision=fp32", f"train.compile={compiled}", half=half)
    assert found.matches and found.gradients[0].size < 2e-5, found.gradients[0]
    assert called == (fast_kernels(name) if as_bf16 else set())


@pytest.mark.parametrize(
    "name",
    [
        "zbv-offload-masks",
        *map(slow, ["lora", "gemma3", "biases", "experts", "hybrid", "experts-sinks"]),
        "experts-ep-sharded",
    ],
)
def test_bf16_differs_from_them_by_its_rounding(compared, name):
    found, called = compared(name, "train.precision=bf16", "train.compile=true")
    assert found.matches, found.gradients[0]
    assert called == fast_kernels(name) | {"addmm"} | ({"mm"} if "experts" in name else set())


@pytest.mark.parametrize("compiled", [slow("false"), "true"])
@pytest.mark.parametrize("name", [name for name in JOBS if "fp8" in name])
def test_fp8_products_get_what_cublas_demands(compared, name, compiled):
    found, called = compared(name, f"train.compile={compiled}")
    assert found.matches and "scaled_mm" in called, found.gradients[0]


@pytest.mark.system
@pytest.mark.parametrize("capability", [HOPPER, BLACKWELL, (8, 0)], ids=str)
def test_an_expert_without_tokens_gets_no_gradient(compared, capability):
    few_tokens = ["train.seq_len=4", "train.micro_batch_size=1", "model.moe.experts=16"]
    job = ["experts", *few_tokens, "train.precision=fp32"]
    found, _ = compared(*job, half=torch.float32, capability=capability)
    assert found.matches, found.gradients[0]


def _window_one_key_wider():
    attend = CudaAttention._attend

    def wider(*arguments):
        *others, window, scale = arguments
        return attend(*others, window and window + 1, scale)

    return patch.object(CudaAttention, "_attend", wider)


def test_a_planted_fault_shows(compared):
    job = ["gemma3", "train.precision=fp32"]
    found, _ = compared(*job, half=torch.float32, fault=_window_one_key_wider)
    assert found.gradients[0].size > 0.01
