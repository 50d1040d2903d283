"""Runs of DPO, of a reward model and of distillation, through the commands."""

import json
import math
import os
import shutil
import signal
from functools import partial

import peft
import pytest
import torch
import transformers

from pipeloom.settings.overrides import load_config
from support.errors import UserError
from support.text import printable
from tests.checkpoint.huggingface.models import CASES, random_model
from tests.checkpoint.runs import flip_byte
from tests.data.chat.helpers import chat, write_records
from tests.marks import slow
from tests.processes import ROOT
from tests.training import faults, runs
from tests.training.jobs import metrics
from tests.training.test_against_trl import CHATS, saved_model
from training.job.resolve import plan_job

PAIRS = [{"question": f"{n}?", "chosen": "yes", "rejected": "no" * (n % 3 + 1)} for n in range(40)]
JOB = [
    "model.init_from=model", "data.sources=[pairs.jsonl]", "train.seq_len=96", "optim.lr=1e-3",
    "train.global_batch_size=2", "train.steps=4", "train.eval_every=4",
    "optim.decay_style=constant", "optim.warmup_steps=0",
]  # fmt: skip


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "pairs.jsonl", PAIRS)
    return saved_model(tmp_path / "model")


def curve(run_dir):
    return [
        pytest.approx([row["loss"], row["reward_margin"]], abs=2e-4) for row in metrics(run_dir)
    ]


def test_dpo_starts_at_ln_2_and_keeps_its_reference_in_any_shape(cli, tmp_path, files):
    cli("train", *JOB, "parallel.pp=2", "checkpoint.every=1", "checkpoint.keep=0", "run.dir=one")
    first, *_, last = rows = metrics(tmp_path / "one")
    assert (first["loss"], first["initial_val_loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert last["val_loss"] < 0.6 and last["val_reward_accuracy"] == last["reward_accuracy"] == 1
    runs.copy_until(2, tmp_path / "one", tmp_path / "run")
    (tmp_path / "model").rename(tmp_path / "gone")
    cli("resume", "run", "parallel.pp=1", "parallel.cp=2")
    assert [[row["loss"], row["reward_margin"]] for row in rows] == curve(tmp_path / "run")
    scores = json.loads(cli("eval", "run").stdout.splitlines()[-1])
    assert (
        scores["loss"] == pytest.approx(last["val_loss"], abs=2e-4) and "perplexity" not in scores
    )
    assert "needs its first weights" in cli("resume", "run", "train.steps=8", status=2).stderr
    flip_byte(runs.checkpoint(tmp_path / "run", 4) / "reference.safetensors")
    assert "reference.safetensors fails" in cli("inspect", "run", status=None).output


@pytest.mark.parametrize("origin", [slow("model"), "adapter", slow("checkpoint"), slow("fresh")])
def test_a_longer_run_scores_its_new_pairs_with_the_first_weights(cli, tmp_path, files, origin):
    job = [*JOB, "train.eval_every=0"]
    if origin == "adapter":
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained("model"), config
        ).save_pretrained("adapter")
        job += ["model.init_from=adapter"]
    elif origin == "checkpoint":
        cli("train", *job, "model.lora.rank=2", "run.dir=before")
        job += ["checkpoint.load=before", "checkpoint.weights_only=true"]
    elif origin == "fresh":
        job += ["model.init_from=null", "model.num_layers=1", "train.seq_len=256"]
    cli("train", *job, "run.dir=one")
    cli("train", *job, "train.steps=2", "run.dir=run")
    cli("resume", "run", "train.steps=4", "parallel.tp=2")
    rows = metrics(tmp_path / "one")
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) != rows[-1]["loss"]
    assert [[row["loss"], row["reward_margin"]] for row in rows] == curve(tmp_path / "run")


def signal_while_scoring():
    from parallel.engine import Engine

    faults.before(Engine, "predict", lambda *_: os.kill(os.getpid(), signal.SIGUSR1))


@pytest.mark.system
def test_a_job_that_is_stopped_while_it_scores_keeps_its_scores(cli, tmp_path, files):
    for _ in range(2):
        stopped = cli("train", *JOB, "run.dir=run", setup=signal_while_scoring)
        assert "Stopped after step 0" in stopped.stdout
    cli("train", *JOB, "run.dir=run")
    cli("train", *JOB, "run.dir=one")
    assert runs.results(tmp_path / "run") == runs.results(tmp_path / "one")


def test_preview_names_the_sides(cli, files):
    shown = cli("preview", *JOB, "--rows", "1").stdout
    assert shown.index("Chosen:") < shown.index("⟦yes<|im_end|>") < shown.index("Rejected:")
    assert "38 pairs in" in shown and "objective.kind=dpo" in shown


