"""Runs with Muon, and with a plug-in's optimizer."""

import json

import pytest

from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.marks import slow
from tests.processes import ROOT
from tests.training import runs
from training.job.resolve import plan_job

MUON = "optim.kind=muon"
LION = f"plugins=[{ROOT}/examples/lion.py] optim.kind=lion"


@pytest.mark.parametrize(
    ("keys", "shape"), [(MUON, "tp"), slow(MUON, "all-full"), slow(LION, "dp4")]
)
def test_a_checkpoint_has_one_moment_and_resumes_in_any_shape(cli, tmp_path, keys, shape):
    cli(*runs.train("one", *keys.split(), "checkpoint.every=2", "run.dir=one"))
    runs.copy_until(1, tmp_path / "one", tmp_path / "run")
    cli(*runs.train(shape, *keys.split()))
    expected = runs.results(tmp_path / "one")
    assert runs.results(tmp_path / "run") == [pytest.approx(row, rel=1e-4) for row in expected]
    kinds = json.loads((runs.checkpoint(tmp_path / "run", 4) / "manifest.json").read_text())[
        "kinds"
    ]
    assert set(kinds["layers.0.mlp.up_proj.weight"]) == {"weight", "momentum"}
    assert ("exp_avg_sq" in kinds["embedding.weight"]) == (keys == MUON)
    refusal = cli(*runs.train("one", "optim.kind=adamw"), status=2).stderr
    assert "none for adamw" in refusal and "checkpoint.weights_only=true" in refusal


def skip_the_last_round():
    from parallel.weights.matrices import WholeMatrices

    step = WholeMatrices.step

    def faulty(matrices, lr):
        matrices._rounds = matrices._rounds[: -1 if matrices._group else None]
        step(matrices, lr)

    WholeMatrices.step = faulty


def test_verify_compares_the_update(cli):
    job = ["verify", MUON, "model.num_layers=1", "parallel.tp=2", "train.global_batch_size=4"]
    assert "Worst updates" in cli(*job).stdout
    assert "MISMATCH" in cli(*job, setup=skip_the_last_round, status=1).stdout


def test_the_plan_has_less_state_and_a_little_more_time():
    job = ["+experiment=llama3_70b", "cluster.gpu=H100"]
    adamw, muon = (plan_job(load_config([*job, *more], "plan")).plan for more in ([], [MUON]))
    assert muon.memory[1].optimizer == pytest.approx(adamw.memory[1].optimizer * 2 / 3, rel=0.01)
    assert 1.001 < muon.step_seconds / adamw.step_seconds < 1.05


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optim.momentum=0.9", "no effect with optim.kind=adamw"),
        (f"{MUON} model.lora.rank=2", "adapters stay on AdamW"),
        (f"{MUON} model.lora.rank=2 model.quantize=nf4", "adapters stay on AdamW"),
    ],
)
def test_settings_without_an_effect_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        plan_job(load_config(overrides.split(), "plan"))
