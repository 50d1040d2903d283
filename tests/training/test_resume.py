"""A run goes on from its checkpoint, in the same shape or any other."""

import itertools
import json
import math
import os
import resource
import stat
import sys
from functools import partial

import pytest

from tests.checkpoint.runs import contents, flip_byte, names_in
from tests.marks import slow
from tests.training import faults, runs
from tests.training.runs import HALF, SHAPES, STEPS, checkpoint, results, train

unbroken = runs.unbroken

# `make test-system` runs all the other shapes and pairs.
QUICK = ("zbv", "dp-optimizer", "dp-full", "tp")
PAIRS = [("dp-full", "empty-rank"), ("tp", "dp-optimizer"), ("zbv", "tp"), ("tp", "cp")]


@pytest.mark.parametrize("shape", [slow(shape, unless=shape in QUICK) for shape in SHAPES])
def test_a_resume_in_the_same_shape_is_exact(cli, tmp_path, unbroken, shape):
    runs.copy_until(HALF, unbroken(shape), tmp_path / "run")
    assert f"Resuming from step {HALF}" in cli(*train(shape)).stdout
    runs.assert_identical(tmp_path / "run", unbroken(shape))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [slow(*pair, unless=pair in PAIRS) for pair in itertools.permutations(SHAPES, 2)],
)
def test_a_resume_in_another_shape_equals_one_process(cli, tmp_path, unbroken, saved, loaded):
    runs.copy_until(HALF, unbroken(saved), tmp_path / "run")
    assert f"Resuming from step {HALF}" in cli(*train(loaded)).stdout
    runs.assert_close(tmp_path / "run", unbroken("one"))


@pytest.mark.system
def test_a_run_in_legs_keeps_its_plan_and_its_id(cli, tmp_path, unbroken):
    run = tmp_path / "run"
    first = cli(*train("one", "train.exit_at_step=1", "checkpoint.async_save=false"))
    assert f"Stopped after step 1 of {STEPS}" in first.stdout
    second = cli(*train("one")).stdout
    changes = second.partition("Settings that changed since then:\n")[2].partition("step 2/")[0]
    assert changes == "  train.exit_at_step: 1 -> None\n  checkpoint.async_save: False -> True\n"
    runs.assert_identical(run, unbroken("one"))
    assert state(run, 1)["run_id"] == state(run, STEPS)["run_id"]

    before = contents(run / "checkpoints"), results(run)
    assert "Nothing to do" in cli(*train("one")).stdout
    assert (contents(run / "checkpoints"), results(run)) == before


def state(run_dir, step):
    return json.loads((checkpoint(run_dir, step) / "manifest.json").read_text())["state"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (["model.ffn_size=24", "model.tie_embeddings=false"], ["ffn_size is 24", "tie_embeddings"]),
        (["model.num_layers=3", "model.rope.theta=500"], ["num_layers is 3", "rope.theta is 500"]),
    ],
)
def test_another_architecture_is_refused_with_its_keys(cli, tmp_path, unbroken, changes, named):
    runs.copy_until(HALF, unbroken("one"), tmp_path / "run")
    before = contents(tmp_path / "run")
    lines = cli(*train("one", *changes), status=2).stderr.splitlines()
    assert len(lines) == 4
    assert all(any(f"model.{words}" in line for line in lines) for words in named)
    assert contents(tmp_path / "run") == before


@pytest.mark.system
def test_load_starts_a_new_run_from_a_whole_state(cli, tmp_path, unbroken):
    source = unbroken("zbv")
    before = contents(source)
    without_model = [word for word in train("one") if not word.startswith("model.")]
    cli(*without_model, f"checkpoint.load={checkpoint(source, HALF)}", "train.exit_at_step=3")
    cli(*without_model, f"checkpoint.load={checkpoint(source, HALF)}")  # its own step 3 comes first
    assert "Resuming from step 3" in (tmp_path / "run/train.log").read_text()
    runs.assert_close(tmp_path / "run", source, first_step=HALF + 1)
    assert state(tmp_path / "run", STEPS)["run_id"] != state(source, STEPS)["run_id"]
    assert contents(source) == before


