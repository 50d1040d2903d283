"""`pipeloom plan`."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest

from pipeloom.cli import run
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.marks import slow
from training.job import machine

SMALL = ["parallel.pp=2", "train.global_batch_size=12", "train.device=cpu"]


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(*arguments):
        assert run(["plan", *arguments]) == 0
        return capsys.readouterr()

    return plan


def test_json_has_the_documented_shape(plan):
    layout = "parallel.layout=Et*3|(tt|)*2,tL"
    answer = json.loads(plan("--json", *SMALL, layout, "parallel.schedule=zbv").out)
    assert list(answer)[:4] == ["layout", "schedule", "bubble", "ranks"]
    assert (answer["layout"], answer["schedule"]) == ("Et*3|tt|tt|tL", "zbv")
    assert 0 < answer["bubble"] < 1
    first, second = answer["ranks"]
    assert list(first) == ["stages", "parameters", "peak_bytes", "offloaded_bytes", "program"]
    assert first["stages"] == [["E", "t", "t", "t"], ["t", "L"]]
    assert second["stages"] == [["t", "t"], ["t", "t"]]
    assert first["peak_bytes"] > 16 * first["parameters"] > 16 * second["parameters"]
    ops = ["forward", "backward_input", "backward_weight", "send", "recv"]
    assert Counter(action["op"] for action in first["program"]) == dict.fromkeys(ops, 2 * 3)
    assert first["program"][:2] == [
        {"op": "forward", "stage": 0, "microbatch": 0},
        {"op": "send", "stage": 0, "microbatch": 0, "peer": 1},
    ]
    assert second["program"][0] == {"op": "recv", "stage": 0, "microbatch": 0, "peer": 0}


def test_the_report_shows_each_rank_the_bubble_and_a_timeline(plan, tmp_path):
    answer = json.loads(plan("+experiment=llama_pp4", "--json").out)
    text = plan("+experiment=llama_pp4").out
    assert f"{answer['bubble']:.0%}" in text
    assert re.search(r"weights +gradients +optimizer +activations +buffers", text)
    assert re.search(rf"3 +3: t  7: tL +{answer['ranks'][3]['parameters']:,} ", text)
    lines = re.findall(r"^rank \d ([FBU.]+)$", text, re.MULTILINE)
    waits = [line.index("F") for line in lines]
    assert waits[0] == 0 and waits == sorted(set(waits)) and len(lines) == 4
    idle = "".join(lines).count(".") / len("".join(lines))
    assert idle == pytest.approx(answer["bubble"], abs=0.04)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("layout", "schedule", "verdict"),
    [
        ("Et|t|t|tL", "1f1b", "accepts this layout"),
        ("Et|t|t|tL", "zbv", "accepts this layout, but would loop .*"),
        ("E|(t|)*3,m|m||L", "1f1b", "refuses this layout: it needs all m blocks on one stage"),
    ],
)
def test_the_report_says_what_megatron_would_do(plan, layout, schedule, verdict):
    text = plan(*SMALL, f"parallel.layout={layout}", f"parallel.schedule={schedule}").out
    assert re.search(rf"^Megatron-LM +{verdict} *$", text, re.MULTILINE)


def test_the_timeline_draws_each_pass_in_order(plan, tmp_path):
    arguments = [*SMALL, "parallel.schedule=zero_bubble", "--timeline", "step.svg", "--json"]
    answer = json.loads(plan(*arguments).out)
    texts = ElementTree.parse(tmp_path / "step.svg").iterfind("{http://www.w3.org/2000/svg}text")
    numbers = sorted(
        (float(text.get("y")), float(text.get("x")), int(text.text))
        for text in texts
        if text.text.isdigit()
    )
    passes = [a for rank in answer["ranks"] for a in rank["program"] if "peer" not in a]
    assert [number for _, _, number in numbers] == [action["microbatch"] for action in passes]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--timeline"], "expected one argument"),
        (["--timeline", "parallel.pp=2"], r"ends in \.svg"),
        (["--timeline", "missing/step.svg"], "cannot write"),
        (["--jsn"], "unrecognized arguments: --jsn"),
    ],
)
def test_bad_options_are_refused(plan, arguments, message):
    with pytest.raises(UserError, match=message):
        plan(*arguments)


@pytest.mark.parametrize(
    ("schedule", "share"), [slow("gpipe", 0.9), ("1f1b", 0.9), ("1f1b", 0.25), slow("zbv", 0.35)]
)
def test_the_advice_for_a_layout_that_does_not_fit_works(plan, schedule, share):
    arguments = [*SMALL, "parallel.layout=Et*3|t*3|t|tL", f"parallel.schedule={schedule}"]
    peak = max(rank["peak_bytes"] for rank in json.loads(plan(*arguments, "--json").out)["ranks"])
    arguments.append(f"parallel.memory_limit_gib={share * peak / 2**30}")
    advice = re.search(r"^It fits with (.*)\.$", plan(*arguments).err, re.MULTILINE)
    assert plan(*arguments, *shlex.split(advice[1])).err == ""


@pytest.mark.system
def test_advice_counts_the_reserve_that_fsdp_would_take(plan):
    job = ["model=qwen3_30b_a3b", "model.num_layers=4", "cluster.gpu=A100-40", "cluster.gpus=2"]
    job += ["train.seq_len=4096", "train.global_batch_size=8", "parallel.recompute=selective"]
    assert plan(*job, "parallel.shard=full").out.startswith("DOES NOT FIT")
    assert "It fits with parallel.shard=full." not in plan(*job).err


def test_advice_to_leave_zbv_keeps_its_stages(plan):
    job = ["model=llama3_405b", "model.num_layers=3", "cluster.gpus=16", "parallel.pp=2"]
    job += ["train.seq_len=4096", "train.global_batch_size=8", "train.micro_batch_size=1"]
    job += ["parallel.schedule=zbv", "parallel.memory_limit_gib=42"]
    advice = re.search(r"^It fits with (.*)\.$", plan(*job).err, re.MULTILINE)
    assert "error" not in plan(*job, *shlex.split(advice[1])).err


def test_a_limit_that_comes_from_this_machine_is_named(plan, monkeypatch):
    monkeypatch.setattr(machine, "host_memory_bytes", lambda: 8 * 2**30)
    with pytest.raises(UserError, match=r"(?s)no plan fits.*4\.00 GiB.*from this machine"):
        plan(*SMALL, "model=llama3_8b", "parallel.layout=auto", "parallel.virtual_stages=1")


@pytest.mark.parametrize("experiment", ["llama3_8b", "llama3_70b"])
def test_the_large_experiments_are_balanced_and_fit_their_gpus(plan, experiment):
    answer = json.loads(plan(f"+experiment={experiment}", "--json").out)
    assert answer["bubble"] < 0.05
    assert max(rank["peak_bytes"] for rank in answer["ranks"]) < 70 * 2**30


def test_llama3_8b_has_its_published_parameter_count(plan):
    answer = json.loads(plan("+experiment=llama3_8b", "--json").out)
    assert sum(rank["parameters"] for rank in answer["ranks"]) == 8_030_261_248


def test_a_cluster_of_any_size_gets_a_short_timeline(plan):
    sizes = ["parallel.pp=40", "parallel.dp=128", "parallel.layout=even"]
    text = plan("+experiment=llama3_70b", *sizes).out
    assert re.findall(r"^rank +(\d+) ", text, re.MULTILINE) == [
        str(rank) for rank in (*range(8), *range(32, 40))
    ]


@pytest.mark.system
def test_fresh_processes_find_the_same_plan_without_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "pipeloom", "plan", "--json", *SMALL]
    command += ["parallel.layout=auto", "parallel.schedule=auto", "model.num_layers=4"]
    first, second = (
        subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
            check=True,
        )
        for seed in ("1", "2")
    )
    assert json.loads(first.stdout) == json.loads(second.stdout)
    imported = set(re.findall(r"\| +(\w+)", first.stderr))
    assert "hydra" in imported and not imported & {"torch", "megatron"}


@pytest.mark.system
def test_an_ascii_locale_gets_the_report_too():
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "pipeloom", "plan"]
    assert b"pp=1 \\xd7 dp=" in subprocess.check_output(command, env=os.environ | ascii_only)


def test_sbatch_writes_the_plans_nodes_and_settings(cli, tmp_path):
    keys = ["+experiment=llama3_70b", "launch.nnodes=8", "wandb.name=a\n#SBATCH --evil $(b)"]
    cli("plan", *keys, "--sbatch", "job.sbatch")
    lines = (tmp_path / "job.sbatch").read_text().splitlines()
    assert lines[2:4] == ["#SBATCH --nodes=8", "#SBATCH --gpus-per-node=8"]
    (given,) = [line for line in lines if line.startswith("set -- ") or "evil" in line]
    done = subprocess.run(["bash", "-c", given + '; printf "%s\\0" "$@"'], capture_output=True)
    words = done.stdout.decode().split("\0")[:-1]
    config = load_config(words, "train")
    assert config.wandb.name == "a\n#SBATCH --evil $(b)" and config.launch.nnodes == 1
    assert (config.parallel.pp, config.parallel.tp) == (4, 8)
    assert "needs a file's name" in cli("plan", "--sbatch", "parallel.pp=2", status=2).stderr


@pytest.mark.parametrize("nodes", [1, 2])
def test_sbatch_takes_the_nodes_of_shared_gpus_from_the_launch(plan, tmp_path, monkeypatch, nodes):
    monkeypatch.setattr(machine, "gpu_count", lambda kind="cuda": 2 * (kind == "cuda"))
    monkeypatch.setattr(machine, "gpu_name", lambda kind="cuda": "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(machine, "gpu_memory_bytes", lambda kind: 80 * machine.GIB)
    monkeypatch.setattr(machine, "gpu_has_bf16", lambda kind: True)
    job = ["parallel.pp=3", "parallel.dp=4", "parallel.share_gpus=true", f"launch.nnodes={nodes}"]
    plan(*job, "--sbatch", "job.sbatch")
    lines = (tmp_path / "job.sbatch").read_text().splitlines()
    assert lines[2:4] == [f"#SBATCH --nodes={nodes}", "#SBATCH --gpus-per-node=2"]


def test_a_search_keeps_half_layers_and_tp_chunks_in_its_command(plan):
    job = ["parallel=auto", "cluster.gpus=4", "parallel.layout=Eta|ftL", "parallel.tp_chunks=2"]
    command = shlex.split(plan(*job).out.splitlines()[-1])
    parallel = load_config(command[2:], "train").parallel
    assert (parallel.layout, parallel.tp_chunks) == ("Eta|ftL", 2) and parallel.tp > 1


@pytest.mark.parametrize(("tokens", "chunks"), [(2048, []), (4096, ["2"]), (16384, ["4"])])
def test_the_report_names_the_chunks_that_tp_gets(plan, tokens, chunks):
    rows = ["train.micro_batch_size=1", f"train.seq_len={tokens}"]
    report = plan("parallel.tp=2", "train.device=cpu", *rows).out
    assert re.findall(r"collectives in (\d+) chunks", report) == chunks
