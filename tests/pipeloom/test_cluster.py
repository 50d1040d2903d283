"""The `cluster` keys and `parallel=auto`, through the commands."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from parallel.planner.auto import rounds
from parallel.planner.auto.space import DEGREES
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.marks import slow
from tests.pipeloom import test_plan
from tests.training import runs
from training.job import machine
from training.job.devices import check_cluster
from training.job.resolve import plan_job
from training.job.search import searched

plan, unbroken = test_plan.plan, runs.unbroken

LLAMA_8B = ["model=llama3_8b", "train.seq_len=4096", "train.global_batch_size=8"]
NODE = [*LLAMA_8B, "cluster.gpu=h100", "cluster.gpus=8"]
SEARCH = [*NODE, "parallel=auto", "model.num_layers=2", "cluster.gpus=4"]


def test_the_report_adds_up_to_the_whole_run(plan):
    job = [*NODE, "train.micro_batch_size=1", "train.steps=1000", "cluster.price_per_gpu_hour=2"]
    answer = json.loads(plan(*job, "--json").out)
    step = answer["step_time_s"]
    assert (answer["gpu"], answer["dp"], answer["fits"]) == ("H100", 8, True)
    assert answer["tokens_per_s"] == pytest.approx(8 * 4096 / step)
    assert answer["days"] == pytest.approx(1000 * step / 86400)
    assert answer["cost"] == 2 * answer["gpu_hours"] == pytest.approx(2 * 8 * 1000 * step / 3600)
    assert sum(answer["time_s"].values()) == pytest.approx(step)
    matrices, attention = 8_030_261_248 - 128256 * 4096, 32 * 6 * 4096 * 4096
    flops = (6 * matrices + attention) * answer["tokens_per_s"]
    assert answer["mfu"] == pytest.approx(flops / (8 * 989e12), rel=1e-3)


@pytest.mark.system
def test_the_printed_overrides_give_the_same_plan_without_a_search(plan):
    found = json.loads(plan(*SEARCH, "parallel.pp=2", "--json").out)
    assert found["pp"] == 2 and "parallel=auto" not in found["overrides"]
    assert all(other["pp"] == 2 and other["lost_because"] for other in found["runners_up"])
    again = json.loads(plan(*found["overrides"], "--json").out)
    assert found.pop("runners_up") and not again.pop("runners_up")
    assert again == found


@pytest.mark.system
def test_a_runner_up_may_overtake_the_winner(plan, monkeypatch):
    finished = rounds._Search._finished
    expected = json.loads(plan(*SEARCH, "--json").out)

    def slowed(search, surveyed):
        setup, own = entry = finished(search, surveyed)
        is_winner = all(getattr(setup, name) == expected[name] for name in DEGREES)
        return entry._replace(plan=replace(own, step_seconds=9.0)) if is_winner else entry

    monkeypatch.setattr(rounds._Search, "_finished", slowed)
    found = json.loads(plan(*SEARCH, "--json").out)
    times = [each["step_time_s"] for each in found["runners_up"]]
    assert found["step_time_s"] <= min(times) and times.count(9.0) == 1


def test_a_given_layout_and_number_of_virtual_stages_decide_pp(plan):
    job = [*SEARCH, "parallel.layout=E|t|t|L", "parallel.virtual_stages=2"]
    assert json.loads(plan(*job, "--json").out)["pp"] == 2


@pytest.mark.parametrize(
    ("text", "typed", "kept"),
    [
        ("defaults: [llama3_8b, _self_]\nparallel: {tp: 1, dp: null}", "parallel=auto", {"tp"}),
        ("defaults: [/parallel: auto, _self_]\nparallel: {pp: 2, layout: auto}", "", {"pp"}),
        ("parallel: {tp: 1, search: [tp]}", "", set()),
        ("parallel: {tp: 1}", "parallel.search=[tp]", set()),
    ],
)
def test_the_users_own_file_fixes_a_setting_and_a_preset_does_not(tmp_path, text, typed, kept):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/a.yaml").write_text(text)
    config = load_config([f"--config-dir={tmp_path}", "+experiment=a", *typed.split()], "plan")
    assert searched(config) and set(config.parallel.search) - set(searched(config)) == kept


def test_a_search_in_which_nothing_fits_shows_the_closest_plan(plan, tmp_path, capsys):
    job = ["cluster.gpus=2", "parallel=auto", "model=llama3_70b", "train.global_batch_size=2"]
    with pytest.raises(UserError, match="no plan fits on 2"):
        plan(*job, "--timeline", "step.svg")
    report = capsys.readouterr().out
    assert report.startswith("DOES NOT FIT") and "To train" not in report
    assert "does not fit" in (tmp_path / "step.svg").read_text()


def test_a_preset_takes_the_memory_of_the_clusters_gpu(plan):
    job = ["+experiment=llama3_8b", "cluster.gpu=A100-40"]
    assert plan(*job).out.startswith("DOES NOT FIT")
    assert "exceeds the 39 GiB" in plan(*job, "parallel.memory_limit_gib=76").err


def test_a_plan_says_what_it_cannot_know(plan, monkeypatch):
    launch = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}
    for name, value in {**launch, "MASTER_ADDR": "localhost", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert "set cluster.gpus_per_node=4" in plan("train.device=cuda").err


@pytest.mark.system
def test_fresh_processes_come_to_the_same_answer():
    command = [sys.executable, "-m", "pipeloom", "plan", *SEARCH, "cluster.gpus=2"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second and b"why it lost" in first


def test_a_plan_names_the_gpu_that_it_assumes_and_says_first_that_it_does_not_fit(plan, tmp_path):
    job = ["model=llama3_70b", "train.device=cuda", "launch.nnodes=8", "launch.rendezvous=a:1"]
    printed = plan(*job, "--timeline", "step.svg")
    assert printed.out.startswith("DOES NOT FIT") and "H100 (assumed" in printed.out
    assert "does not fit in 75.0 GiB" in (tmp_path / "step.svg").read_text()


@pytest.mark.parametrize(
    ("key", "kernel"),
    [("train.deterministic=false", "cuDNN"), ("train.deterministic=true", "FlashAttention")],
)
def test_a_plan_names_the_attention_kernel_that_it_prices(plan, key, kernel):
    assert re.search(
        f"\nattention +{kernel}", plan("cluster.gpu=H100", "train.device=cuda", key).out
    )


@pytest.mark.system
def test_fsdp_inside_a_node_goes_over_nvlink_and_its_waits_are_shown(plan):
    job = [*NODE, "parallel.shard=full", "train.micro_batch_size=1"]
    inside, apart = (
        json.loads(plan(*job, f"cluster.gpus_per_node={each}", "--json").out) for each in (8, 1)
    )
    assert inside["time_s"]["dp"] < 0.15 * inside["step_time_s"]
    assert apart["time_s"]["dp"] > 0.5 * apart["step_time_s"]
    assert re.search(r"exposed communication: [\d.]+% dp", plan(*job).out)


@pytest.mark.system
def test_the_search_finds_the_recompute_that_makes_room_for_a_better_layout(plan):
    job = ["model=llama3_405b", "cluster.gpus=1024", "train.seq_len=8192", "parallel.pp=16"]
    job += ["parallel.tp=8", "parallel.cp=1", "train.global_batch_size=512", "parallel=auto"]
    free, none = (
        json.loads(plan(*job, *more, "--json").out) for more in ([], ["parallel.recompute=none"])
    )
    assert free["recompute"] == "selective" and free["step_time_s"] < none["step_time_s"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("cluster.gpu=T4", "not a GPU that the planner knows\nChoose from A10, A100-40, "),
        ("cluster.gpus=12 cluster.gpus_per_node=8", "whole nodes.*\nSet cluster.gpus=8"),
        ("cluster.gpu=A100-80 train.precision=fp8", "fp8 cannot run on A100-80"),
        ("cluster.gpus=8 train.device=cpu", "no effect with train.device=cpu"),
        ("cluster.gpus=8 parallel.pp=3 parallel.dp=1", "cluster.gpus=8 is not"),
        ("cluster.gpus=16 cluster.gpus_per_node=8 launch.nnodes=4", "is not launch.nnodes=4"),
        ("cluster.gpus=4 parallel=auto parallel.pp=3", "some of parallel.pp=3 to the search.$"),
        ("cluster.gpu=H100 parallel=auto", "Set cluster.gpus"),
        ("cluster.gpus=7 parallel=auto parallel.pp=1", "no way to use 7 ranks"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(plan, overrides, words):
    with pytest.raises(UserError, match=words):
        plan(*overrides.split())


@pytest.mark.parametrize(
    ("gpus", "overrides", "words"),
    [
        (0, "cluster.gpus=8", "this machine has none"),
        (8, "cluster.gpu=H200", "has NVIDIA H100 80GB HBM3\nSet cluster.gpu=H100"),
        (4, "cluster.gpus=8", "needs 2 nodes of 4"),
        (4, "cluster.gpus_per_node=2 parallel.dp=4", "Set cluster.gpus_per_node=4"),
    ],
)
def test_a_launch_that_does_not_match_the_cluster_is_refused(monkeypatch, gpus, overrides, words):
    monkeypatch.setattr(machine, "gpu_count", lambda kind="cuda": gpus)
    monkeypatch.setattr(machine, "has_triton", lambda: True)
    monkeypatch.setattr(machine, "gpu_name", lambda kind="cuda": "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(machine, "gpu_memory_bytes", lambda kind: 80 * machine.GIB)
    monkeypatch.setattr(machine, "gpu_has_bf16", lambda kind: True)
    job = plan_job(load_config(overrides.split(), "train"))
    with pytest.raises(UserError, match=words):
        check_cluster(job.config, job.outer)


@pytest.mark.parametrize("later", ["parallel.tp=2", slow("parallel.cp=2")])
def test_a_searched_run_goes_on_alike_in_another_shape(cli, tmp_path, unbroken, later):
    job = [word for word in runs.JOB if not word.startswith("train.micro_batch_size")]
    cli("train", *job, "parallel=auto", "run.dir=run", f"train.exit_at_step={runs.HALF}")
    assert later.removeprefix("parallel.") in cli("resume", "run", later).output
    runs.assert_close(tmp_path / "run", unbroken("one"))
