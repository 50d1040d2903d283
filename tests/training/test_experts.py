"""Runs with experts, through the commands."""

import json
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch

from model.assembled import model_parameters
from model.balance import BIAS, Balance
from model.ops.kernels import routing
from model.ops.router import RouterModule
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.marks import slow
from tests.training import runs
from tests.training.jobs import metrics
from training.job.resolve import plan_job

MOE = [
    "model.family=deepseek_v3", "model.moe.experts=4", "model.moe.ffn_size=6",
    "model.moe.shared_ffn_size=6", "model.moe.dense_layers=1",
]  # fmt: skip
STRONG = ["model.moe.balance_weight=0.5", "model.moe.z_weight=0.1", "model.moe.bias_rate=0.02"]


def planned(*overrides):
    return plan_job(load_config(list(overrides), "plan"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["dp-optimizer", "parallel.ep=2"], ["tp"]),
        slow(["one"], ["all-full", "parallel.ep=4"]),
        slow(["dp4", "parallel.ep=4"], ["all-optimizer", "parallel.ep=2"]),
        slow(["all-full", "parallel.ep=2"], ["zbv"]),
    ],
)
def test_a_run_resumes_at_another_ep_with_its_balance_settings(cli, tmp_path, first, second):
    cli(*runs.train("one", *MOE, *STRONG, "run.dir=unbroken"))
    cli(*runs.train(*first, *MOE, *STRONG, "train.exit_at_step=2"))
    cli(*runs.train(*second, *MOE))
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    for key in ("loss", "mtp_loss", "grad_norm", "moe/balance_loss", "moe/max_load"):
        found, expected = ([row[key] for row in metrics(each)] for each in (run, unbroken))
        assert found == pytest.approx(expected, rel=2e-5), key
    found, expected = (
        runs.tensors(runs.checkpoint(r, runs.STEPS), ["weight"]) for r in (run, unbroken)
    )
    for key, tensor in expected.items():
        assert tensor.any()
        atol = 0 if key[1].endswith(BIAS) else 2e-4 * abs(tensor).max()
        np.testing.assert_allclose(found[key], tensor, atol=atol, err_msg=key)


def upset_routers(noise):
    """On the ranks alone, so that they choose otherwise than one process."""

    def setup():
        def upset(router, logits):
            bias = router.e_score_correction_bias + noise(logits) * (router.context.ep.size > 1)
            return routing.choose_experts(logits, bias, router.rule)

        RouterModule.choose = upset

    return setup


def tie_all_scores():
    from training import weights

    initialize = weights.initialize

    def with_routers_at_zero(pieces, *arguments):
        initialize(pieces, *arguments)
        for piece in pieces:
            piece.tensor.mul_(not piece.name.endswith("gate.weight"))

    weights.initialize = with_routers_at_zero
    upset_routers(lambda scores: 1e-6 * torch.rand_like(scores))()


def shift_scores():
    upset_routers(lambda scores: 0.01)()


@pytest.mark.system
def test_verify_replays_near_ties_and_counts_them(cli):
    job = [
        "verify",
        *runs.JOB,
        *MOE,
        *STRONG,
        *runs.parallel("tp"),
        "parallel.dp=2",
        "parallel.ep=4",
    ]
    output = cli(*job, setup=tie_all_scores).stdout
    assert "OK: equal" in output and "balance loss" in output
    assert int(re.search(r"fell otherwise: (\d+) of 64 choices", output)[1]) > 30


def test_verify_lets_no_wrong_score_pass_for_a_tie(cli):
    job = ["verify", *runs.JOB, *MOE, "parallel.dp=2", "parallel.ep=2"]
    assert re.search(r"differ by up to \d\.\de-02", cli(*job, setup=shift_scores, status=1).stdout)


def choose_the_worst():
    choose, allowed = RouterModule.choose, routing.in_best_groups

    def upside_down(router, logits):
        sign = -1 if router.context.ep.size > 1 else 1
        with patch.object(routing, "in_best_groups", lambda x, spec: allowed(sign * x, spec)):
            return choose(router, logits)

    RouterModule.choose = upside_down


@pytest.mark.parametrize("more", [[], slow(["model.moe.groups=2"])])
def test_verify_lets_no_wrong_choice_pass_for_a_tie(cli, more):
    job = ["verify", *runs.JOB, *MOE, "parallel.dp=2", "parallel.ep=2", *more]
    assert "MISMATCH" in cli(*job, setup=choose_the_worst, status=1).stdout


