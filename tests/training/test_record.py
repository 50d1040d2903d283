"""A run's record is true, and its best state and its start are kept."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from checkpoint import save
from checkpoint.base import Base, weights_fingerprint
from checkpoint.folders import find_checkpoint
from checkpoint.manifest import read_manifest
from support.errors import UserError
from tests.checkpoint.huggingface.models import CASES, random_model
from tests.checkpoint.runs import contents, flip_byte
from tests.training import faults, runs
from tests.training.jobs import assert_one_error, metrics, upset
from tests.training.runs import checkpoint, results, saved_steps, train
from training import loop
from training.job import machine
from training.trainer import Trainer

unbroken, system = runs.unbroken, pytest.mark.system
TUNE = [
    "train", "model.init_from=base", "data.tokenizer=bytes", "data.sources=[train.txt]",
    "data.validation=[held.txt]", "train.steps=4", "train.seq_len=8", "train.micro_batch_size=4",
    "train.global_batch_size=4", "train.eval_every=0", "optim.lr=0.02", "run.dir=run",
]  # fmt: skip
LORA = [*TUNE, "model.lora.rank=2", "checkpoint.every=1", "checkpoint.async_save=false"]
FROZEN = "rank_00001.safetensors"


def make_base(folder, shift=0.0, **options):
    family, settings, _ = CASES["tied"]
    model = random_model(family, **settings)
    with torch.no_grad():
        next(model.parameters())[5, 0] += shift
    model.save_pretrained(folder, **options)


@pytest.fixture
def base(tmp_path):
    make_base(tmp_path / "base")
    (tmp_path / "train.txt").write_text("the quick brown fox " * 4 + "jumps over dogs")  # 3 steps
    (tmp_path / "held.txt").write_text("a lazy dog sleeps")
    return tmp_path / "base"


def validate_as(*losses):
    """A setup: the validation loss of step n is `losses[n]`."""
    loop._Loop._validate = lambda own: {"val_loss": losses[own.trainer.steps_done]}


def kill_before_step(step):
    upset(step, 0, lambda: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.system
def test_the_best_checkpoint_outlives_pruning_and_resumes_and_can_be_chosen(cli, tmp_path):
    job = ["train.steps=8", "train.eval_every=1", "checkpoint.every=1", "checkpoint.keep=2"]
    setup, run = partial(validate_as, None, 3, 1, 2, 3, 4, 5, 6, 7), tmp_path / "run"
    cli(*train("pp", *job, "train.exit_at_step=5"), setup=setup)
    cli(*train("one", *job, "train.exit_at_step=7"), setup=setup)
    assert saved_steps(run) == [2, 6, 7]
    for path in (run, run / "checkpoints"):
        assert find_checkpoint(path, "best") == checkpoint(run, 2)
        assert find_checkpoint(path, "6") == checkpoint(run, 6)
    assert "Exported step 2" in cli("export", "run", "out", "--step", "best").stdout
    for path, step, words in [
        (run, "3", "no checkpoint of step 3\n.*2, 6, 7"),
        (run, "worst", "`best` or a number"),
        (checkpoint(run, 7), "best", "is one checkpoint"),
    ]:
        with pytest.raises(UserError, match=words):
            find_checkpoint(path, step)
    cli(*train("one", *job, "train.exit_at_step=8", "checkpoint.keep_best=false"), setup=setup)
    assert saved_steps(run) == [7, 8]


def test_a_run_without_validation_has_no_best(unbroken):
    with pytest.raises(UserError, match="has a validation loss"):
        find_checkpoint(unbroken("one"), "best")


@pytest.mark.system
def test_a_tuning_run_validates_first_and_after_each_epoch(cli, tmp_path, base):
    cli(*TUNE, "train.steps=7", "train.eval_every=100", "train.exit_at_step=4")
    cli("resume", "run")
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == list(range(1, 8))
    assert [line["step"] for line in lines if "val_loss" in line] == [3, 6, 7]
    assert [line["step"] for line in lines if "initial_val_loss" in line] == [1]
    untrained = json.loads(cli("eval", *TUNE[1:-1]).stdout.splitlines()[-1])["loss"]
    assert lines[0]["initial_val_loss"] == pytest.approx(untrained, rel=1e-6)
    best = json.loads(cli("eval", "run", "--step", "best").stdout.splitlines()[-1])["loss"]
    assert best == pytest.approx(min(line.get("val_loss", 9) for line in lines), rel=1e-6)
    assert "step_00000006" in cli("eval", "run", "--step=6").stdout


@pytest.mark.system
def test_a_tuning_run_saves_when_its_validation_improves(cli, tmp_path, base):
    job = [*TUNE, "train.steps=7", "train.eval_every=1", "checkpoint.keep=0"]
    setup = partial(validate_as, 9, 5, 6, 4, 7, 4.5, 3, 8)
    cli(*job, "train.exit_at_step=4", setup=setup)
    cli("resume", "run", setup=setup)
    assert saved_steps(tmp_path / "run") == [1, 3, 4, 6, 7]


@pytest.mark.system
def test_a_branch_of_a_run_from_a_checkpoints_weights_is_still_tuning(cli, tmp_path, base):
    cli(*TUNE, "train.steps=1", "run.dir=first")
    cli(
        "train", *TUNE[2:], "checkpoint.load=first", "checkpoint.weights_only=true", "train.steps=1"
    )
    cli("resume", "run", "run.dir=branch", "train.steps=4", "train.eval_every=100")
    assert [line["step"] for line in metrics(tmp_path / "branch") if "val_loss" in line] == [3, 4]


def test_a_run_knows_its_base_and_refuses_another(cli, tmp_path, base):
    cli(*LORA, "train.exit_at_step=1")
    recorded = read_manifest(checkpoint(tmp_path / "run", 1)).state.base
    assert recorded == Base(str(base), None, weights_fingerprint(base))
    make_base(tmp_path / "other", shift=1)
    before = contents(tmp_path / "run")
    assert "new run.dir" in cli(*LORA, "model.init_from=other", status=2).stderr
    assert contents(tmp_path / "run") == before

    cli("resume", "run", "run.dir=branch")
    cli("export", "branch", "adapter", "--adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(base)
    shutil.rmtree(base)
    make_base(base, max_shard_size="20KB")
    assert len(list(base.glob("*.safetensors"))) > 1 and not recorded.is_replaced()
    shutil.rmtree(base)
    (tmp_path / "other").rename(base)
    assert "no longer holds" in cli("export", "run", "out", "--adapter", status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_hub_name_and_its_revision_are_kept_apart():
    assert Base.named("team/model@abc") == Base("team/model", "abc")


def test_a_flipped_bit_in_the_frozen_weights_is_mended_by_the_next_save(cli, tmp_path, base):
    flip = partial(flip_byte, checkpoint(Path("run"), 2) / FROZEN, -2000)
    cli(*LORA, "checkpoint.keep=0", setup=partial(upset, 3, 0, flip))
    for step in ("1", "4"):
        assert "all good" in cli("inspect", "run", "--step", step).stdout


@pytest.mark.parametrize(
    "harm", [partial(flip_byte, position=-2000), pytest.param(Path.unlink, marks=system)]
)
def test_intact_adapters_resume_on_their_base_and_on_no_other(cli, tmp_path, base, harm):
    cli(*LORA, "checkpoint.keep=0", "run.dir=unbroken")
    runs.copy_until(2, tmp_path / "unbroken", tmp_path / "run")
    for step in (1, 2):
        harm(checkpoint(tmp_path / "run", step) / FROZEN)
    base.rename(tmp_path / "aside")
    make_base(base, shift=1)
    assert "no checkpoint of" in cli(*LORA, status=2).stderr
    shutil.rmtree(base)
    (tmp_path / "aside").rename(base)
    assert "Its adapters are intact" in cli("resume", "run").stdout
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
    assert "all good" in cli("inspect", "run").stdout


def without_hard_links():
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    link = os.link
    os.link = lambda source, target: (refuse if "scratch" in str(target) else link)(source, target)
    kill_before_step(3)


@pytest.mark.system
@pytest.mark.parametrize(
    "setup", [partial(kill_before_step, 3), pytest.param(without_hard_links, marks=system)]
)
def test_a_branch_that_is_killed_before_its_first_save_keeps_its_start(
    cli, tmp_path, unbroken, setup
):
    source, parent, run = unbroken("one"), tmp_path / "parent", tmp_path / "run"
    runs.copy_until(1, source, parent)
    branch = train("one", "checkpoint.load=parent")
    cli(*branch, "optim.lr=0.5", setup=setup, status=1)
    assert len(results(run)) == 1 and not saved_steps(run)
    shutil.rmtree(checkpoint(parent, 1))
    shutil.copytree(checkpoint(source, 3), checkpoint(parent, 3))
    other = cli(*train("one", f"checkpoint.load={checkpoint(parent, 3)}"), status=2)
    assert_one_error(other.stderr, "step_00000001", "new run.dir")
    assert_one_error(cli(*train("one"), status=2).stderr, "step_00000001", "pipeloom resume")
    cli(*branch)
    assert results(run) == results(source)[1:]
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_00000004"]


@pytest.mark.system
def test_resume_needs_nothing_of_a_killed_branch_s_parent(cli, tmp_path, unbroken):
    runs.copy_until(1, unbroken("one"), tmp_path / "parent")
    branch = train("one", "checkpoint.load=parent/checkpoints/step_00000001")
    cli(*branch, setup=partial(kill_before_step, 3), status=1)
    shutil.rmtree(tmp_path / "parent")
    cli("resume", "run")
    assert results(tmp_path / "run") == results(unbroken("one"))[1:]


@system
def test_a_branch_keeps_no_metrics_of_a_dead_job_in_its_folder(cli, tmp_path, unbroken):
    cli(*train("one", "train.seed=7"), setup=partial(kill_before_step, 3), status=1)
    cli(*train("one", f"checkpoint.load={checkpoint(unbroken('one'), 2)}"))
    assert results(tmp_path / "run") == results(unbroken("one"))[2:]


def fail(*_):
    raise ValueError("no step")


def test_a_job_that_takes_no_step_changes_nothing(cli, tmp_path, unbroken):
    run = shutil.copytree(unbroken("one"), tmp_path / "run")
    before = contents(run)
    other = ["optim.lr=0.5", "wandb.mode=offline"]
    assert "Nothing to do" in cli(*train("one", *other)).stdout
    assert contents(run) == before
    setup = partial(faults.before, Trainer, "step", fail)
    cli(*train("one", *other, "train.steps=9"), setup=setup, status=1)
    assert contents(run) | {"train.log": b""} == before | {"train.log": b""}  # it has the error


def prune_as_the_export_reads():
    from checkpoint.shards import ShardReader

    def prune(*_):
        shutil.rmtree(checkpoint(Path("run"), 4), ignore_errors=True)

    faults.before(ShardReader, "fill", prune)


def test_a_step_that_is_pruned_while_it_is_exported_is_not_called_damaged(cli, tmp_path, unbroken):
    shutil.copytree(unbroken("one"), tmp_path / "run")
    error = cli("export", "run", "out", setup=prune_as_the_export_reads, status=2).stderr
    assert "a running job prunes" in error and "damaged" not in error


@pytest.mark.system
def test_resuming_a_running_job_says_that_it_runs(cli, start, tmp_path):
    job = start(*train("one", "checkpoint.every=1"), setup=partial(faults.pause_before_step, 4))
    job.wait_until((tmp_path / "paused").exists)
    job.wait_until(checkpoint(tmp_path / "run", 3).exists)
    for named in ("run", str(checkpoint(tmp_path / "run", 2))):
        assert_one_error(cli("resume", named, status=2).stderr, "another job is running")


def with_little_host_memory():
    def shrink(*_):
        machine.host_memory_bytes = lambda: 1 << 20

    faults.before(Trainer, "__init__", shrink)
    save.Snapshot.take = fail


@pytest.mark.system
def test_a_node_without_room_for_a_snapshot_saves_without_one(cli, tmp_path, unbroken):
    output = cli(*train("pp"), setup=with_little_host_memory).stdout
    assert output.count("Training waits for each save") == 1
    runs.assert_identical(tmp_path / "run", unbroken("pp"))
    assert "Training waits" not in (unbroken("pp") / "train.log").read_text()


def leave_rank_1_little_device_memory():
    from parallel.device import platform_of

    platform = type(platform_of("cpu"))
    platform.usable_memory_bytes = lambda *_: 1000 if torch.distributed.get_rank() else 1 << 40


@pytest.mark.system
def test_a_device_with_less_memory_than_the_plan_needs_is_named_once(cli):
    output = cli(*train("pp", "train.steps=1"), setup=leave_rank_1_little_device_memory).stdout
    assert output.count("of its GPU") == 1 and "Rank 1 can use" in output
