"""Each example, through the commands that its plug-in gets for nothing."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
import transformers

from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.weights import fetch_weights
from model.layout import Block
from parallel.planner import model_flops
from pipeloom.settings.overrides import load_config
from tests.checkpoint.huggingface import models
from tests.one_process import OneProcess, import_weights, random_samples, tiny
from tests.processes import ROOT
from tests.training import runs
from tests.training.runs import JOB, parallel, train
from training.job.plugins import load_plugins
from training.job.resolve import plan_job

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
MULTIPLIERS = {
    "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}  # fmt: skip


def using(name):
    return f"plugins=[{ROOT}/examples/{name}.py]"


def catalog(name):
    return load_plugins([f"{ROOT}/examples/{name}.py"]).catalog


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.stem != "grpo"], ids=lambda e: e.stem)
def test_the_command_at_its_top_can_be_planned(example, monkeypatch):
    monkeypatch.chdir(ROOT)
    (line,) = [line for line in example.read_text().splitlines() if line.startswith("pipeloom ")]
    job = plan_job(load_config(shlex.split(line)[2:], "train"))
    assert job.plugins.sources == (f"examples/{example.name}",)


def test_the_part_computes_its_formula():
    model = OneProcess(tiny(num_layers=1, mlp="squared_relu", catalog=catalog("squared_relu")))
    seen, mlp = [], model.stage.layers["0"].mlp
    mlp.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    model.backward(random_samples(2, 5, 101)[0])
    x, _, shortcuts, output = seen
    up, down = (model.weights[f"layers.0.mlp.{name}_proj.weight"] for name in ("up", "down"))
    assert up.shape == (64, 16)
    torch.testing.assert_close(output, shortcuts.residual + (x @ up.T).relu() ** 2 @ down.T)


PART = [using("squared_relu"), "model.mlp=squared_relu", "model.options.expansion=3"]


def test_the_part_is_planned_from_its_spec():
    plain, own = (plan_job(load_config([*JOB, *more], "plan")) for more in ([], PART))
    added = 2 * 16 * 48 - 3 * 16 * 22  # in each of two layers and the multi-token one
    assert own.plan.parameters[0] - plain.plan.parameters[0] == 3 * added
    flops = [model_flops(job.setup, [Block("t", 0)]) for job in (plain, own)]
    assert flops[1] - flops[0] == pytest.approx(6 * added * 4 * 8)


def test_the_part_is_verified_under_tp_and_a_split_backward(cli):
    settings = [*parallel("zbv"), *parallel("tp"), "parallel.recompute=full"]
    assert "OK: equal to one process" in cli("verify", *JOB, *PART, *settings).stdout


@pytest.mark.system
def test_the_part_resumes_in_another_shape_but_never_without_its_plugin(cli, tmp_path):
    cli(*train("one", *PART, "run.dir=unbroken"))
    cli(*train("tp", *PART, "train.exit_at_step=2"))
    assert "mlp=squared_relu" in cli("inspect", "run").stdout
    for command in (train("pp"), ["export", "run", "out"], ["eval", "run.dir=run"]):
        error = cli(*command, status=2).stderr
        assert "needs a plug-in for model.mlp=squared_relu" in error and "squared_relu.py" in error
    cli(*train("dp-optimizer", *PART))
    runs.assert_close(tmp_path / "run", tmp_path / "unbroken")


def test_granite_is_imported_as_transformers_computes_it(tmp_path):
    theirs = models.random_model("granite", **MULTIPLIERS, tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path)
    architecture = read_pretrained(tmp_path, catalog=catalog("granite")).architecture
    ours = OneProcess(architecture)
    import_weights(fetch_weights(tmp_path, architecture), ours.pieces, architecture.catalog)
    models.assert_same_function(ours, theirs)
    models.assert_same_on_packed_documents(ours, theirs)


@pytest.mark.system
def test_granite_is_trained_under_tp_and_exported(cli, tmp_path):
    options = [f"model.options.{name}={value}" for name, value in MULTIPLIERS.items()]
    granite = [using("granite"), "model.family=granite", *options]
    cli(*train("tp", *granite, "model.mtp_layers=0", "model.max_positions=256"))
    assert "--plugin FILE" in cli("export", "run", "out", status=2).stderr
    cli("export", "run", "out", "--plugin", ROOT / "examples/granite.py")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(theirs).__name__ == "GraniteForCausalLM"

    shape = {"num_heads": 2, "num_kv_heads": 2, "head_dim": 8, "vocab_size": 257, "num_layers": 2}
    architecture = tiny(**shape, family="granite", tie_embeddings=True, options=MULTIPLIERS)
    ours = OneProcess(replace(architecture, catalog=catalog("granite")))
    saved = runs.tensors(runs.checkpoint(tmp_path / "run", runs.STEPS), ["weight"])
    for name, weight in ours.weights.items():
        weight.copy_(torch.from_numpy(saved["weight", name]))
    models.assert_same_function(ours, theirs)


@pytest.mark.system
def test_the_schedule_is_planned_and_verified(cli):
    job = [*JOB, using("v_shaped"), "parallel.schedule=v_shaped", "parallel.pp=2"]
    plan = json.loads(cli("plan", "--json", *job).stdout)
    first = "".join(block for stage in plan["ranks"][0]["stages"] for block in stage)
    assert plan["schedule"] == "v_shaped" and first[0] + first[-1] == "EL"
    assert "OK: equal to one process" in cli("verify", *job).stdout


@pytest.mark.parametrize(("pp", "stages", "microbatches"), [(1, 2, 1), (3, 2, 7), (4, 4, 2)])
def test_the_schedule_runs_any_shape(pp, stages, microbatches):
    shape = [f"parallel.pp={pp}", f"parallel.virtual_stages={stages}", "model.num_layers=16"]
    batch = ["train.micro_batch_size=1", f"train.global_batch_size={microbatches}"]
    job = [using("v_shaped"), "parallel.schedule=v_shaped", *shape, *batch]
    assert plan_job(load_config(job, "plan")).plan.program.stage_ranks[-1] == 0


@pytest.mark.system
def test_the_callback_speaks_once_of_each_spike(cli):
    rising = ["optim.lr=30", "optim.warmup_steps=0", "train.steps=2"]
    assert cli(*train("pp", using("spike_alarm"), *rising)).stdout.count("Spike at step 2") == 1
    assert "Spike" not in cli(*train("one", using("spike_alarm"), "run.dir=calm")).stdout
