"""Ordinary mishaps lose no sound weights, and unsound ones displace none."""

import errno
import math
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from checkpoint import folders, save
from data.stream import TrainingStream
from parallel import engine
from parallel.engine import Engine
from parallel.optimizers.adamw import AdamW
from support import progress
from support.errors import UserError
from tests.marks import slow
from tests.training import faults, runs
from tests.training.jobs import assert_gone, assert_one_error, family, upset
from tests.training.runs import STEPS, checkpoint, results, saved_steps, train
from training import evaluate, learner, saving

unbroken = runs.unbroken
VALIDATING = ["train.eval_every=2", "data.validation_fraction=0.0002"]


def fail(*_):
    raise ValueError("the cause")


@pytest.mark.system
def test_a_kill_in_the_last_validation_loses_neither_the_step_nor_its_line(cli, tmp_path):
    command = train("pp", *VALIDATING, f"train.eval_every={STEPS}")
    die = partial(faults.die_in, Engine, "forward")
    cli(*command, setup=die, status=1)
    assert saved_steps(tmp_path / "run") == [STEPS]
    cli(*command)
    assert "Nothing to do" in cli(*command).stdout
    cli(*train("pp", *VALIDATING, f"train.eval_every={STEPS}", "run.dir=unbroken"))
    runs.assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert "val_loss" in results(tmp_path / "run")[-1]


def lose_the_validation_data_on_one_rank():
    batches = evaluate.validation_batches

    def failing(*arguments):
        yield next(batches(*arguments))
        if dist.get_rank() == 1:
            raise UserError("v.bin has changed")
        yield from batches(*arguments)

    evaluate.validation_batches = failing


@pytest.mark.parametrize(
    ("shape", "setup", "cause"),
    [
        ("pp", lose_the_validation_data_on_one_rank, "v.bin has changed"),
        slow("one", partial(faults.before, Engine, "forward", fail), "ValueError: the cause"),
    ],
)
def test_a_failed_validation_does_not_end_training(cli, tmp_path, unbroken, shape, setup, cause):
    output = cli(*train(shape, *VALIDATING[:1]), setup=setup).stdout
    assert output.count(f"validation failed, and training goes on: {cause}") == 2
    runs.assert_identical(tmp_path / "run", unbroken(shape))


def lose_the_data_before_step_3(rank):
    def break_it(step):
        if step == 3 and dist.get_rank() == rank:
            TrainingStream.next = TrainingStream.skip = unreadable

    def unreadable(_):
        raise UserError("a.bin has changed\nRestore it.")

    faults.before_step(break_it)


@pytest.mark.system
@pytest.mark.parametrize(("shape", "rank"), [("pp", 1), ("empty-rank", 1), ("dp-full", 0)])
def test_data_that_one_rank_cannot_read_ends_the_job_saved(cli, tmp_path, unbroken, shape, rank):
    failed = cli(*train(shape), setup=partial(lose_the_data_before_step_3, rank), status=2)
    assert_one_error(failed.stderr, "a.bin has changed")
    assert "Step 2 is saved" in failed.stdout and saved_steps(tmp_path / "run") == [2]
    cli(*train(shape))
    runs.assert_identical(tmp_path / "run", unbroken(shape))


def fail_on_all_ranks_in_step_3():
    def break_it(step):
        if step == 3:
            engine._row_norms = fail

    faults.before_step(break_it)


@pytest.mark.system
def test_an_error_on_all_ranks_ends_the_job_saved(cli, tmp_path, unbroken):
    failed = cli(*train("pp"), setup=fail_on_all_ranks_in_step_3, status=1)
    assert_one_error(failed.stderr, "ValueError: the cause")
    assert "Resuming from step 2" in cli(*train("pp")).stdout
    runs.assert_identical(tmp_path / "run", unbroken("pp"))


def fail_behind_a_slow_save():
    faults.before(save, "write_shard", lambda *_: time.sleep(1))
    saving._MEETING_S = 0.1
    upset(3, 1, fail)


@pytest.mark.system
def test_an_error_on_one_rank_lets_the_save_in_flight_end(cli, tmp_path):
    cli(*train("pp", "checkpoint.every=2"), setup=fail_behind_a_slow_save, status=1)
    assert saved_steps(tmp_path / "run") == [2]


def fail_in_the_third_update():
    faults.before(AdamW, "update", lambda own, group, update, config: update.number == 2 and fail())