@pytest.mark.parametrize("lora", [0, slow(2)])
def test_a_reward_models_export_scores_as_it_was_trained(cli, tmp_path, files, lora):
    write_records(tmp_path / "held.jsonl", CHATS)
    job = [*JOB, "objective.kind=reward", "data.validation=[held.jsonl]", "train.seq_len=192"]
    cli("train", *job, f"model.lora.rank={lora}", "parallel.pp=2", "run.dir=run")
    cli("export", "run", "out")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, tokenizer = load("out"), transformers.AutoTokenizer.from_pretrained("out")

    def loss_of(model):
        texts = [each["prompt"] + each[side] for each in CHATS for side in ("chosen", "rejected")]
        ids = [tokenizer.apply_chat_template(text, return_tensors="pt") for text in texts]
        scores = torch.cat([model(**each).logits[0] for each in ids])
        return -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean().item()

    expected = pytest.approx(metrics(tmp_path / "run")[-1]["val_loss"], abs=1e-5)
    assert loss_of(model) == expected
    again = cli("eval", "model.init_from=out", "data.validation=[held.jsonl]").stdout
    assert json.loads(again.splitlines()[-1])["loss"] == expected
    if lora:
        cli("export", "run", "adapter", "--adapter")
        base = load("model", num_labels=1, pad_token_id=model.config.pad_token_id)
        assert loss_of(peft.PeftModel.from_pretrained(base, "adapter")) == expected


@pytest.mark.parametrize("rows", [300, slow(257)])
def test_a_teacher_of_another_family_and_padding_teaches_in_any_shape(cli, tmp_path, rows):
    teacher = random_model(
        "qwen3_moe", **CASES["qwen3_moe"][1] | {"vocab_size": rows, "num_experts": 4}
    )
    teacher.save_pretrained(tmp_path / "teacher")
    job = ["objective.teacher=teacher", "objective.teacher_weight=1", "model.vocab_size=264"]
    cli(*runs.train("one", *job, "run.dir=one"))
    cli(*runs.train("zbv", *job, "train.exit_at_step=2"))
    cli(
        "resume", "run", "parallel.pp=1", "parallel.schedule=1f1b", "parallel.tp=2", "parallel.ep=2"
    )
    runs.assert_close(tmp_path / "run", tmp_path / "one")
    lines = metrics(tmp_path / "one")
    assert lines[-1]["loss"] == lines[-1]["teacher_kl"] < lines[0]["teacher_kl"]


@pytest.mark.system
def test_the_plan_counts_the_teacher(tmp_path):
    teacher = random_model("llama", hidden_size=128)
    teacher.save_pretrained(tmp_path)
    job = ["parallel.pp=2", "model.vocab_size=261"]
    plain, taught = (
        plan_job(load_config([*job, *more], "plan")).plan
        for more in ([], [f"objective.teacher={tmp_path}"])
    )
    weights = [sum(rank.weights for rank in plan.memory) for plan in (plain, taught)]
    assert weights[1] - weights[0] == 4 * teacher.num_parameters()
    assert taught.memory[1].buffers - plain.memory[1].buffers >= 32 * 64 * 128 * 4
    assert taught.step_seconds > plain.step_seconds


@pytest.mark.parametrize(
    "overrides",
    [
        "objective.kind=dpo parallel.tp=2",
        slow("objective.kind=reward parallel.cp=2 model.lora.rank=2"),
        slow("objective.teacher=model parallel.pp=2 model.vocab_size=257 model.ffn_size=30000"),
        slow(f"plugins=[{ROOT}/examples/focal_loss.py] objective.kind=focal parallel.tp=2"),
    ],
)
def test_verify_takes_the_objective(cli, tmp_path, overrides):
    random_model("llama", hidden_size=512).save_pretrained(tmp_path / "model")
    assert "OK: equal" in cli("verify", "model.num_layers=2", *overrides.split()).stdout


