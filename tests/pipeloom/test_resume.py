"""`pipeloom resume RUN` and `pipeloom eval RUN`."""

import json
import os
import shlex
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest

from conf.values import flatten, with_keys
from pipeloom.cli import run
from pipeloom.settings.overrides import load_config, parse_options
from pipeloom.settings.saved_run import load_run
from support.errors import UserError
from support.log import held_back
from tests.data.helpers import save_tokenizer, train_tokenizer
from tests.marks import slow
from tests.training import runs
from training.job.resolve import plan_job
from training.job.saved import write_note
from training.saved_config import read_config, write_config

TEXT = "".join(f"Line {number} of a text to train on.\n" for number in range(200))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Writes a run's folder with no rank. It began in `project`, and we are `elsewhere`."""
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()

    def saved(*overrides, noted=True, steps=(), settled=None):
        monkeypatch.chdir(tmp_path / "project")
        folder = tmp_path / "project/outputs/lr=1"
        folder.mkdir(parents=True)
        for step in steps:
            runs.checkpoint(folder, step).mkdir(parents=True)
            (runs.checkpoint(folder, step) / "manifest.json").touch()
        job = plan_job(load_config(list(overrides), "train"))
        config = with_keys(job.config, {"run.dir": str(folder), **(settled or {})})
        write_config(folder, config)
        if noted:
            made = flatten(asdict(config))
            write_note(folder, {key: (job.derived[key][0], made[key]) for key in job.derived})
        monkeypatch.chdir(tmp_path / "elsewhere")
        return str(folder)

    return saved


def loaded(folder, *overrides):
    return load_run(folder, parse_options([folder, *overrides], "resume"), "resume")


@pytest.fixture
def printed(monkeypatch):
    """The settings that a command would resolve. These runs have no real checkpoint."""
    seen = []
    for command in ("resume", "eval"):
        name = f"pipeloom.commands.{command}.print_settings"
        monkeypatch.setattr(name, lambda configs, *_: seen.extend(configs))

    def printed(*words):
        assert run([*words, "--cfg", "job"]) == 0
        return flatten(asdict(seen.pop()))

    return printed


def test_steps_that_are_edited_in_a_runs_config_overrule_what_gave_them(saved):
    folder = Path(saved("train.tokens=10240"))
    assert plan_job(loaded(str(folder)).config).config.train.steps == 5
    text = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(text.replace("  steps: 5\n", "  steps: 500\n"))
    assert plan_job(loaded(str(folder)).config).config.train.steps == 500


@pytest.mark.parametrize("noted", [True, False])
def test_the_split_is_derived_again_and_the_rate_is_not(saved, noted):
    config = loaded(saved(noted=noted), "parallel.pp=2", "parallel.dp=2", "train.steps=200").config
    config = plan_job(config).config
    assert (config.parallel.layout, config.parallel.shard) == ("Et*4|t*4L", "optimizer")
    assert (config.train.steps, config.optim.warmup_steps) == (200, 10)


@pytest.mark.parametrize("noted", [True, False])
def test_a_run_from_two_nodes_of_gpus_goes_on_without_them(saved, noted):
    there = {"train.device": "cuda", "train.precision": "bf16", "parallel.dp": 8}
    there |= {"launch.nnodes": 2, "launch.rendezvous": "node0:1", "parallel.shard": "optimizer"}
    with held_back() as notices:
        found = loaded(saved(noted=noted, settled=there))
    job = plan_job(found.config)
    assert (job.setup.device, job.setup.precision, job.setup.world_size) == ("cpu", "fp32", 1)
    assert job.config.launch.rendezvous is None and "on 2 nodes" in notices[0]


def test_what_was_chosen_or_edited_stays(saved):
    folder = saved("parallel.pp=2", "parallel.layout=Et|t*7L", "train.precision=fp32")
    write_config(Path(folder), with_keys(read_config(Path(folder)), {"parallel.dp": 2}))
    config = loaded(folder, "optim=finetune").config
    assert (config.parallel.layout, config.parallel.dp) == ("Et|t*7L", 2)
    assert config.train.precision == "fp32"
    assert config.optim.lr == load_config(["optim=finetune"], "train").optim.lr


@pytest.mark.parametrize(("given", "kept"), [([], None), (["parallel.scored_share=0.3"], 0.3)])
def test_the_scored_share_follows_the_data_unless_it_was_given(saved, given, kept):
    folder = saved(*given, settled={"parallel.scored_share": 0.3})
    assert loaded(folder).config.parallel.scored_share == kept


@pytest.mark.system
def test_a_search_is_repeated_and_the_old_cluster_is_named(saved):
    cluster = ["cluster.gpus=2", "cluster.network_gbps=25"]
    with held_back() as notices:
        found = loaded(saved("parallel=auto", "model.num_layers=2", *cluster), "cluster.gpus=4")
    assert plan_job(found.config).setup.world_size == 4
    assert any("had cluster.network_gbps=25" in notice for notice in notices)
    assert {"pp", "tp", "recompute", "layout"} <= set(found.config.parallel.search)


def test_a_wsd_runs_decay_is_not_taken_for_another_styles(saved):
    folder = saved("optim.decay_style=wsd", "optim.decay_steps=7")
    assert loaded(folder).config.optim.decay_steps == 7
    assert loaded(folder, "optim.decay_style=cosine").config.optim.decay_steps is None
    copied = load_config([f"--config-path={folder}", "optim.decay_style=cosine"], "train")
    with pytest.raises(UserError, match="decay_steps=7 may be meant for another style"):
        plan_job(copied)


@pytest.mark.system
def test_a_derived_decay_follows_a_new_length(saved):
    config = loaded(saved("optim.decay_style=wsd"), "train.steps=500").config
    assert plan_job(config).config.optim.decay_steps == 50


