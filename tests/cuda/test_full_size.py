"""Single ranks of large models, which on the null runtime take no memory."""

import json
import re

import pytest
import torch

from tools.null_cuda import log

pytestmark = pytest.mark.null_runtime
TWO_LAYERS = [
    *("parallel.layout=EttL", "parallel.pp=1", "parallel.dp=1", "model.num_layers=2"),
    *("parallel.recompute=none", "train.global_batch_size=2", "train.micro_batch_size=1"),
]
# Models, and not experiments, so that all other settings are the defaults.
LLAMA = ["model=llama3_8b", "train.seq_len=8192", *TWO_LAYERS]
QWEN3_MOE = [
    *("model=qwen3_30b_a3b", "model.moe.experts=16", "model.moe.top_k=4", "train.seq_len=4096"),
    *TWO_LAYERS,
]


@pytest.fixture
def alone(python):
    def alone(*overrides, **env):
        quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR", **env}
        run = python("-m", "tools.null_cuda.one_rank", *overrides, null=True, env=quiet)
        return [json.loads(line) for line in run.stdout.splitlines()], run

    return alone


@pytest.mark.parametrize(
    "overrides",
    [
        "+experiment=llama3_8b",
        "+experiment=llama3_8b train.compile=false data.mask_documents=true",
        "+experiment=llama3_8b train.compile=false parallel.shard=full",
        "+experiment=llama3_70b",
    ],
)
def test_a_preset_takes_the_planned_memory_and_leaves_room_for_nccl(alone, overrides):
    ranks, _ = alone(*overrides.split(), "train.global_batch_size=32")
    for rank in ranks:
        assert rank["allocated"] == pytest.approx(rank["planned"], rel=0.01)
        assert rank["retries"] == 0


@pytest.mark.parametrize(
    "overrides",
    [
        "+experiment=qwen3_30b_a3b train.global_batch_size=32",
        "+experiment=deepseek_v3 train.global_batch_size=1024",
        "+experiment=qwen3_5_35b_a3b train.global_batch_size=32",
        "+experiment=gpt_oss_120b train.global_batch_size=64",
    ],
)
def test_a_mixture_takes_the_planned_memory(alone, overrides):
    """The null runtime leaves each rank the mean load."""
    ranks, _ = alone(*overrides.split(), "parallel.ep_imbalance=1")
    for rank in ranks:
        assert rank["allocated"] == pytest.approx(rank["planned"], rel=0.03)
        assert rank["retries"] == 0


@pytest.mark.parametrize(
    "overrides",
    [
        "model=llama3_8b cluster.gpus=16 train.seq_len=131072 train.global_batch_size=4",
        "model=llama3_70b cluster.gpus=64 train.seq_len=8192 train.global_batch_size=64",
        "model=qwen3_30b_a3b cluster.gpus=16 train.seq_len=4096 train.global_batch_size=64",
    ],
)
def test_the_searchs_pick_takes_the_planned_memory(alone, overrides):
    ranks, _ = alone(*overrides.split(), "parallel=auto", "parallel.ep_imbalance=1")
    print(ranks)
    for rank in ranks:
        assert rank["allocated"] == pytest.approx(rank["planned"], rel=0.03)


def test_llama_3_70b_with_lora_fits_on_four_rtx_4090s(alone):
    ranks, _ = alone(
        *("model=llama3_70b", "model.lora.rank=16", "model.quantize=nf4", "train.seq_len=4096"),
        *("train.global_batch_size=16", "parallel=auto", "cluster.gpu=RTX4090", "cluster.gpus=4"),
        NULL_CUDA_ADA="1",
    )
    print(ranks)
    for rank in ranks:
        assert rank["planned"] < 19 << 30
        assert rank["allocated"] == pytest.approx(rank["planned"], rel=0.03)


# Older versions of torch copy each of the two residuals to where the product then adds to it.
RESIDUAL_COPIES = 0 if torch.__version__ >= "2.14" else 2
SPLIT_SOFTMAX = 0 if torch.__version__ >= "2.13" else 1


@pytest.mark.parametrize(
    ("job", "most"),
    [(LLAMA, 30), ([*LLAMA, "train.compile=false"], 39), (QWEN3_MOE, 77 + SPLIT_SOFTMAX)],
    ids=["llama", "llama-eager", "qwen3-moe"],
)
def test_a_layer_takes_few_launches_and_a_step_one_sync(alone, job, most):
    _, run = alone(*job)
    step = log.steps(run.ranks[0])[-1]
    assert log.launches_per_layer(step) <= most + RESIDUAL_COPIES
    assert len(log.of_kind(step, "sync")) == 1


def test_the_compiled_loss_has_one_buffer_of_logits_and_two_passes_over_it(alone):
    head = ["parallel.layout=EL", "model.num_layers=0", "model.hidden_size=256"]
    (rank,), run = alone(*LLAMA, *head)
    logits = 2048 * 128256 * 2
    assert abs(rank["allocated"] - rank["planned"]) < logits / 4
    step, chunks = log.steps(run.ranks[0])[-1], 2 * 4
    names = [call.name for call in log.of_kind(step, "kernel")]
    over_logits = [name for name in names if re.match("triton.*(exp|softmax)", name)]
    assert len(over_logits) == 2 * chunks and "softmax_online" in over_logits[0]  # one read
