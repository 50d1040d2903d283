"""What plug-ins can do beyond the examples, and what is said when one is wrong."""

import json
from pathlib import Path

import pytest
from transformers import LlamaConfig

from checkpoint.huggingface.config import export_config
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.marks import slow
from tests.training import runs
from tests.training.runs import JOB, parallel, train
from training.job.resolve import plan_job
from training.launch import processes

ODD = [f"plugins=[{Path(__file__).with_name('odd_parts.py')}]", "model.mlp=tapered"]
HEAD = "from pipeloom.extend import *\n"


def planned(*overrides):
    return plan_job(load_config(list(overrides), "plan"))


@pytest.mark.parametrize("shape", ["dp-full", "tp", slow("all-optimizer"), slow("zbv")])
def test_a_frozen_matrix_is_verified(cli, shape):
    assert "OK: equal to one process" in cli("verify", *JOB, *ODD, *parallel(shape)).stdout


@pytest.mark.system
def test_a_frozen_matrix_never_changes_and_has_no_moments(cli, tmp_path):
    saving = ["checkpoint.every=1", "checkpoint.keep=0"]
    cli(*train("dp-optimizer", *ODD, *saving, "train.exit_at_step=2"))
    cli(*train("pp", *ODD, *saving))
    folders = [runs.checkpoint(tmp_path / "run", step) for step in (1, runs.STEPS)]
    first, last = (runs.tensors(folder, ["weight"]) for folder in folders)
    same = {name for (_, name), weight in first.items() if (weight == last["weight", name]).all()}
    kinds = json.loads((folders[1] / "manifest.json").read_text())["kinds"]
    assert same == {name for name in kinds if list(kinds[name]) == ["weight"]}
    assert same == {name for name in kinds if "random_features" in name} != set()


def test_a_part_that_may_mix_tokens_is_refused_under_cp():
    with pytest.raises(UserError, match="context_parallel = True"):
        planned(*ODD, "parallel.cp=2")


def test_the_planner_prices_each_layer_by_its_own_spec():
    job = ["parallel.pp=2", "parallel.layout=auto", "parallel.virtual_stages=1"]
    assert planned(*job).plan.layout.stages[0].count("t") >= 4
    assert planned(*job, *ODD).plan.layout.stages[0] == "Et"


def spawning():
    processes._start_method = lambda device: "spawn"


@pytest.mark.system
def test_ranks_that_start_as_on_gpus_load_the_plugins_themselves(cli):
    cli(*train("pp", *ODD), setup=spawning)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1", "adds nothing"),
        ("\n1 / 0", r"ZeroDivisionError.*mine\.py, line 3"),
        ("def f(:", "SyntaxError"),
        ("p = Plugin(families=[Llama()])", "family llama, but that name is taken"),
        ("p = Plugin(families=[Llama])", "instances of Family"),
        ("p = Plugin(parts={'x': int})", "subclasses of Sublayer"),
        ("p = Plugin(schedules=[Schedule('x')])", "has no orders"),
        (
            "p = Plugin(schedules=[Schedule('x', lambda *_: [[Action(Op.FORWARD, 0, 0)]])])",
            "the schedule x cannot run",
        ),
    ],
)
def test_a_wrong_plugin_is_one_error(tmp_path, code, words):
    (tmp_path / "mine.py").write_text(HEAD + code)
    with pytest.raises(UserError, match=words):
        planned(f"plugins=[{tmp_path}/mine.py]", "parallel.schedule=x")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["plugins=[absent.py]"], "is not a Python file"),
        (["plugins=[absent]"], "No module named 'absent'"),
        (["model.mlp=tapered"], r"not known\n.*plugins="),
        ([ODD[0], "model.family=other"], "model.family=other is not known"),
        ([*ODD, "model.options.depth=3"], "no option of"),
    ],
)
def test_a_wrong_name_is_one_error(overrides, words):
    with pytest.raises(UserError, match=words):
        planned(*overrides)


def test_a_checkpoint_never_loads_its_plugins(cli, tmp_path):
    source = Path(__file__).with_name("odd_parts.py").read_text()
    (tmp_path / "mine.py").write_text(source + "open('loaded', 'w').close()\n")
    cli(*train("one", "plugins=[mine.py]", ODD[1], "train.exit_at_step=1"))
    (tmp_path / "loaded").unlink()
    assert "mine.py" in cli("inspect", "run").stdout
    cli(*train("one", "run.dir=new", "checkpoint.load=run"), status=2)
    assert not (tmp_path / "loaded").exists()

    (tmp_path / "mine.py").write_text(source.replace("40 if", "4 if"))
    error = cli(*train("one", "plugins=[mine.py]", ODD[1]), status=2).stderr
    assert "build another model" in error and "random_features" in error


def test_a_callback_sees_every_step_on_one_rank_and_cannot_end_the_run(cli, tmp_path):
    code = """
import json
def note(metrics):
    print(json.dumps(metrics), file=open("seen", "a"), flush=True)
    metrics.clear()
plugin = Plugin(callbacks=[lambda metrics: metrics["absent"], note])
"""
    (tmp_path / "model.py").write_text(HEAD + code)  # a name that is also one of ours
    output = cli(*train("pp", "plugins=[model.py]")).output
    assert "failed at step 1: KeyError" in output and output.count("callback failed") == 1
    assert (tmp_path / "seen").read_text() == (tmp_path / "run/metrics.jsonl").read_text()


def test_a_family_that_inherits_a_model_type_neither_reads_it_nor_passes_for_it(tmp_path):
    code = """
from dataclasses import replace
class Scaled(Llama):
    name = "scaled"
    def embedding(self, model):
        return replace(super().embedding(model), scale=2.0)
plugin = Plugin(families=[Scaled()])
"""
    (tmp_path / "mine.py").write_text(HEAD + code)
    LlamaConfig(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=1,
        architectures=["LlamaForCausalLM"],
    ).save_pretrained(tmp_path)
    plugins = f"plugins=[{tmp_path}/mine.py]"
    assert planned(plugins, f"model.init_from={tmp_path}").config.model.family == "llama"
    with pytest.raises(UserError, match="cannot be exported"):
        export_config(planned(plugins, "model.family=scaled").setup.architecture, 64)
