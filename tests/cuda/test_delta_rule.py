"""Our calls of flash-linear-attention, on a GPU or else under Triton's interpreter."""

import pytest

from model.attention_kernels import check_fla
from parallel.device.cuda_attention import major_capability
from support.errors import UserError
from tests.cuda.conftest import REAL_GPU
from tests.cuda.jobs import short
from tools.null_cuda import log

HYBRID = [
    *("model=qwen3_5_35b_a3b", "model.num_layers=2", "model.moe.experts=16", "train.seq_len=4096"),
    *("parallel.layout=EttL", "parallel.dp=1", "train.global_batch_size=2"),
    "train.micro_batch_size=1",
]


@pytest.fixture(autouse=True)
def trusted_releases():
    try:
        check_fla(major_capability() if REAL_GPU else 0)
    except UserError as refusal:
        pytest.skip(str(refusal).splitlines()[0])


@pytest.mark.parametrize("packed", ["samples", "documents"])
def test_it_gives_the_values_and_gradients_of_the_recurrence(python, packed):
    interpreted = (
        {} if REAL_GPU else {"TRITON_INTERPRET": "1", "LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}
    )
    python("-m", "tests.cuda.fla_values", packed, env=interpreted)


@pytest.mark.real_gpu
def test_a_job_takes_it_and_equals_one_process(pipeloom):
    job = short("hybrid", "train.deterministic=false", "train.precision=bf16")
    output = pipeloom("train", *job, "run.dir=run").stdout
    assert "flash-linear-attention" in output and "fails" not in output
    pipeloom("verify", *job)


@pytest.mark.null_runtime
def test_its_layers_add_no_sync(python):
    run = python("-m", "tools.null_cuda.one_rank", *HYBRID, "data.mask_documents=true", null=True)
    step = log.steps(run.ranks[0])[-1]
    assert any("chunk_gated_delta_rule" in call.name for call in log.of_kind(step, "kernel"))
    assert len(log.of_kind(step, "sync")) == 1