@pytest.mark.system
def test_a_plug_ins_objective_takes_its_options_and_a_callback_ends_the_run(cli, tmp_path):
    (tmp_path / "stop.py").write_text(
        "from pipeloom.extend import Plugin, StopRun\n"
        "def enough(metrics):\n"
        "    if metrics['step'] == 2:\n"
        "        raise StopRun('good enough')\n"
        "plugin = Plugin(callbacks=[enough])\n"
    )
    plugins = f"plugins=[stop.py,{ROOT}/examples/focal_loss.py]"
    focal = runs.train("pp", plugins, "objective.kind=focal", "objective.options.gamma=0")
    assert "good enough" in cli(*focal).stdout
    assert runs.saved_steps(tmp_path / "run") == [2]
    cli("resume", "run", plugins)
    cli(*runs.train("pp", "run.dir=plain"))
    runs.assert_close(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("objective.kind=lm", "this is a preference pair"),
        ("objective.kind=reward objective.beta=1", "objective.beta has no effect"),
        ("objective.label_smoothing=0.1", "no effect with objective.loss=sigmoid"),
        ("objective.options.x=1", "objective.options.x has no effect"),
        ("optim.z_loss=0.1", "optim.z_loss has no effect"),
        ("objective.kind=ppo", "must be one of auto, lm"),
        ("objective.kind=distill", "needs a teacher"),
        ("objective.teacher=model model.init_from=null", "has other tokens"),
        ("data.sources=[pairs.jsonl,chats.jsonl]", "no preference pair"),
        ("train.seq_len=8", "no pair of pairs.jsonl fits"),
        ("data.mask_documents=false", "see each other"),
        ("objective.kind=reward model.mtp_layers=1", "no head for multi-token layers"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, files, overrides, words):
    write_records(tmp_path / "chats.jsonl", [chat("a", "b")])
    with pytest.raises(UserError, match=words):
        plan_job(load_config([*JOB, *overrides.split()], "plan"))


@pytest.mark.system
def test_a_run_keeps_its_objective(cli, tmp_path, files):
    """ms-swift's pairs are also conversations, which a run may have been trained on."""
    records = [chat(f"{n}?", "yes") | {"rejected_response": "no"} for n in range(20)]
    write_records(tmp_path / "pairs.jsonl", records)
    cli("train", *JOB, "objective.kind=lm", "train.exit_at_step=1", "run.dir=run")
    refused = cli("resume", "run", "objective.kind=dpo", status=2).stderr
    assert "checkpoint.weights_only=true" in refused
    cli("resume", "run", "objective.kind=auto")
    assert not any("reward_margin" in row for row in metrics(tmp_path / "run"))


@pytest.mark.parametrize(
    "shape", ["parallel.pp=2 parallel.tp=2", slow("parallel.dp=2 parallel.cp=2")]
)
def test_greedy_generation_is_that_of_transformers(cli, files, shape):
    model, tokenizer = files
    prompts, expected = ["What is a loop?", "No"], []
    for prompt in prompts:
        asked = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**ids, max_new_tokens=12, do_sample=False)[
            0, ids.input_ids.shape[1] :
        ]
        expected += [f"> {prompt}", printable(tokenizer.decode(reply))]
    options = [word for prompt in prompts for word in ("--prompt", prompt)]
    said = cli("generate", "model.init_from=model", *shape.split(), *options, "--max-tokens", 12)
    assert said.stdout == "\n".join([*expected, ""])


def test_generate_takes_a_run_without_its_data(cli, tmp_path, files):
    cli("train", *JOB, "train.steps=1", "train.eval_every=0", "run.dir=run")
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "pairs.jsonl").unlink()
    say = partial(cli, "generate", "run", "--prompt", "Hi", "--max-tokens", 5, "--temperature", 1)
    assert say("--seed", 1).stdout == say("--seed", 1, "parallel.tp=2").stdout != say().stdout


def test_a_plug_ins_own_default_is_in_the_saved_settings(tmp_path, files):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom pipeloom.extend import PairObjective, Plugin\n"
        "@dataclass(frozen=True)\nclass Mine(PairObjective):\n    beta: float = 5.0\n"
        "plugin = Plugin(objectives={'mine': Mine})\n"
    )
    job = plan_job(load_config([*JOB, "plugins=[mine.py]", "objective.kind=mine"], "plan"))
    assert job.objective.beta == job.config.objective.beta == 5


@pytest.mark.parametrize(("key", "has_template"), [("prompt", False), ("question", True)])
def test_only_a_base_model_that_saw_a_chat_template_keeps_one(tmp_path, files, key, has_template):
    write_records(
        tmp_path / "pairs.jsonl", [{key: f"{n}?", "chosen": "a", "rejected": "b"} for n in range(9)]
    )
    job = plan_job(
        load_config([*JOB, "data.tokenizer=bytes", "train.seq_len=256"], "train"), "train"
    )
    assert ("chat_template.jinja" in job.tokenizer_files) == has_template


def test_weights_are_not_scored_against_themselves(cli, files):
    done = cli("eval", "model.init_from=model", "data.validation=[pairs.jsonl]", status=2)
    assert "no reference but itself" in done.stderr