def test_load_can_take_the_weights_alone(cli, tmp_path, unbroken):
    source, run = unbroken("zbv"), tmp_path / "run"
    load = [f"checkpoint.load={source}", "checkpoint.weights_only=true", "model.init_from=a/b"]
    output = cli(*train("one", *load, "optim.lr=0", "train.steps=1", "optim.clip_norm=0")).stdout
    assert "model.init_from=a/b is not read" in output
    found = runs.tensors(checkpoint(run, 1))
    for (_, name), weight in runs.tensors(checkpoint(source, STEPS), ["weight"]).items():
        assert (found["weight", name] == weight).all()
        # Only moments that began at zero hold one and the same gradient after a step.
        squared = (found["exp_avg", name] / 0.1) ** 2
        assert found["exp_avg_sq", name] / 0.001 == pytest.approx(squared, rel=1e-4)
    for key in ("data", "tokens", "optimizer_steps"):
        assert state(run, 1)[key] == state(source, 1)[key]


def test_damaged_checkpoints_are_passed_over_loudly_and_kept(cli, tmp_path, unbroken):
    run = tmp_path / "run"
    runs.copy_until(STEPS, unbroken("zbv"), run)
    flip_byte(checkpoint(run, 4) / "rank_00001.safetensors")
    os.truncate(checkpoint(run, 3) / "rank_00000.safetensors", 100)
    damaged = [contents(checkpoint(run, step)) for step in (3, 4)]
    assert "fails its checksum" in cli("inspect", "run", status=1).stderr
    load = train("zbv", "run.dir=new", "checkpoint.load=run", "train.steps=5")
    assert "fails its checksum" in cli(*load, status=2).stderr

    output = cli(*train("zbv", "checkpoint.keep=1", "checkpoint.every=0")).stdout
    for words in ("rank_00001.safetensors fails its checksum", "is truncated", "Falling back to"):
        assert words in output and words in (run / "train.log").read_text()
    runs.assert_identical(run, unbroken("zbv"))
    kept = (checkpoint(run, 3), run / "checkpoints/damaged_step_00000004_1")
    assert [contents(folder) for folder in kept] == damaged
    assert "pp=2" in cli("inspect", "run").stdout


def test_a_run_with_no_good_checkpoint_does_not_start_afresh(cli, tmp_path, unbroken):
    run = tmp_path / "run"
    runs.copy_until(HALF, unbroken("one"), run)
    (checkpoint(run, 1) / "manifest.json").unlink()
    (checkpoint(run, 2) / "rank_00000.safetensors").unlink()
    before = contents(run)
    message = cli(*train("one"), status=2).stderr
    assert "manifest.json is missing" in message and "00.safetensors is missing" in message
    assert contents(run) == before


