"""The defaults for each kind of job, and what a job keeps of the run that it continues."""

import json
import math
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from conf.values import flatten
from pipeloom.cli import run
from pipeloom.commands.verify import fit_to_machine
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.data.chat.helpers import chat, chat_tokenizer, sums, write_records
from tests.marks import slow
from tests.training import runs
from training.job.resolve import plan_job, resolve_job

RELEASED = Path(__file__).with_name("released")
CHATS, TEXT = "data.sources=[chats.jsonl]", "data.sources=[text.txt]"
TUNE, LORA = "model.init_from=model", "model.lora.rank=2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A published model without its weights, which a plan does not read, and both kinds of data."""
    monkeypatch.chdir(tmp_path)
    chat_tokenizer(tmp_path / "model")
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "vocab_size": 610}
    config |= {"num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 8192}
    Path("model/config.json").write_text(json.dumps(config))
    write_records(tmp_path / "chats.jsonl", sums(200))
    Path("text.txt").write_text("".join(f"Line {n} of a text.\n" for n in range(4000)))


def planned(*overrides):
    return plan_job(load_config(list(overrides), "plan"))


def values(job):
    return flatten(asdict(job.config))


@pytest.mark.parametrize(
    ("overrides", "rate", "weight_decay"),
    [
        ([], 3e-3, 0.1),
        (["model.hidden_size=4096", "model.num_layers=1"], 3e-4, 0.1),
        ([TUNE], 2e-5, 0),
        ([TUNE, LORA], 3e-4, 0),
        ([TUNE, LORA, "optim=finetune"], 3e-4, 0),
        ([TUNE, LORA, "optim.lr=2e-5"], 2e-5, 0),
        ([TUNE, "optim=pretrain"], 3e-3, 0.1),
    ],
)
def test_the_optimizer_suits_the_weights(overrides, rate, weight_decay):
    optim = planned(*overrides).config.optim
    assert (optim.lr, optim.min_lr, optim.weight_decay) == (rate, rate / 10, weight_decay)


@pytest.mark.system
@pytest.mark.parametrize("data", [CHATS, TEXT])
def test_tuning_makes_one_pass_and_every_command_shows_the_same_job(data, capsys):
    job = planned(TUNE, data)
    train, tokens = job.config.train, job.corpus.training_tokens
    assert (train.epochs, train.global_batch_size) == (1, 8)
    assert train.steps == math.ceil(tokens / (8 * train.seq_len)) > 1
    if data == TEXT:
        assert 16 <= train.steps <= 32 and train.seq_len >= 256

    with pytest.raises(SystemExit, match="0"):
        run(["train", TUNE, data, "--cfg", "job"])
    assert flatten(yaml.safe_load(capsys.readouterr().out)) == values(job)
    assert values(fit_to_machine(load_config([TUNE, data], "verify"))) == values(job)
    for command in ("plan", "preview"):
        assert run([command, TUNE, data]) == 0
        output = capsys.readouterr().out
        assert f"train.steps={train.steps} train.seq_len={train.seq_len} " in output
        assert "optim.lr=2e-05" in output and f"Passes in the {train.steps} steps" in output


def test_a_default_row_holds_a_conversation_that_the_model_can_hold(tmp_path):
    write_records(tmp_path / "chats.jsonl", [chat(f"{n}" + " 1" * 2600, "Yes.") for n in range(4)])
    job = planned(TUNE, CHATS)
    assert 4096 < job.config.train.seq_len <= 8192 and not job.corpus.training[0].packing.cut


@pytest.mark.system
def test_the_data_is_checked_and_packed_for_the_row_that_its_text_chose(tmp_path):
    job = planned(TUNE, TEXT, "data.validation=[chats.jsonl]")
    assert job.corpus.validation[0].packing.seq_len == job.config.train.seq_len > 128
    assert planned(TUNE, TEXT).config.train.seq_len == job.config.train.seq_len
    evaluation = plan_job(load_config([TUNE, TEXT], "eval"), "eval")
    assert evaluation.config.train.seq_len == job.config.train.seq_len
    Path("short.txt").write_text("A line.\n" * 40)
    with pytest.raises(UserError, match=r"short\.txt has \d+ to train on"):  # as its resume would
        planned(TUNE, "data.sources=[text.txt,short.txt]")


def test_a_template_after_which_the_model_could_not_stop_is_refused():
    Path("plain.jinja").write_text("{% for m in messages %}{{ m.content }} END\n{% endfor %}")
    job = [TUNE, CHATS, "data.chat_template=plain.jinja"]
    with pytest.raises(UserError, match="would not learn to stop"):
        plan_job(load_config(job, "train"), "preview")
    shipped = load_config([TUNE, CHATS, "data.chat_template=pipeloom:chatml.jinja"], "train")
    assert not any("stop" in notice for notice in plan_job(shipped, "preview").notices)


def test_a_tuning_job_that_does_not_fit_recomputes():
    job = [TUNE, "train.seq_len=2048"]
    limit = f"parallel.memory_limit_gib={planned(*job).plan.peak_bytes * 0.99 / 2**30}"
    fitted = planned(*job, limit)
    assert fitted.setup.recompute != "none" and not fitted.plan.overflow
    assert planned(*job, limit, "parallel.recompute=none").plan.overflow


def test_trained_weights_get_the_reference_text_only_on_request():
    with pytest.raises(UserError, match="no data to train model on"):
        resolve_job(load_config([TUNE], "train"))
    assert plan_job(load_config([TUNE, "data.sources=[]"], "train"), "preview").corpus.training


def test_a_fresh_router_with_one_choice_keeps_its_weight_and_so_its_gradient():
    job = planned("model.moe.experts=4", "model.moe.top_k=1")
    assert not job.setup.architecture.moe.normalize and not job.notices
    with pytest.raises(UserError, match="the router would not learn"):
        planned("model.moe.experts=4", "model.moe.top_k=1", "model.moe.normalize=true")
    assert planned("model.moe.experts=4").setup.architecture.moe.normalize


def test_an_option_of_scaled_rope_is_named_without_scaling():
    job = [
        "model.family=deepseek_v3",
        "model.moe.experts=4",
        "+model.options.rope_mscale_all_dim=1",
    ]
    (notice,) = planned(*job).notices
    assert "rope_mscale_all_dim has no effect" in notice
    assert not planned(*job, "model.rope.kind=linear", "model.rope.factor=2").notices


@pytest.mark.parametrize(
    "override",
    [
        "model.num_layers=100000000",
        "model.mtp_layers=100000000",
        "parallel.layout=Et*99999L",
        "parallel.pp=100000000",
        "parallel.dp=100000000",
        "parallel.cp=1000000000000",
        "parallel.virtual_stages=100000000",
        "train.seq_len=10000000000",
        "train.global_batch_size=1000000000000",
        pytest.param("data.sources=" + "[" * 3000 + "]" * 3000, id="brackets"),
    ],
)
def test_a_setting_past_its_limit_is_refused(override):
    with pytest.raises(UserError, match=r"at most|less than|more than|limit"):
        planned(override)


@pytest.mark.parametrize("key", ["model.init_from", "checkpoint.load", slow("data.sources")])
@pytest.mark.parametrize("name", ["./a\x1b[2Jb", "https://me:hunter2@example.invalid/a"])
def test_an_error_has_no_control_character_and_no_password(cli, key, name):
    output = cli("train", f"{key}={name}", status=2, env={"HF_HUB_OFFLINE": "1"}).output
    assert "\x1b" not in output and "hunter2" not in output
    assert "a\\x1b[2Jb" in output or "***@example.invalid" in output


@pytest.fixture
def released(tmp_path):
    """A chat run that the release began from a published model, with all defaults of its time."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return flatten(yaml.safe_load(Path("run/config.yaml").read_text()))


@pytest.mark.parametrize(
    "command", [["resume", "run"], slow(["train", "model.init_from=base", CHATS, "run.dir=run"])]
)
def test_a_run_of_the_release_goes_on_with_its_own_settings_and_samples(released, cli, command):
    assert "train.compile" not in cli(*command, "train.exit_at_step=4").output
    expected = json.loads(Path("expected.json").read_text())
    for found, row in zip(runs.results(Path("run")), expected, strict=True):
        assert {key: found[key] for key in row} == pytest.approx(row, rel=1e-5)


def test_a_key_that_is_left_out_keeps_the_runs_value_unless_it_spreads_the_job(released):
    now = values(planned("run.dir=run"))
    changed = {key for key in released if now[key] != released[key]}
    assert changed - {"train.compile"} == {
        *("run.dir", "train.exit_at_step", "parallel.pp", "parallel.layout"),
    }
    assert (now["optim.lr"], now["train.steps"], now["checkpoint.keep"]) == (3e-3, 100, 0)
    assert planned("run.dir=run", "checkpoint.keep=1").config.checkpoint.keep == 1


def test_the_command_that_began_from_a_checkpoint_resumes_whatever_model_it_names(released):
    assert planned("run.dir=run", "checkpoint.load=first", TUNE).origin.kind == "resume"
    with pytest.raises(UserError, match=r"checkpoint\.load=first would not be read"):
        resolve_job(load_config(["run.dir=run", "checkpoint.load=first", TUNE], "train"))


def test_a_checkpoints_weights_alone_are_tuned_and_its_whole_state_goes_on(released):
    whole = values(planned("checkpoint.load=run"))
    assert (whole["optim.lr"], whole["data.sources"]) == (3e-3, ["chats.jsonl"])
    tuned = values(planned("checkpoint.load=run", "checkpoint.weights_only=true", CHATS))
    assert (tuned["optim.lr"], tuned["train.epochs"]) == (2e-5, 1)
