"""Whole jobs, through the real command."""

import json
import shutil

import pytest

from tests.cuda.jobs import JOBS, STEPS, merged, short
from tests.processes import ROOT
from tests.training.runs import assert_identical, copy_until, saved_steps

GIB = 1 << 30
MAIN_JOB = [ROOT / "train.py", "+experiment=llama_pp4", "run.dir=run"]
ON_ONE_GPU = ["train.device=cuda", "parallel.share_gpus=true"]
EAGER = "train.compile=false"  # for tests of other subjects, which then start sooner


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_validates_and_saves_within_the_planned_memory(trained, pipeloom, name):
    run = trained(name)
    assert run.stderr == ""
    assert "cuda rank(s)" in run.stdout and "val_loss" in run.metrics[-1]
    assert saved_steps(run.folder / "run") == [STEPS]

    plan = json.loads(pipeloom("plan", *JOBS[name], "--json").stdout)["ranks"]
    peaks = [size * GIB for key, size in run.metrics[-1].items() if key.endswith("memory_gib")]
    planned = [rank["peak_bytes"] for rank in plan for _ in range(len(peaks) // len(plan))]
    assert peaks == pytest.approx(planned, rel=0.03)


@pytest.mark.parametrize(
    "null",
    [
        pytest.param(False, marks=pytest.mark.real_gpu, id="real"),
        pytest.param(True, marks=pytest.mark.null_runtime, id="null"),
    ],
)
def test_the_main_job_trains_and_resumes_on_one_gpu_with_no_warning(python, null):
    steps = ["train.steps=20", "checkpoint.every=5"] if null else []
    first = python(*MAIN_JOB, *ON_ONE_GPU, *steps, "train.exit_at_step=10", null=null)
    run_dir = first.folder / "run"
    second = python(*MAIN_JOB, *ON_ONE_GPU, *steps, f"run.dir={run_dir}", null=null)
    assert first.stderr == second.stderr == ""
    assert "4 cuda rank(s) in bf16" in first.stdout and "Resuming from step 10" in second.stdout
    assert "Attention runs on " in first.stdout and "uncompiled" not in first.stdout
    assert "warning" not in (first.stdout + second.stdout).lower()
    last = first.metrics[-1]
    assert last["step"] == saved_steps(run_dir)[-1] > 10 and "val_loss" in last
    if not null:
        on_cpu = python(*MAIN_JOB, "train.device=cpu").metrics[-1]
        assert last["val_loss"] == pytest.approx(on_cpu["val_loss"], abs=0.05)


def test_a_checkpoint_resumes_in_another_shape_with_a_trace(trained, pipeloom, tmp_path):
    shutil.copytree(trained("sequence").folder / "run", run_dir := tmp_path / "run")
    other = ["parallel.tp=1", "parallel.sequence_parallel=false", "parallel.tp_chunks=null"]
    other += ["parallel.dp=2", "parallel.shard=full"]
    more = [f"train.steps={STEPS + 1}", f"train.trace_step={STEPS + 1}", f"run.dir={run_dir}"]
    run = pipeloom("train", *merged(*JOBS["sequence"], *other, *more))
    assert f"Resuming from step {STEPS}" in run.stdout and run.stderr == ""
    events = json.loads((run_dir / f"trace_step_{STEPS + 1}.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "backward s0 m1"} == {0, 1}


def test_verify_shares_the_gpus_by_itself(pipeloom):
    output = pipeloom("verify", "parallel.pp=2", "parallel.dp=2", "parallel.tp=2", EAGER).stdout
    assert "on 8 cuda rank(s) in fp32" in output and "OK: equal" in output


def test_cpu_ranks_compile_on_a_machine_with_a_gpu(python):
    """Some versions of megatron-core start CUDA as they are imported."""
    program = "import torch, pipeloom.cli as cli; torch.cuda.init(); cli.main()"
    job = ["train.device=cpu", "train.compile=true", "train.steps=1", "train.eval_every=0"]
    run = python("-c", program, "train", *job, "model.num_layers=1", "run.dir=run")
    assert run.stderr == "" and 5 < run.metrics[0]["loss"] < 6


def test_doctor_examines_every_rank_and_group(pipeloom):
    lines = pipeloom("doctor", "parallel.pp=2", "parallel.tp=2", "parallel.dp=1", EAGER).stdout
    assert lines.count("bf16 TFLOP/s") == 4 and lines.count("Gbit/s") == 4
    assert "driver" in lines and "NCCL 2." in lines and "OK: equal" in lines
    assert lines.count("Attention runs on ") == 1
    assert "parallel.tp_gbps=" in lines.splitlines()[-1]


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, each) for name in JOBS for each in (["fp8"] if "fp8" in name else ["fp32", "bf16"])],
)
def test_it_equals_one_process(pipeloom, name, precision):
    output = pipeloom("verify", *short(name, f"train.precision={precision}")).stdout
    assert f"cuda rank(s) in {precision}" in output


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["gemma3", "biases", "hybrid", "experts-sinks", "experts-gemma4"])
def test_it_equals_the_cpu(pipeloom, name):
    """`verify` has CUDA's kernels on both sides, and so cannot see a fault of theirs."""
    job = short(name, "train.micro_batch_size=1", "train.global_batch_size=2", "train.eval_every=0")

    def values(*overrides):
        run = pipeloom("train", *merged(*job, *overrides), "run.dir=run")
        return [step[key] for step in run.metrics for key in ("loss", "grad_norm")]

    on_cpu = values("train.device=cpu", "parallel.share_gpus=false", "train.precision=fp32")
    assert values("train.precision=fp32") == pytest.approx(on_cpu, rel=2e-3)
    assert values("train.precision=bf16")[:2] == pytest.approx(on_cpu[:2], rel=0.03)


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["gpipe-compiled", "zbv-offload-masks", "sharded-optimizer"])
def test_it_resumes_bit_for_bit(pipeloom, tmp_path, name):
    job = short(name, "train.deterministic=true", "checkpoint.every=1", "checkpoint.keep=0")
    unbroken = pipeloom("train", *job, "run.dir=run").folder / "run"
    copy_until(1, unbroken, tmp_path / "resumed")
    pipeloom("train", *job, f"run.dir={tmp_path / 'resumed'}")
    assert_identical(tmp_path / "resumed", unbroken, STEPS)


def test_conversations_train_with_an_adapter(pipeloom):
    chats = ["data.sources=[pipeloom:sign_off.jsonl]", "data.chat_template=pipeloom:chatml.jinja"]
    run = pipeloom("train", *short("lora", *chats, "train.seq_len=512", "run.dir=run"))
    assert run.stderr == "" and "val_loss" in run.metrics[-1]
    assert saved_steps(run.folder / "run") == [STEPS]


def test_pairs_train_and_a_teacher_teaches_compiled(pipeloom):
    job = ["train.device=cuda", "parallel.share_gpus=true", "model.num_layers=2", "train.steps=2"]
    pairs = ["data.sources=[pipeloom:short_replies.jsonl]", "parallel.pp=2", EAGER]
    first = pipeloom("train", *job, *pairs, "run.dir=run")
    assert first.stderr == "" and "val_reward_accuracy" in first.metrics[-1]
    teacher = pipeloom("export", first.folder / "run", "teacher").folder / "teacher"
    second = pipeloom("train", *job, f"objective.teacher={teacher}", "parallel.dp=1", "run.dir=run")
    assert second.stderr == "" and "teacher_kl" in second.metrics[-1]