def test_an_error_inside_the_update_saves_nothing(cli, tmp_path):
    cli(*train("one"), setup=fail_in_the_third_update, status=1)
    assert saved_steps(tmp_path / "run") == []


@pytest.mark.system
def test_a_divergence_leaves_a_checkpoint_from_before_it_and_names_it(cli, tmp_path):
    job = ["train.steps=20", "checkpoint.every=1", "optim.warmup_steps=0"]
    cli(*train("one", *job, "train.exit_at_step=3"))
    error = cli(*train("one", *job, "optim.lr=1e30"), status=1).stderr
    (named,) = re.findall(r"\S+step_\d+", error)
    assert Path(named) == checkpoint(tmp_path / "run", 3)
    cli(*train("one", *job, "run.dir=again", f"checkpoint.load={named}", "train.exit_at_step=5"))
    assert all(row["loss"] < 7 for row in results(tmp_path / "again"))


@pytest.mark.parametrize("steps", [1, 2])
def test_weights_that_are_not_finite_are_never_saved(cli, tmp_path, steps):
    command = train("pp", "optim.lr=1e39", "optim.warmup_steps=2", f"train.steps={steps}")
    assert_one_error(cli(*command, status=1).stderr, "weights are not finite: embedding.weight")
    assert saved_steps(tmp_path / "run") == []


def save_a_nan():
    def plant(own):
        own._learner.engine.weight_pieces()[-1].tensor[0] = math.nan

    saving.Saving._check_finite = plant


def test_inspect_and_export_name_weights_that_are_not_finite(cli, tmp_path):
    cli(*train("one", "train.steps=1", "model.mtp_layers=0"), setup=save_a_nan)
    (name,) = re.findall(r"not finite: (\S+)", cli("inspect", "run", status=1).stderr)
    assert f"{name} is not finite" in cli("export", "run", "out", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_training_outlives_a_closed_pipe(cli, tmp_path, unbroken):
    cli(*train("pp"), setup=partial(upset_output, 2))
    runs.assert_identical(tmp_path / "run", unbroken("pp"))
    assert "To resume" in (tmp_path / "run/train.log").read_text()


def upset_output(step):
    faults.before_step(lambda number: number == step and faults.close_the_pipes())


def fill_the_outputs_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_full_disk_under_the_output_ends_only_a_command_whose_result_that_is(cli, tmp_path):
    cli(*train("one"), setup=fill_the_outputs_disk)
    assert saved_steps(tmp_path / "run") == [STEPS]
    assert "No space left" in cli("plan", "--json", setup=fill_the_outputs_disk, status=1).stderr


@pytest.mark.system
@pytest.mark.parametrize("command", ["plan --json", "plan", "train --help"])
def test_other_commands_end_quietly_at_a_closed_pipe(command):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "pipeloom", *command.split()]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_metrics_that_cannot_be_written_wait_in_memory(cli, tmp_path, unbroken):
    output = cli(*train("pp"), setup=partial(faults.fill_the_metrics_disk, 2, 3)).stdout
    assert output.count("Cannot write the metrics") == 1
    runs.assert_identical(tmp_path / "run", unbroken("pp"))


@pytest.mark.parametrize("every", [2, STEPS])
def test_a_save_that_fails_once_is_made_again(cli, tmp_path, unbroken, every):
    setup = partial(faults.fail_one_write, errno.EDQUOT)
    output = cli(*train("pp", f"checkpoint.every={every}"), setup=setup).stdout
    assert output.count("Trying once more") == 1 and "quota" in output
    runs.assert_identical(tmp_path / "run", unbroken("pp"))


def half_an_hour_passes_on_rank_1(step):
    def hook(number):
        if (number, dist.get_rank()) == (step, 1):
            clock = time.monotonic
            time.monotonic = lambda: clock() + 31 * 60

    faults.before_step(hook)


@pytest.mark.system
def test_saves_come_by_the_clock_and_at_milestones(cli, tmp_path):
    cli(*train("pp"), setup=partial(half_an_hour_passes_on_rank_1, 2))
    assert saved_steps(tmp_path / "run") == [2, STEPS]
    milestones = ["checkpoint.every=2", "checkpoint.keep=2", "checkpoint.keep_every=3"]
    cli(*train("one", *milestones, "train.steps=10", "run.dir=other"))
    assert saved_steps(tmp_path / "other") == [3, 6, 9, 10]