def test_a_launcher_decides_the_copies(saved, monkeypatch):
    folder = saved("parallel.dp=2", "launch.max_restarts=1")
    for name, value in {"RANK": 0, "WORLD_SIZE": 4, "MASTER_ADDR": "a", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert plan_job(loaded(folder).config).setup.dp == 4


@pytest.mark.system
def test_the_runs_paths_and_typed_paths_start_in_their_own_folders(saved, tmp_path):
    (tmp_path / "project/a.txt").touch(), (tmp_path / "elsewhere/a.txt").touch()
    folder = saved("data.sources=[{path:a*.txt,weight:2}]")
    found = loaded(folder, "data.validation=[a.txt]")
    assert found.folder == tmp_path / "project"
    assert found.config.data.validation == [str(tmp_path / "elsewhere/a.txt")]

    moved = (tmp_path / "project").rename(tmp_path / "moved")
    folder = str(moved / "outputs/lr=1")
    assert loaded(folder).folder == tmp_path / "elsewhere"
    (tmp_path / "elsewhere/a.txt").unlink()
    with pytest.raises(UserError, match=r"cannot find a\*.txt.*\n.*give data.sources"):
        loaded(folder)


@pytest.mark.parametrize(("stop", "kept"), [(2, None), (3, 3)])
def test_only_a_stop_that_was_reached_is_lifted(saved, printed, stop, kept):
    folder = saved(f"train.exit_at_step={stop}", steps=[2])
    assert printed("resume", folder)["train.exit_at_step"] == kept


def test_an_older_checkpoint_is_evaluated_or_branched_and_never_rewound(saved, printed):
    older = str(runs.checkpoint(Path(saved("train.seq_len=32", steps=(1, 2))), 1))
    with pytest.raises(UserError, match=r"add run\.dir=NEW_FOLDER"):
        run(["resume", older])
    for config in printed("eval", older), printed("resume", older, "run.dir=new"):
        assert (config["checkpoint.load"], config["train.seq_len"]) == (older, 32)
    assert config["run.dir"] == str(Path("new").absolute())


@pytest.mark.parametrize("command", ["resume", "eval"])
def test_plugins_must_be_named_again(saved, printed, tmp_path, command):
    (tmp_path / "project/my part.py").write_text("raise SystemExit")
    folder = saved(steps=[2], settled={"plugins": ["my part.py"]})
    with pytest.raises(UserError, match="loads no code by itself") as refusal:
        run([command, folder, "train.seed=5"])
    config = printed(*shlex.split(str(refusal.value).partition("trust them: pipeloom")[2]))
    assert config["plugins"] == [str(tmp_path / "project/my part.py")] and config["train.seed"] == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resume", "train.steps=3"], "no run to resume"),
        (["resume", "typo"], "Give a run's folder"),
        (["resume", "RUN", "checkpoint.load=other"], "checkpoint.load has no effect"),
        (["resume", "RUN", "--config-path", "."], "have no effect"),
        (["eval", "RUN", "run.dir=other"], "run.dir has no effect"),
        (["eval", "sweep"], "pipeloom eval sweep/0$"),
    ],
)
def test_mistakes(saved, words, message):
    folder = saved()
    shutil.copytree(folder, "sweep/0")
    with pytest.raises(UserError, match=message):
        run([folder if word == "RUN" else word for word in words])


@pytest.mark.system
def test_a_moved_run_goes_on_from_another_folder_and_is_evaluated(cli, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "text.txt").write_text(TEXT)
    save_tokenizer(project / "tokenizer", train_tokenizer("gpt2"))
    job = runs.train(
        "one",
        "data.sources=[text.txt]",
        "data.tokenizer=tokenizer",
        "train.eval_every=4",
        "train.exit_at_step=2",
    )
    cli(*job, setup=partial(os.chdir, project))
    shutil.rmtree(project / "tokenizer")
    moved = (project / "run").rename(tmp_path / "moved")

    output = cli("resume", "moved", "parallel.pp=2").stdout
    assert output.endswith(f": pipeloom resume {moved}\n") and "data.tokenizer" not in output
    assert [row["step"] for row in runs.results(moved)] == [1, 2, 3, 4]
    result = json.loads(cli("eval", "moved").stdout.splitlines()[-1])
    assert result["loss"] == pytest.approx(runs.results(moved)[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("length", ["train.epochs=1", slow("train.tokens=90")])
def test_a_length_in_epochs_or_tokens_holds_until_steps_are_given(cli, tmp_path, length):
    (tmp_path / "text.txt").write_text(TEXT[:90])
    data = ["data.sources=[text.txt]", "data.validation_fraction=0"]
    job = runs.train("one", *data, length, "train.exit_at_step=1")
    cli(*(word for word in job if not word.startswith("train.steps=")))
    for overrides, steps in ([], 3), (["train.steps=5"], 5):
        cli("resume", "run", *overrides)
        assert len(runs.results(tmp_path / "run")) == steps
    config = read_config(tmp_path / "run").train
    assert (config.steps, config.epochs, config.tokens) == (5, None, None)


@pytest.mark.system
def test_a_resume_and_a_branch_repeat_the_unbroken_run(cli, tmp_path):
    cli(*runs.train("pp", "run.dir=whole"))
    cli(*runs.train("pp", "train.exit_at_step=2"))
    cli("resume", "run")
    runs.assert_identical(tmp_path / "run", tmp_path / "whole")
    cli("resume", runs.checkpoint(tmp_path / "run", 2), "run.dir=branch", "train.exit_at_step=3")
    cli("resume", "branch")
    assert runs.results(tmp_path / "branch") == runs.results(tmp_path / "whole")[2:]
