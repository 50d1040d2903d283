"""A GPU that hangs, and an NCCL that fails."""

import time

import pytest

from tests.training.jobs import assert_one_error
from tools.null_cuda.log import OPTIMIZER_KERNEL

pytestmark = pytest.mark.null_runtime
SMALL = ["parallel.dp=2", "model.num_layers=1", "train.compile=false"]
JOB = ["train", *SMALL, "train.device=cuda", "run.dir=run"]


def test_the_watchdog_reports_a_gpu_that_hangs(pipeloom):
    hang = {"NULL_CUDA_HANG_AT": OPTIMIZER_KERNEL}
    run = pipeloom(*JOB, "parallel.timeout_s=40", null=True, gpus=2, env=hang, status=1)
    assert_one_error(run.stderr, "the job hangs", "rank 1 is computing the optimizer's step")


def test_it_does_so_when_a_compiled_kernel_waits_for_room_in_the_queue(pipeloom):
    job = [*JOB, "parallel.dp=1", "train.compile=true", "parallel.timeout_s=40"]
    run = pipeloom(*job, null=True, env={"NULL_CUDA_HANG_AT": "triton"}, status=1)
    assert_one_error(run.stderr, "the job hangs", "rank 0 is computing the forward of stage 0")


def test_an_error_of_nccl_is_named_before_torch_aborts(pipeloom):
    error = {"NULL_CUDA_NCCL_ERROR_AT": OPTIMIZER_KERNEL}
    run = pipeloom(*JOB, null=True, gpus=2, env=error, status=1)
    last_words = run.stderr[run.stderr.rindex("error: rank") :]
    assert "NCCL reports an error among ranks 0, 1" in last_words and "doctor" in last_words
    assert "SIGABRT" not in run.stderr
    assert time.time() - (run.folder / "run/config.yaml").stat().st_mtime < 50  # torch takes 60


def test_doctor_shows_what_nccl_said_of_its_error(pipeloom):
    error = {"NULL_CUDA_NCCL_ERROR_AT": "fmha"}  # attention, in the step that it verifies
    run = pipeloom("doctor", *SMALL, null=True, gpus=2, env=error, status=1)
    assert "NCCL WARN the null runtime has lost a peer" in run.stderr


def test_memory_that_runs_out_is_named(pipeloom):
    too_much = ["train.seq_len=16384", "train.micro_batch_size=512", "train.global_batch_size=1024"]
    job = [*JOB, *too_much, "model.ffn_size=8192", "parallel.memory_limit_gib=9999"]
    run = pipeloom(*job, "train.eval_every=0", null=True, gpus=2, status=1)
    assert_one_error(run.stderr, "ran out of device memory")
    assert "Traceback" not in run.stderr