def test_a_second_job_is_refused_and_a_dead_ones_lock_blocks_nothing(
    cli, start, tmp_path, unbroken
):
    first = start(*train("one"), setup=partial(faults.pause_before_step, 3))
    first.wait_until((tmp_path / "paused").exists)
    before = contents(tmp_path / "run")
    assert "another job is running" in cli(*train("one"), status=2).stderr
    assert contents(tmp_path / "run") == before
    first.kill()
    assert "starts again at step 1" in cli(*train("one"), setup=partial(os.umask, 0o002)).stdout
    runs.assert_identical(tmp_path / "run", unbroken("one"))
    saved = (tmp_path / "run/checkpoints").rglob("*")
    assert {stat.S_IMODE(path.stat().st_mode) for path in saved} == {0o664, 0o775}


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("run/checkpoints", "not a run's folder"),
        ("run/checkpoints/step_00000001", "not a run's folder"),
        ("run/config.yaml/below", "not a writable folder"),
        ("project", "config.yaml would be overwritten"),
        ("x" * 300, "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_run_folder_is_refused(cli, tmp_path, unbroken, folder, words):
    runs.copy_until(1, unbroken("one"), tmp_path / "run")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.yaml").write_text("mine")
    (tmp_path / "project/train.log").write_text("mine too")
    before = contents(tmp_path)
    assert words in cli(*train("one", f"run.dir={folder}"), status=2).stderr
    assert contents(tmp_path) == before


def overflow_after_step_1():
    from parallel import engine

    def overflow(step):
        if step > 1:
            engine._row_norms = lambda flat: [flat.new_full((1,), math.inf)]

    faults.before_step(overflow)


@pytest.mark.system
def test_skipped_steps_are_saved_as_such_and_too_many_end_the_run(cli, tmp_path, unbroken):
    run, command = tmp_path / "run", train("pp", "checkpoint.every=1")
    finished = cli(*command, setup=overflow_after_step_1, status=1)
    assert "not finite for 3 steps in a row, up to step 4" in finished.stderr
    after, before = runs.tensors(checkpoint(run, 3)), runs.tensors(checkpoint(unbroken("pp"), 1))
    assert all((after[key] == before[key]).all() for key in before)
    cli(*command)
    assert [state(run, step)["optimizer_steps"] for step in (3, 4)] == [1, 2]


def limit_file_size(size):
    sys.dont_write_bytecode = True  # Python would keep a .pyc that the limit cut short
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("steps", [3, 1000], ids=["the last save", "an earlier one"])
def test_a_failed_save_ends_the_job_with_one_message(cli, tmp_path, unbroken, steps):
    run = tmp_path / "run"
    runs.copy_until(HALF, unbroken("zbv"), run)
    command = train("zbv", f"train.steps={steps}", "checkpoint.every=3", "checkpoint.keep=1")
    finished = cli(*command, setup=partial(limit_file_size, 50_000), status=2)
    assert finished.stderr.count("error:") == 1 and "Traceback" not in finished.output
    (retry,) = [line for line in finished.stdout.splitlines() if "Trying once more" in line]
    assert "could not save" in retry and "step_00000003" in retry
    last = len(results(run))  # the second try is of the step that training has reached by then
    assert last <= 6 and f"could not save {checkpoint(run, last)}: File too" in finished.stderr
    # Step 3 has shown that step 2 is sound, so step 1 was pruned to make room.
    assert [name for name in names_in(run) if name[0] != "."] == ["step_00000002"]
    assert contents(checkpoint(run, 2)) == contents(checkpoint(unbroken("zbv"), 2))


def test_a_new_blend_more_steps_and_longer_samples_repeat_nothing(cli, tmp_path):
    """Each source has bytes of its own, each of them once."""
    sources = {"a.jsonl": range(33, 80), "b.jsonl": range(80, 127)}
    for name, codes in sources.items():
        lines = (json.dumps({"text": chr(code)}) + "\n" for code in codes)
        (tmp_path / name).write_text("".join(lines))
    common = ["data.validation_fraction=0", "train.global_batch_size=2"]
    first = train("one", *common, "data.sources=[a.jsonl]", "train.steps=2")
    cli(*first, setup=faults.record_inputs)
    blend = "data.sources=[{path:a.jsonl,weight:1},{path:b.jsonl,weight:1}]"
    second = train("dp-none", *common, blend, "train.steps=5", "train.seq_len=20")
    output = cli(*second, setup=faults.record_inputs).stdout
    for words in ("b.jsonl is a new source", "train.steps: 2 -> 5", "train.seq_len: 8 -> 20"):
        assert words in output
    seen = [int(word) for word in (tmp_path / "inputs").read_text().split() if word != "256"]
    assert len(set(seen)) == len(seen)
    assert [sum(code in codes for code in seen) for codes in sources.values()] == [16 + 30, 30]
    assert results(tmp_path / "run")[-1]["tokens"] == 2 * 16 + 3 * 40

    (tmp_path / "a.jsonl").write_text('{"text": "something else altogether"}')
    assert "content of a.jsonl has changed" in cli(*first, status=2).stderr