@pytest.mark.system
def test_a_moved_folder_stops_its_job_and_the_next_job_gets_nothing(cli, start, tmp_path, unbroken):
    saves = ["checkpoint.every=1", "checkpoint.async_save=false"]
    first = start(*train("pp", *saves), setup=partial(faults.pause_before_step, 3))
    first.wait_until((tmp_path / "paused").exists)
    (tmp_path / "run").rename(tmp_path / "run.old")
    cli(*train("one", "train.steps=1"))
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    (tmp_path / "go").touch()
    finished = first.finish()
    assert finished.status == 2
    assert_one_error(finished.stderr, "was moved or deleted", "without saving step 3")
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")} == before
    cli(*train("pp", "run.dir=run.old"))
    runs.assert_identical(tmp_path / "run.old", unbroken("pp"))


def move_as_a_save_begins():
    def move(folder, *_, **__):
        if folder.name == "step_00000002" and not Path("run.old").exists():
            Path("run").rename("run.old")

    faults.before(folders, "new_scratch", move)


def test_a_folder_that_moves_as_a_save_begins_is_not_made_again(cli, tmp_path):
    cli(*train("one", "checkpoint.every=1"), setup=move_as_a_save_begins, status=2)
    assert not (tmp_path / "run").exists()
    assert saved_steps(tmp_path / "run.old") == [1]


def test_a_deleted_folder_stops_its_job_and_is_not_made_again(cli, tmp_path):
    setup = partial(upset, 3, 0, partial(shutil.rmtree, "run"))
    job = train("pp", "train.eval_every=1", "train.eval_tokens=64")
    error = cli(*job, setup=setup, status=2).stderr
    assert_one_error(error, "was moved or deleted")
    assert not list(tmp_path.glob("run*"))


@pytest.mark.system
def test_ranks_that_are_all_stopped_are_reported(start, tmp_path):
    job = start(*train("pp", "parallel.timeout_s=3"), setup=partial(faults.pause_before_step, 2))
    job.wait_until((tmp_path / "paused").exists)
    processes = family(job)
    for rank in (0, 1):
        psutil.Process(faults.pid_of(rank, tmp_path)).send_signal(signal.SIGSTOP)
    finished = job.finish(timeout=60)
    assert finished.status == 1
    assert_one_error(finished.stderr, "the job hangs", "rank 0 stopped", "rank 1 stopped")
    assert_gone(processes)


def limit_address_space():
    size = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


def test_too_low_a_ulimit_is_one_error(cli):
    large = ["model.hidden_size=2048", "model.ffn_size=8192"]
    failed = cli(*train("one", *large), setup=limit_address_space, status=1)
    assert_one_error(failed.stderr, "ran out of host memory", "`ulimit -v unlimited`")
    assert "Traceback" not in failed.output


@pytest.mark.parametrize("key", ["parallel.timeout_s", "launch.join_timeout_s"])
def test_a_timeout_that_no_clock_can_hold_is_refused(cli, key):
    error = cli(*train("one", f"{key}=1e300"), status=2).stderr
    (limit,) = re.findall(r"less than (\d+)", error)
    assert not cli(*train("pp", f"{key}={int(limit) - 1}", "train.steps=1")).stderr


def slow_down_and_report_at_once():
    progress._FIRST_S = 0.05
    for owner, name in (Engine, "forward"), (save, "write_shard"):
        faults.before(owner, name, lambda *_: time.sleep(0.3))
    faults.before(learner, "load_newest", lambda *_: time.sleep(0.3))


@pytest.mark.system
def test_loading_saving_and_validating_show_progress(cli, tmp_path):
    output = cli(*train("one", *VALIDATING), setup=slow_down_and_report_at_once).stdout
    log = (tmp_path / "run/train.log").read_text()
    for words in ("loading the weights", f"saving step {STEPS}", "validating: 0%"):
        assert f"Still {words}" in output and f"Still {words}" in log


def count_validation_programs():
    def note(*_, **__):
        with Path("programs").open("a") as file:
            file.write("built")

    faults.before(engine, "forward_program", note)


def test_validation_builds_its_program_once(cli, tmp_path):
    cli(*train("one", *VALIDATING), setup=count_validation_programs)
    assert (tmp_path / "programs").read_text() == "built"