@pytest.mark.parametrize("frozen", [BIAS, slow("gate.weight")])
def test_a_frozen_router_keeps_its_bias_and_says_so(cli, tmp_path, frozen):
    output = cli(*runs.train("one", *MOE, *STRONG, f"model.freeze=[{frozen}]")).output
    assert "bias_rate has no effect" in output
    weights = runs.tensors(runs.checkpoint(tmp_path / "run", runs.STEPS), ["weight"])
    assert {bool(values.any()) for key, values in weights.items() if BIAS in key[1]} == {False}


@pytest.mark.system
def test_a_bias_is_saved_and_resumed_in_fp32_under_bf16(cli, tmp_path):
    job = [*MOE, "train.precision=bf16", "model.moe.bias_rate=0.001001"]
    cli(*runs.train("one", *job, "train.exit_at_step=2"))
    cli(*runs.train("one", *job))
    weights = runs.tensors(runs.checkpoint(tmp_path / "run", runs.STEPS), ["weight"])
    steps = np.concatenate([each for key, each in weights.items() if BIAS in key[1]]) / 0.001001
    np.testing.assert_allclose(steps, steps.round(), atol=1e-5)
    assert abs(steps).max() > runs.STEPS - 2  # more than the second job's steps alone


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.moe.top_k=4", "model.moe.top_k has no effect without experts"),
        ("model.moe.bias_rate=0.1", "model.moe.bias_rate has no effect without experts"),
        ("model.family=mixtral", "Set model.moe.experts"),
        ("parallel.ep=2", "no layer with experts"),
        ("model.moe.experts=1", "top_k=2 is more than"),
        ("model.moe.experts=6 model.moe.groups=4", "do not form 4 equal groups"),
        ("model.moe.experts=6 parallel.ep=4", "one of 1, 2, 3, 6"),
        ("model.moe.experts=4 parallel.ep=4 parallel.dp=2", "Set parallel.dp=4, or parallel.ep to"),
        ("model.moe.experts=4 model.moe.also_dense=[8]", "names layer 8"),
        ("model.moe.experts=4 model.mlp_bias=true", "model.mlp_bias is not for experts"),
        ("model.moe.experts=4 model.family=deepseek_v3 model.num_kv_heads=2", "key for each head"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        planned(*overrides.split())


@pytest.mark.system
def test_defaults_follow_the_router_and_dp_follows_ep():
    assert planned("model.moe.experts=4").balance == Balance(1e-2, 0, 0)
    assert planned(*MOE).balance == Balance(1e-4, 0, 1e-3)
    assert planned(*MOE, "model.moe.bias_rate=0").balance == Balance(1e-4, 0, 0)
    assert planned(*MOE, "parallel.ep=4", "parallel.tp=2").setup.dp == 2


@pytest.mark.system
@pytest.mark.parametrize(
    ("preset", "billions", "active"),
    [
        *[
            ("deepseek_v3", 671.0, 36.6),
            ("qwen3_30b_a3b", 30.5, 3.0),
            ("qwen3_235b_a22b", 235.1, 21.6),
        ],
        *[("qwen3_5_35b_a3b", 34.7, 3.0), ("gpt_oss_120b", 116.8, 5.1)],
    ],
)
def test_presets_have_the_published_sizes(preset, billions, active):
    """`active` is without the embedding, which multiplies nothing."""
    shape = planned(f"model={preset}", "train.global_batch_size=4").setup.architecture
    total = sum(spec.numel() for spec in model_parameters(shape).values())
    flops = sum(spec.flops(1) for specs in shape.specs.by_kind.values() for spec in specs)
    assert (round(total / 1e9, 1), round(flops / 2e9, 1)) == (billions, active)


@pytest.mark.system
@pytest.mark.parametrize(
    "name", ["deepseek_v3", "qwen3_30b_a3b", "qwen3_5_35b_a3b", "gpt_oss_120b"]
)
def test_experiments_fit_on_h100s_and_state_their_imbalance(cli, name):
    finished = cli("plan", f"+experiment={name}")
    assert "assumed to get 1.2× the mean load" in finished.stdout and not finished.stderr


@pytest.mark.system
@pytest.mark.timeout(900)
def test_the_small_mixture_beats_the_small_llama_and_is_balanced(cli, tmp_path):
    ends = {}
    for name in ("moe_pp2_ep2", "llama_pp4"):
        cli("train", f"+experiment={name}", f"run.dir={name}")
        ends[name] = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
    assert ends["moe_pp2_ep2"]["val_loss"] < ends["llama_pp4"]["val_loss"]
    assert ends["moe_pp2_ep2"]["moe/max_load"] < 2
