"""Ranks that must find each other: two nodes, pods and srun, all on loopback."""

import os
import signal
import socket
import time
from functools import partial

import pytest

from tests.training.jobs import (
    ENDLESS,
    JOB,
    assert_one_error,
    assert_one_run_with,
    family,
    free_port,
    metrics,
)
from tests.training.launchers import pod_variables, srun_task


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def node(start, port):
    def node(number, *overrides, **options):
        launch = [f"launch.node_rank={number}", f"launch.rendezvous=127.0.0.1:{port}"]
        return start("train", *JOB, "launch.nnodes=2", *launch, *overrides, **options)

    return node


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def assert_refused(command, *words, status=2):
    ended = command.finish(timeout=60)
    assert ended.status == status and ended.stderr.startswith("error:"), ended.output
    assert_one_error(ended.stderr, *words)
    assert "Traceback" not in ended.output


@pytest.mark.system
def test_nodes_that_start_seconds_apart_share_one_folder(node, tmp_path, job_losses):
    early = node(1)
    early.wait_until(lambda: len(family(early)) == 2)
    time.sleep(1)  # the next second would name another folder
    late = node(0)
    ends = [command.finish() for command in (late, early)]
    assert [(end.status, end.stderr) for end in ends] == [(0, ""), (0, "")]
    assert ends[1].stdout == ""
    assert_one_run_with(job_losses, tmp_path)


@pytest.mark.system
def test_a_signal_to_one_node_ends_a_multirun_on_both(node, tmp_path):
    nodes = [node(number, *ENDLESS, "train.seed=1,2", "--multirun") for number in (0, 1)]
    nodes[0].wait_until(lambda: metrics(tmp_path / "run/0"))
    family(nodes[1])[0].send_signal(signal.SIGTERM)
    assert [command.finish(timeout=60).status for command in nodes] == [0, 0]
    assert list(tmp_path.glob("run/0/checkpoints/step_*")) and not (tmp_path / "run/1").exists()


def older_install_with_own_files(folder):
    from training.launch import rank

    rank.__version__ = "0.0.1"
    os.chdir(folder)


def test_a_different_config_version_and_data_are_each_named(node, tmp_path):
    for folder, text in ((tmp_path, "One text. "), (tmp_path / "other", "Another. ")):
        folder.mkdir(exist_ok=True)
        (folder / "corpus.txt").write_text(text * 100)
    data, setup = "data.sources=[corpus.txt]", partial(older_install_with_own_files, "other")
    for command in (node(0, data), node(1, data, "train.seed=7", setup=setup)):
        named = ["train.seed is 1234 on rank 0, and 7 on rank 1", "the data's content", "0.0.1"]
        assert_refused(command, *named)
    assert not (tmp_path / "outputs").exists()


def test_nodes_that_expect_different_worlds_say_so(node):
    for command in (node(0), node(1, "parallel.dp=2")):
        assert_refused(command, "a world of 4 ranks, and rank 0 one of 2")


def test_a_node_that_stays_alone_gives_up(node, closed_port):
    first = node(0, "launch.join_timeout_s=0.2")
    second = node(1, "launch.join_timeout_s=0.2", f"launch.rendezvous=127.0.0.1:{closed_port}")
    assert_refused(first, "rank(s) 1 of 2 did not join", "launch.join_timeout_s")
    assert_refused(second, f"cannot reach the rendezvous at 127.0.0.1:{closed_port}")


def test_a_node_that_waits_for_the_others_can_be_stopped(node, closed_port):
    waiting = node(1, f"launch.rendezvous=127.0.0.1:{closed_port}")
    waiting.wait_until(lambda: len(family(waiting)) == 2)
    family(waiting)[0].send_signal(signal.SIGTERM)
    assert_refused(waiting, "stopped by a signal", status=1)


def no_grace():
    from training.launch import rendezvous

    rendezvous._GRACE_S = 0


def test_a_port_that_another_program_holds_and_never_answers_on(node, port):
    with socket.create_server(("127.0.0.1", port)):
        first, second = node(0), node(1, "launch.join_timeout_s=0.5", setup=no_grace)
        assert_refused(first, f"cannot listen on port {port}")
        assert_refused(second, "rank 1 could not connect", status=1)


def test_each_pod_of_a_pytorchjob_starts_its_ranks(start, tmp_path, port, job_losses):
    pods = [pod_variables(number, 2, "127.0.0.1", port, each=2) for number in (0, 1)]
    ends = [command.finish() for command in [start("train", *JOB, env=env) for env in pods]]
    assert [(end.status, end.stderr) for end in ends] == [(0, ""), (0, "")]
    assert "on 4 cpu rank(s)" in ends[0].stdout
    assert_one_run_with(job_losses, tmp_path)


@pytest.fixture
def srun(start, tmp_path, port):
    def srun(tasks, *overrides):
        step = {"MASTER_PORT": str(port), "TMPDIR": str(tmp_path)}
        variables = [srun_task(rank, tasks, SRUN_COMM_PORT=port) | step for rank in range(tasks)]
        commands = [start("train", *JOB, *overrides, env=env) for env in variables]
        return [command.finish() for command in commands]

    return srun


def test_ranks_with_srun_s_environment_join(srun, tmp_path, job_losses):
    assert [(task.status, task.stderr) for task in srun(2)] == [(0, ""), (0, "")]
    assert_one_run_with(job_losses, tmp_path)


def test_a_world_of_the_wrong_size_is_refused_once(srun):
    tasks = srun(3)
    assert [task.status for task in tasks] == [2, 2, 2]
    assert_one_error("".join(task.output for task in tasks), "srun started 3 rank(s)")
