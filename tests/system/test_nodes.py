"""One job on two hosts, with real sockets between them."""

import os
import re
import signal
import sys

import pytest

from tests.system.hosts import ROOT, TRAIN, read_metrics
from tests.system.small_run import (
    NO_WANDB_SERVER,
    SMALL_RUN,
    STEPS,
    assert_same_losses,
    saved_steps,
)
from tests.training.launchers import pod_variables

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

ENDLESS = ["train.steps=100000", "run.dir=run"]


@pytest.fixture(autouse=True)
def shared_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def node(number, *overrides):
    launch = ["launch.nnodes=2", f"launch.node_rank={number}", "launch.rendezvous=node0:29500"]
    return [*TRAIN, *SMALL_RUN, *launch, *overrides]


def start_both(hosts, *overrides):
    return [host.start(*node(number, *overrides)) for number, host in enumerate(hosts)]


def torchrun(*options):
    return [sys.executable, "-m", "torch.distributed.run", *options, ROOT / "train.py", *SMALL_RUN]


def only_run(folder):
    (run_dir,) = (folder / "outputs").iterdir()
    return run_dir


def assert_refused(job, *words):
    output = job.finish(status=2, timeout=180)
    assert output.count("error:") == 1 and "Traceback" not in output, output
    assert all(word in output for word in words), output


def test_nodes_that_start_apart_give_one_folder_and_one_node_s_losses(hosts, tmp_path, reference):
    early = hosts[1].start(*node(1))
    early.wait_until(lambda: len(hosts[1].pids()) >= 3)  # its ranks are up, and nobody listens yet
    late = hosts[0].start(*node(0))
    outputs = late.finish() + early.finish()
    assert_same_losses(only_run(tmp_path), reference)
    assert not re.search(r"Warning|\[[WE]\d", outputs), outputs


def test_hosts_that_call_themselves_loopback_as_debian_does(hosts, tmp_path, reference):
    for host in hosts:
        names = host.hosts_file.read_text()
        host.hosts_file.write_text(names.replace(host.address, "127.0.1.1"))
    for job in start_both(hosts, "launch.join_timeout_s=60"):
        job.finish()
    assert_same_losses(only_run(tmp_path), reference)


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_plain_torchrun(hosts, tmp_path, reference, rendezvous):
    jobs = []
    for number, host in enumerate(hosts):
        meeting = {
            "static": [f"--node-rank={number}", "--master-addr=node0"],
            "c10d": ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=job"],
        }
        jobs.append(host.start(*torchrun("--nnodes=2", "--nproc-per-node=2", *meeting[rendezvous])))
    for job in jobs:
        job.finish()
    assert_same_losses(only_run(tmp_path), reference)


def test_torchrun_in_a_pytorchjob_s_pods(hosts, tmp_path, reference):
    pods = [os.environ | pod_variables(number, 2, "node0", 23456, each=2) for number in (0, 1)]
    for job in [host.start(*torchrun(), env=env) for host, env in zip(hosts, pods, strict=True)]:
        job.finish()
    assert_same_losses(only_run(tmp_path), reference)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_node_is_restarted_and_the_run_goes_on(hosts, tmp_path, reference, victim):
    overrides = ["run.dir=run", "checkpoint.every=5", "launch.max_restarts=1"]
    run_dir = tmp_path / "run"
    jobs = start_both(hosts, *overrides)
    jobs[0].wait_until(lambda: saved_steps(run_dir))
    hosts[victim].power_off()
    before = read_metrics(run_dir)
    assert 5 <= len(before) < STEPS
    jobs[victim] = hosts[victim].start(*node(victim, *overrides))
    for job in jobs:
        job.finish()
    assert_same_losses(run_dir, reference)
    assert read_metrics(run_dir)[:5] == before[:5]  # with their times: these did not run again


def test_a_signal_to_one_node_saves_and_stops_both(hosts, tmp_path):
    jobs = start_both(hosts, *ENDLESS)
    jobs[0].wait_until(lambda: read_metrics(tmp_path / "run"))
    jobs[1].process.send_signal(signal.SIGTERM)
    for job in jobs:
        job.finish()
    assert saved_steps(tmp_path / "run") == [len(read_metrics(tmp_path / "run"))]
    assert [host.pids() for host in hosts] == [[], []]


def test_a_cut_link_ends_both_nodes_within_the_timeout(hosts, tmp_path):
    jobs = start_both(hosts, *ENDLESS, "parallel.timeout_s=15")
    jobs[0].wait_until(lambda: read_metrics(tmp_path / "run"))
    hosts[1].call("ip", "link", "set", "eth0", "down")
    for job in jobs:
        assert "timeout_s" in job.finish(status=None, timeout=60)
        assert job.process.returncode != 0


def test_a_different_config_is_named(hosts):
    for job in [hosts[0].start(*node(0)), hosts[1].start(*node(1, "optim.lr=0.125"))]:
        assert_refused(job, "optim.lr", "0.125")


def test_different_data_under_one_name_is_named(hosts, tmp_path):
    jobs = []
    for number, host in enumerate(hosts):
        (tmp_path / f"{number}.txt").write_text(f"Text of node {number}.\n\n" * 2000)
        (tmp_path / "corpus.txt").touch()
        own_copy = ["sh", "-c", f'mount --bind {number}.txt corpus.txt && exec "$@"', "sh"]
        jobs.append(host.start(*own_copy, *node(number, "data.sources=[corpus.txt]")))
    for job in jobs:
        assert_refused(job, "data")


def test_a_run_folder_that_one_node_cannot_see_is_named(hosts, tmp_path):
    (tmp_path / "disk").mkdir()
    own_disk = ["sh", "-c", 'mount -t tmpfs tmpfs disk && exec "$@"', "sh"]
    first = hosts[0].start(*node(0, "run.dir=disk/run"))
    second = hosts[1].start(*own_disk, *node(1, "run.dir=disk/run"))
    for job in (first, second):
        assert_refused(job, "disk/run", "even after 65 s")
    assert "Still waiting for rank 2 to see" in first.output


@pytest.mark.parametrize("number", [0, 1])
def test_a_node_whose_partner_never_comes_gives_up(hosts, number):
    job = hosts[number].start(*node(number, "launch.join_timeout_s=3"))
    assert_refused(job, "launch.join_timeout_s")


def test_a_world_of_the_wrong_size_is_refused(hosts):
    options = ["--nnodes=1", "--nproc-per-node=3", "--master-addr=node0"]
    job = hosts[0].start(*torchrun(*options))
    assert re.search(r"error: .*\b3\b", job.finish(status=1, timeout=90))


def test_one_node_listens_on_loopback_only(hosts, tmp_path):
    job = hosts[0].start(
        *TRAIN, *SMALL_RUN, *ENDLESS, "wandb.mode=offline", env=os.environ | NO_WANDB_SERVER
    )
    job.wait_until(lambda: read_metrics(tmp_path / "run"))
    sockets = hosts[0].call("ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header")
    addresses = {line.split()[4].rpartition(":")[0] for line in sockets.splitlines()}
    assert addresses and addresses <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}
