"""A run's length and its learning rates, at the start and after a resume."""

import json
import math
from types import SimpleNamespace

import pytest

from pipeloom.settings.overrides import load_config
from support.errors import UserError
from support.megatron import import_megatron
from tests.data.helpers import save_tokenizer, train_tokenizer
from tests.training.jobs import metrics
from tests.training.runs import checkpoint, results, train
from training.job.resolve import plan_job, resolve_job
from training.rates import Rates

PEAK = ["optim.lr=0.01", "optim.min_lr=0.002", "optim.warmup_steps=4", "train.steps=30"]
WSD = "optim.decay_style=wsd"


def planned(*overrides):
    return plan_job(load_config(list(overrides), "plan")).config


def rates(*overrides):
    config = planned(*PEAK, *overrides)
    return [Rates(config.optim, 30).at(step) for step in range(1, 31)]


@pytest.mark.parametrize(
    ("overrides", "style", "end", "wsd"),
    [
        ([WSD], "WSD", 30, (3, "linear")),
        ([WSD, "optim.decay_steps=9", "optim.wsd_shape=minus_sqrt"], "WSD", 30, (9, "minus_sqrt")),
        (["optim.decay_steps=10"], "cosine", 14, (None, None)),
        (["optim.decay_style=linear", "optim.decay_steps=100"], "linear", 104, (None, None)),
    ],
)
def test_rates_are_those_that_megatron_steps_through(overrides, style, end, wsd):
    optimizer = SimpleNamespace(param_groups=[{}])
    scheduler = import_megatron("optimizer_param_scheduler").OptimizerParamScheduler(
        optimizer, 0.0, 0.01, 0.002, 4, end, style, 0, 0, 30, "constant",
        wsd_decay_steps=wsd[0], lr_wsd_decay_style=wsd[1],
    )  # fmt: skip
    theirs = [scheduler.step(1) or optimizer.param_groups[0]["lr"] for _ in range(30)]
    assert rates(*overrides) == pytest.approx(theirs)


def test_wsd_by_hand():
    expected = [0.0025, 0.005, 0.0075, *[0.01] * 23, 0.008, 0.006, 0.004, 0.002]
    assert rates(WSD, "optim.decay_steps=4") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.steps=5", "train.epochs=2"], "train.steps and train.epochs both"),
        (["train.tokens=5", "train.epochs=2"], "train.epochs and train.tokens both"),
        (["optim.decay_style=constant", "optim.decay_steps=3"], "decay_steps has no effect"),
        (["optim.wsd_shape=cosine"], "wsd_shape has no effect"),
        ([WSD, "optim.decay_steps=95"], "more than the run's 100 steps"),
        (["optim.no_decay=[embeding]"], "embeding, which matches no parameter"),
    ],
)
def test_a_recipe_that_cannot_be_meant_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        planned(*overrides)


def test_tokens_take_the_place_of_an_experiments_steps():
    config = planned("+experiment=llama_pp4", "train.tokens=1e6")
    assert config.train.steps == math.ceil(1e6 / (16 * 64))
    assert config.optim.warmup_steps is not None


@pytest.mark.system
def test_a_longer_run_is_not_back_in_warm_up_and_a_jump_is_announced(cli, tmp_path):
    constant = ["optim.decay_style=constant", "optim.lr=0.003"]
    cli(*train("one", *constant, "train.steps=20"))
    output = cli(*train("one", *constant, "train.steps=1000", "train.exit_at_step=21")).stdout
    assert results(tmp_path / "run")[-1]["lr"] == 0.003 and "jumps" not in output
    output = cli(
        *train("one", "optim.lr=0.001", "train.steps=1000", "train.exit_at_step=22")
    ).stdout
    assert "The learning rate jumps from 0.003 at step 21 to 0.001 at step 22" in output


@pytest.mark.system
def test_a_cool_down_branches_from_a_stable_checkpoint_with_no_jump(cli, tmp_path):
    cli(*train("one", WSD, "train.steps=40", "train.exit_at_step=30"))
    branch = [WSD, "train.steps=32", "run.dir=cool", f"checkpoint.load={tmp_path}/run"]
    output = cli(*train("one", *branch, "train.exit_at_step=31")).stdout
    output += cli(*train("one", *branch)).stdout
    assert "jumps" not in output
    assert [row["lr"] for row in results(tmp_path / "cool")] == pytest.approx([0.0055, 0.001])


@pytest.mark.system
def test_epochs_are_counted_announced_and_logged_for_each_source(cli, tmp_path):
    (tmp_path / "big").mkdir()
    for name, text in {"big/0.txt": "a" * 99, "big/1.txt": "b" * 59, "small.txt": "c" * 31}.items():
        (tmp_path / name).write_text(text)  # each ends with one token more
    blend = "data.sources=[{path:big,weight:1},{path:small.txt,weight:1}]"
    job = [blend, "data.validation_fraction=0", "train.epochs=2"]
    command = [word for word in train("dp-none", *job) if not word.startswith("train.steps")]
    assert "big 1.2 times, small.txt 6.0 times" in cli(*command, "train.exit_at_step=5").stdout
    cli(*command)
    last = metrics(tmp_path / "run")[-1]
    assert (last["step"], last["epochs/big"], last["epochs/small.txt"]) == (12, 1.2, 6)
    state = json.loads((checkpoint(tmp_path / "run", 12) / "manifest.json").read_text())["state"]
    assert state["tokens"] == 2 * (160 + 32)


def test_settings_without_effect_get_a_notice(cli, tmp_path):
    cli(*train("one", "train.steps=2"))
    load = [f"checkpoint.load={tmp_path}/run", f"run.dir={tmp_path}/new"]
    idle = ["train.trace_step=1", "model.max_positions=4", "model.rope.kind=yarn"]
    notices = " ".join(resolve_job(load_config(train("one", *load, *idle)[1:], "train")).notices)
    for key in ("train.trace_step", "model.max_positions", "model.init_std", "model.rope.kind"):
        assert f"{key} has no effect" in notices


def test_a_tokenizer_with_more_ids_than_the_model_has_rows_gets_a_notice(tmp_path):
    tokenizer = train_tokenizer("gpt2", ["<|endoftext|>"])
    rows = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<tool>"])
    folder = save_tokenizer(tmp_path / "tokenizer", tokenizer, eos_token="<|endoftext|>")
    job = resolve_job(
        load_config([f"data.tokenizer={folder}", f"model.vocab_size={rows}"], "train")
    )
    assert any(f"set model.vocab_size={rows + 1}" in notice for notice in job.notices)
