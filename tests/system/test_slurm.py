"""slurm/train.sbatch and plain srun, on a real Slurm with two nodes."""

import shlex
import subprocess
import sys

import pytest

from tests.system.hosts import ROOT, TRAIN, call, read_metrics, two_hosts
from tests.system.slurm_cluster import BatchJob, Slurm
from tests.system.small_run import SMALL_RUN, assert_same_losses, saved_steps

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

SCRIPT = ROOT / "slurm/train.sbatch"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with two_hosts() as hosts:
        yield Slurm(hosts, tmp_path_factory.mktemp("slurm"))


@pytest.fixture(autouse=True)
def empty_queue(slurm):
    yield
    slurm.call("scancel", "--partition=all")


def test_the_shell_scripts_are_clean():
    call("shellcheck", SCRIPT, ROOT / "docker/entrypoint.sh", ROOT / "tests/system/requirements.sh")


def test_the_script_asks_for_sbatch_when_run_by_hand():
    done = subprocess.run(["bash", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 2 and "Submit it: sbatch" in done.stderr


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_script_trains_on_its_allocation(slurm, tmp_path, reference, nodes):
    # Also a user's own experiments, and their own folder in place of the script's.
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/own.yaml").write_text("# @package _global_\nwandb: {name: own}\n")
    own = ["--config-dir", "mine", "+experiment=own", "run.dir=my run"]
    job = slurm.submit(tmp_path, f"--nodes={nodes}", SCRIPT, *own, *SMALL_RUN)
    job.finish()
    assert job.field("Restarts") == "0"
    assert f"mem={8000 * nodes}M" in job.field("TRES")
    assert_same_losses(tmp_path / "my run", reference)


def test_the_time_limit_s_warning_saves_requeues_and_resumes_and_scancel_saves(slurm, tmp_path):
    endless = [*SMALL_RUN, "train.steps=100000", "checkpoint.keep=0"]
    # The script asks for its warning five minutes ahead, so Slurm sends it within one.
    job = slurm.submit(tmp_path, "--nodes=2", "--time=6", SCRIPT, *endless)
    run_dir = tmp_path / f"outputs/slurm-{job.id}"
    job.wait_until(lambda: "requeueing" in job.output)
    before = read_metrics(run_dir)
    assert saved_steps(run_dir) == [len(before)]

    job.wait_until(lambda: len(read_metrics(run_dir)) > len(before) + 2)
    slurm.call("scancel", job.id)
    job.finish("CANCELLED")
    after = read_metrics(run_dir)
    assert job.field("Restarts") == "1"
    assert after[: len(before)] == before  # with their times: these steps did not run again
    assert [row["step"] for row in after] == list(range(1, len(after) + 1))
    assert saved_steps(run_dir) == [len(before), len(after)]


def test_a_plans_script_runs_and_prints_the_line_that_resumes_it(slurm, tmp_path, reference):
    keys = [*SMALL_RUN, "launch.nnodes=2", "train.exit_at_step=2", "run.dir=it's $a run"]
    call(sys.executable, "-m", "pipeloom", "plan", *keys, "--sbatch", "job.sbatch", cwd=tmp_path)
    call("shellcheck", "--exclude=SC2016", tmp_path / "job.sbatch")
    output = slurm.submit(tmp_path, "--time=30", "job.sbatch").finish()
    assert saved_steps(tmp_path / "it's $a run") == [2]
    sbatch, *words = shlex.split(output.partition("Or as a new Slurm job: ")[2].splitlines()[0])
    assert (sbatch, words[0]) == ("sbatch", "--nodes=2")
    slurm.submit(tmp_path, *words).finish()
    assert_same_losses(tmp_path / "it's $a run", reference)


def test_a_mistake_fails_the_job_and_is_not_requeued(slurm, tmp_path):
    job = slurm.submit(tmp_path, SCRIPT, "train.stepz=1")
    assert "stepz" in job.finish("FAILED")
    assert (job.field("ExitCode"), job.field("Restarts")) == ("2:0", "0")


@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_started_by_srun_join(slurm, tmp_path, reference, nodes):
    tasks = [f"--nodes={nodes}", f"--ntasks-per-node={4 // nodes}"]
    slurm.call("srun", *tasks, *TRAIN, *SMALL_RUN, cwd=tmp_path, timeout=180)
    (run_dir,) = (tmp_path / "outputs").iterdir()
    assert_same_losses(run_dir, reference)


def test_srun_s_tasks_that_are_given_rank_and_world_size_join(slurm, tmp_path, reference):
    script = 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$@"'
    tasks = ["--nodes=2", "--ntasks-per-node=2", "sh", "-c", script, "sh"]
    slurm.call("srun", *tasks, *TRAIN, *SMALL_RUN, "run.dir=run", cwd=tmp_path, timeout=180)
    assert_same_losses(tmp_path / "run", reference)


def test_the_script_finds_pipeloom_even_with_no_environment(slurm, tmp_path):
    stand_in = tmp_path / ".venv/bin/pipeloom"
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text('#!/bin/bash\necho "called for $1"\n')
    stand_in.chmod(0o755)
    number = slurm.call("sbatch", "--parsable", "--export=NONE", SCRIPT, cwd=tmp_path)
    assert "called for train" in BatchJob(slurm, tmp_path, number).finish()


def test_a_batch_script_without_srun_starts_its_own_ranks(slurm, tmp_path, reference):
    (tmp_path / "job.sh").write_text('#!/bin/sh\nexec "$@"\n')
    slurm.submit(tmp_path, "--ntasks=4", "job.sh", *TRAIN, *SMALL_RUN, "run.dir=run").finish()
    assert_same_losses(tmp_path / "run", reference)
