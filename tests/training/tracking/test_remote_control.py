"""W&B starts, names and stops jobs: `wandb agent`, WANDB_RUN_ID and the Stop button."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from checkpoint.folders import step_folders
from checkpoint.manifest import read_manifest
from tests.processes import ROOT
from tests.training.jobs import ENDLESS, JOB, metrics
from tests.training.tracking.runs import Run
from tests.training.tracking.wandb_files import records

SWEEP = ROOT / "examples/sweep.yaml"


def saved(run_dir):
    return read_manifest(step_folders(run_dir)[0]).state


def last_config(server):
    config = json.loads([sent["config"] for sent in server.upserts if sent.get("config")][-1])
    return {key: entry["value"] for key, entry in config.items()}


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """What `wandb agent` sets, but for the id."""
    (tmp_path / "trial.yaml").write_text("optim.lr: {value: 0.01}")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "trial.yaml"))
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_PROJECT", "swept")


@pytest.mark.system
def test_the_real_agent_runs_a_trial_of_the_example_sweep(tmp_path, server):
    sweep = yaml.safe_load(SWEEP.read_text())
    at = sweep["command"].index("train.steps=100")
    sweep["command"][at : at + 1] = [
        "train.steps=2",
        "train.seq_len=16",
        "model.hidden_size=16",
        "model.num_layers=1",
    ]
    server.sweep = yaml.safe_dump(sweep)
    values = {key: entry["values"][-1] for key, entry in sweep["parameters"].items()}
    arguments = {key: {"value": value} for key, value in values.items()}
    program = str(ROOT / sweep["program"])
    server.trials = [{"type": "run", "run_id": "trial1", "program": program, "args": arguments}]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # the agent runs `python`
    agent = subprocess.run(
        [sys.executable, "-m", "wandb", "agent", "--count=1", "team/swept/sweep1"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (server.runs, server.exit_codes) == ({"trial1"}, [0]), agent.stdout + agent.stderr
    assert (server.upserts[0]["sweep"], server.upserts[0]["project"]) == ("sweep1", "swept")
    (run_dir,) = (tmp_path / "outputs").iterdir()
    state, config = saved(run_dir), last_config(server)
    assert state.run_id == "trial1"
    for key, value in values.items():
        group, name = key.split(".")
        assert config[key] == config[group][name] == state.config[group][name] == value
    goal = sweep["metric"]["name"]
    assert server.summary[goal] == metrics(run_dir)[-1][goal]


@pytest.mark.system
def test_a_trial_goes_under_the_agent_s_id_and_sweep(cli, tmp_path, server, trial):
    variables = {"WANDB_RUN_ID": "trial1", "WANDB_TAGS": ""}  # an empty one counts as unset
    finished = cli("train", *JOB, "optim.lr=0.01", "run.dir=run", env=variables)
    assert "is not used" not in finished.output
    assert (server.runs, saved(tmp_path / "run").run_id) == ({"trial1"}, "trial1")
    assert (server.upserts[0]["sweep"], server.upserts[0]["project"]) == ("sweep1", "swept")
    config = last_config(server)
    assert config["optim.lr"] == config["optim"]["lr"] == 0.01


def test_a_resumed_run_keeps_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "other")
    (note,) = Run(tmp_path, last_step=2).train_to(3).finish().notes
    assert "WANDB_RUN_ID=other is not used" in note
    assert [head.run_id for head in records(tmp_path, "run")] == ["run1"]


def test_a_trial_does_not_resume_the_one_before(cli, trial):
    job = ["train", *JOB, "run.dir=run", "wandb.mode=disabled"]
    cli(*job, "train.exit_at_step=1", env={"WANDB_RUN_ID": "trial1"})
    assert "Leave run.dir unset" in cli(*job, env={"WANDB_RUN_ID": "trial2"}, status=2).stderr


@pytest.mark.system
def test_the_stop_button_saves_and_stops(start, tmp_path, server):
    """W&B's client looks for it every 15 s."""
    run_dir = tmp_path / "run"
    command = start("train", *ENDLESS)
    command.wait_until(lambda: "W&B run:" in command.output)
    server.stopped = True
    finished = command.finish()
    assert finished.status == 0 and "stopped in W&B" in finished.output, finished.output
    assert saved(run_dir).step == metrics(run_dir)[-1]["step"] == server.history[-1]["step"]
    assert server.exit_codes == [0]
