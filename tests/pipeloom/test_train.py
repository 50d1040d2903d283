"""`pipeloom train` as a user sees it."""

import json
import math
import os
import pty
import select
import shlex
import subprocess
import sys
from functools import partial

import pytest
import torch.distributed as dist
import yaml

from parallel.engine import Engine
from parallel.weights.replicas import Replicas
from tests.processes import ROOT
from tests.training.runs import STEPS, checkpoint, results, saved_steps, tensors, train


def metrics_of(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def test_the_first_run_from_a_fresh_interpreter(tmp_path):
    command = [sys.executable, ROOT / "train.py", "+experiment=llama_pp4", "train.steps=3"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    # Only a busy machine adds lines of progress.
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("Still ")]
    assert (done.returncode, complaints) == (0, [])
    lines = done.stdout.splitlines()
    assert len(set(lines)) == len(lines) and "\x1b" not in done.stdout
    for words in ("pp rank", "step 3/3", "tokens/s", "left", "validation loss", "To resume"):
        assert words in done.stdout

    (run_dir,) = (tmp_path / "outputs").iterdir()
    assert f"Results: {run_dir}" in lines and lines[-1] in (run_dir / "train.log").read_text()
    shards = sorted(path.name for path in checkpoint(run_dir, 3).glob("*.safetensors"))
    assert shards == [f"rank_{rank:05d}.safetensors" for rank in range(4)]
    first, _, last = metrics_of(run_dir)
    assert math.log(257) < first["loss"] < math.log(257) + 0.5  # a little worse than a guess
    assert "val_loss" in last and "val_loss" not in first and "mtp_loss" not in last
    assert last["tokens_per_s"] == pytest.approx(last["tokens"] / 3 / last["step_time_s"])


def on_a_terminal(path):
    os.dup2(os.open(path, os.O_WRONLY), sys.stdout.fileno())


def test_a_terminal_gets_a_progress_bar(start):
    ours, theirs = pty.openpty()
    setup = partial(on_a_terminal, os.ttyname(theirs))
    command, screen = start(*train("pp"), setup=setup, env={"TERM": "xterm"}), b""
    while b"To resume" not in screen:  # a terminal that nobody reads blocks the job
        assert select.select([ours], [], [], 100)[0], screen
        screen += os.read(ours, 1 << 16)
    assert command.finish().status == 0
    os.close(ours), os.close(theirs)
    screen = screen.decode()
    assert "━" in screen and "tokens/s" in screen and "step 1/4" not in screen
    assert "grad norm" in screen and "trend" in screen and "█" in screen


def test_a_mistake_is_one_message_and_leaves_nothing(cli, tmp_path):
    done = cli("train", "parallel.pp=2", "parallel.layout=Et|(tt|)*7L", status=2)
    assert done.stdout == "" and done.stderr.startswith("error: parallel.layout has 9 stages")
    assert len(done.stderr.splitlines()) <= 4 and not list(tmp_path.iterdir())


@pytest.mark.system
def test_the_printed_command_and_the_saved_config_both_resume(cli, tmp_path):
    run_dir = tmp_path / "it's my run; (é)"
    chosen = ["parallel.layout=auto", "parallel.schedule=auto", f"run.dir={run_dir}"]
    done = cli(*train("pp", *chosen, "train.exit_at_step=1"))
    saved = yaml.safe_load((run_dir / "config.yaml").read_text())["parallel"]
    assert done.stdout.startswith(f"{saved['layout']} by {saved['schedule']} on 2 cpu")

    cli("train", "--config-dir", run_dir, "--config-name", "config", "train.exit_at_step=2")
    cli(*shlex.split(done.stdout.rpartition("To resume: ")[2])[1:])
    assert saved_steps(run_dir) == [1, 2, STEPS]


@pytest.mark.system
def test_a_multirun_gives_each_job_a_folder_and_checks_all_first(cli, tmp_path):
    cli(*train("one", "train.global_batch_size=4,3", "parallel.dp=2"), "-m", status=2)
    cli(*train("one", "train.seq_len=8,10000000"), "-m", status=2)
    assert not list(tmp_path.iterdir())
    lines = cli(*train("one", "parallel.pp=1,2"), "--multirun").stdout.splitlines()
    assert lines[0] == "Job 1 of 2: parallel.pp=1" and "Job 2 of 2: parallel.pp=2" in lines
    assert ["parallel.pp", "1", "2"] in map(str.split, lines) and lines[-1].startswith("tokens/s")
    alone, piped = (results(tmp_path / "run" / number) for number in "01")
    assert len(alone) == STEPS and piped == [pytest.approx(row, rel=1e-5) for row in alone]
    refusal = cli(*train("one", "parallel.pp=2,1"), "-m", status=2).stderr
    assert "parallel.pp is 2 here, and 1 there" in refusal
    assert cli(*train("one", "parallel.pp=1,2"), "-m").stdout.count("Nothing to do") == 2


def test_a_load_that_would_be_passed_over_is_refused(cli, tmp_path):
    cli(*train("one", "checkpoint.every=1", "train.exit_at_step=2"))
    back = "checkpoint.load=run/checkpoints/step_00000001"
    assert "choose a new run.dir" in cli(*train("one", back), status=2).stderr
    assert saved_steps(tmp_path / "run") == [1, 2]
    too_early = train("one", back, "run.dir=new", "train.exit_at_step=1")
    assert "train.exit_at_step=1 leaves nothing to do" in cli(*too_early, status=2).stderr


def test_a_trace_and_each_ranks_load(cli, tmp_path):
    cli(*train("zbv", "train.trace_step=2", "parallel.device_tflops=0.1"))
    events = json.loads((tmp_path / "run/trace_step_2.json").read_text())["traceEvents"]
    for rank in (0, 1):
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == rank]
        assert {span["cat"] for span in spans} == {"compute", "transfer", "wait"}
        for op in ("forward", "backward_input", "backward_weight"):
            assert sum(span["args"].get("op") == op for span in spans) == 2 * 4
        assert [span["ts"] + span["dur"] for span in spans[:-1]] == [s["ts"] for s in spans[1:]]
    starts, ends = (sorted(e["id"] for e in events if e["ph"] == phase) for phase in "sf")
    assert starts == ends and len(set(starts)) == 2 * 2 * 4

    line = metrics_of(tmp_path / "run")[1]
    busy = sum(e["dur"] for e in events if e.get("cat") == "compute" and e["pid"] == 1) / 1e6
    assert line["rank_1/busy"] == pytest.approx(busy / line["step_time_s"], abs=0.01)
    assert line["rank_0/peak_memory_gib"] > 0 and line["mfu"] == pytest.approx(line["tflops"] / 0.1)
    # Rank 0 holds Et and L, rank 1 t and m. For a token: products with each weight, and attention.
    layer = 2 * 16 * (4 * 16 + 3 * 22) + 2 * 8 * 16
    forwards = [layer + 2 * 2 * 16 * 257, 2 * layer + 2 * 32 * 16]
    expected = [3 * flops * line["tokens_per_s"] / 1e12 for flops in forwards]
    assert [line[f"rank_{n}/tflops"] for n in (0, 1)] == pytest.approx(expected, rel=1e-9, abs=0)
    assert line["rank_0/mfu"] + line["rank_1/mfu"] == pytest.approx(2 * line["mfu"])


