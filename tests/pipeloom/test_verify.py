import re

import pytest

from parallel.engine import Engine
from parallel.weights.replicas import Replicas
from tests.training.runs import JOB, parallel
from training import weights
from training.verify import shrink


@pytest.mark.system
def test_all_dimensions_match(cli):
    output = cli("verify", *JOB, *parallel("all-optimizer"), "data.mask_documents=true").stdout
    assert output.count("OK: equal to one process") == 1
    assert "bit-equal" in output and "multi-token loss" in output and "Shrunk" not in output


def test_context_parallelism_matches(cli):
    assert "OK: equal to one process" in cli("verify", *JOB, *parallel("cp")).stdout


def forget_the_tied_sum():
    Replicas.sum_gradients = lambda replicas, shards: None


def seed_by_rank():
    from torch.distributed import get_rank

    initialize = weights.initialize
    weights.initialize = lambda pieces, shape, seed, std: initialize(
        pieces, shape, seed + get_rank(), std
    )


def count_copies_twice():
    Engine.owns = lambda engine, shard: True


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            forget_the_tied_sum,
            r"largest entry:\n.*e[-+]0[01]  embedding.weight .*\n  (0\.0e\+00|.*e-0[5-9])",
        ),
        (seed_by_rank, r"Initial weights differ in \d+ parameter"),
        (count_copies_twice, "Not held exactly once: embedding.weight\n"),
    ],
)
def test_a_planted_fault_is_caught_and_named(cli, fault, words):
    output = cli("verify", *JOB, *parallel("pp"), setup=fault, status=1).stdout
    assert "MISMATCH" in output and re.search(words, output), output


def slow_machine():
    shrink._MOST_FLOPS["cpu"] = 1e8


def test_a_large_model_is_shrunk_in_width_only(cli):
    job = [
        "model=llama3_8b",
        "model.num_layers=2",
        "train.global_batch_size=8",
        "train.micro_batch_size=4",
        "train.seq_len=999",
    ]
    ranks = ["parallel.pp=2", "parallel.tp=2", "parallel.sequence_parallel=true", "parallel.dp=1"]
    output = cli("verify", *job, *ranks, "train.device=cpu", setup=slow_machine).stdout
    assert "Et|tL by 1f1b on 4 cpu rank(s) in fp32: pp=2 dp=1 tp=2" in output
    assert "Shrunk to fit this machine, with fresh weights: hidden_size 4096 -> 32" in output


@pytest.mark.system
def test_a_checkpoints_weights_in_bf16(cli):
    cli("train", *JOB, "run.dir=run")
    output = cli("verify", *JOB, *parallel("tp"), "run.dir=run", "train.precision=bf16").stdout
    assert "bit-equal" in output and "within 0.1." in output


def test_gradients_that_are_truly_zero_are_no_mismatch(cli):
    """With one key, attention does not depend on queries and keys."""
    job = ["train.seq_len=1", "parallel.tp=2", "model.num_layers=2", "model.family=qwen3"]
    assert "OK: equal to one process" in cli("verify", *job).stdout


def double_the_gradient_of_a():
    compute = Engine.reduce_gradients

    def doubling(engine, *arguments):
        result = compute(engine, *arguments)
        for shard in engine.weights.trained:
            for piece in shard.pieces(shard.grad):
                piece.tensor.mul_(1 + ("lora_A" in piece.name))
        return result

    Engine.reduce_gradients = doubling


@pytest.mark.system
def test_an_adapters_first_factor_is_checked_too(cli):
    job = ["verify", *JOB, *parallel("tp"), "model.lora.rank=2", "model.lora.targets=[q_proj]"]
    assert "OK: equal" in cli(*job).stdout
    assert "lora_A" in cli(*job, setup=double_the_gradient_of_a, status=1).stdout


def small_budget():
    shrink._MOST_FLOPS = {"cpu": 2e8}


@pytest.mark.system
@pytest.mark.parametrize(
    "model",
    [
        "family=qwen3_5_moe moe.shared_ffn_size=64 options.linear_key_head_dim=64",
        "family=gpt_oss sliding_window=16",
        "family=gemma4 sliding_window=16 options.global_head_dim=64",
    ],
)
def test_each_kind_of_layer_shrinks_and_matches(cli, model):
    job = [f"model.{key}" for key in f"{model} moe.experts=4 num_layers=4 num_kv_heads=1".split()]
    output = cli("verify", *job, "parallel.tp=2", "parallel.ep=2", setup=small_budget).stdout
    assert "OK: equal to one process" in output and "Shrunk" in output