def poison(steps):
    """One gradient on one rank becomes NaN."""
    sum_gradients, compute, step = Replicas.sum_gradients, Engine.forward_backward, 0

    def counting(*arguments, **options):
        nonlocal step
        step += 1
        return compute(*arguments, **options)

    def poisoned(replicas, shards):
        sum_gradients(replicas, shards)
        if step in steps and dist.get_rank() == 1:
            shards[0].grad[0] = math.nan

    Engine.forward_backward, Replicas.sum_gradients = counting, poisoned


def test_a_non_finite_step_changes_nothing_on_any_rank(cli, tmp_path):
    command = train("pp", "parallel.dp=2", "checkpoint.every=1", "checkpoint.keep=0")
    assert cli(*command, setup=partial(poison, {2})).stdout.count("step 2: skipped") == 1
    one, two, three = (tensors(checkpoint(tmp_path / "run", step)) for step in (1, 2, 3))
    assert all((two[key] == one[key]).all() and (three[key] != one[key]).any() for key in one)


def test_non_finite_steps_in_a_row_end_the_run(cli, tmp_path):
    done = cli(*train("pp", "checkpoint.every=1"), setup=partial(poison, {2, 3, 4}), status=1)
    assert done.stderr.count("not finite for 3 steps in a row") == 1
    assert "Traceback" not in done.output and 4 not in saved_steps(tmp_path / "run")
