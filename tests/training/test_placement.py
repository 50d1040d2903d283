"""What a process makes of the variables of srun, a PyTorchJob or a script of the user's."""

import pytest
import yaml

from conf.schema import LaunchConfig
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.processes import ROOT
from tests.training.jobs import JOB
from tests.training.launchers import pod_variables, srun_task
from training.job.degrees import check_launch
from training.job.placement import Placement, outer_placement
from training.job.resolve import plan_job

BY_HAND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "master", "MASTER_PORT": "23456"}
POD = pod_variables(1, 2, "master", 23456)


@pytest.fixture
def under(monkeypatch):
    def under(variables, *overrides):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        job = plan_job(load_config([*JOB, *overrides], "train"))
        check_launch(job.config, job.setup, job.outer)
        return job

    return under


def test_srun_s_variables_place_a_rank_and_sbatch_s_do_not(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "28")
    assert outer_placement(LaunchConfig()) is None
    step = {"STEP_TASKS_PER_NODE": "8(x3),4", "STEP_NODELIST": "gpu[07-09,12],cpu3"}
    for name, value in srun_task(25, 28, NODEID=3, LOCALID=1, **step).items():
        monkeypatch.setenv(name, value)
    assert outer_placement(LaunchConfig()) == Placement(25, 28, 1, 4, "srun", ("gpu07", 20056))
    # As in slurm/train.sbatch: srun starts one task a node, and that starts the ranks.
    assert outer_placement(LaunchConfig(nnodes=4)) is None


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({}, (1, 2, "srun")),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, (1, 2, "srun")),
        ({"LOCAL_RANK": "1"}, (1, 2, "srun")),
        ({"CUDA_VISIBLE_DEVICES": "1"}, (0, 1, "srun")),  # the script has picked its GPU
        ({"SLURM_STEP_NUM_TASKS": "1"}, (0, 1, "your launcher")),  # ranks inside one task
        ({"LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "job"}, (0, 1, "torchrun")),
    ],
)
def test_srun_s_tasks_with_rank_and_world_size_know_their_place_on_the_node(
    under, others, expected
):
    outer = under(srun_task(1, 2) | BY_HAND | others).outer
    assert (outer.local_rank, outer.local_size, outer.launcher) == expected


@pytest.mark.parametrize(
    ("variables", "overrides", "ranks"),
    [
        (POD, [], 2),
        (POD, ["parallel.dp=4"], 8),
        (pod_variables(1, 2, "master", 23456, each=2), [], 4),
        ({name: value for name, value in POD.items() if name.startswith("PET_")}, [], 2),
        (BY_HAND, ["launch.nnodes=2", "parallel.dp=2"], 4),
    ],
    ids=["auto", "dp", "nprocPerNode", "TrainJob", "old operator"],
)
def test_a_pod_is_a_node_that_starts_its_ranks(under, variables, overrides, ranks):
    job = under(variables, "train.global_batch_size=8", *overrides)
    launch = job.config.launch
    assert (launch.nnodes, launch.node_rank, launch.rendezvous) == (2, 1, "master:23456")
    assert job.outer is None and job.setup.world_size == ranks


@pytest.mark.system
def test_typed_keys_win_over_a_pod_s_variables(under):
    launch = under(POD, "launch.rendezvous=other:1").config.launch
    assert (launch.node_rank, launch.rendezvous) == (1, "other:1")
    alone = under(POD, "launch.nnodes=1")
    assert alone.outer is None and alone.config.launch.node_rank == 0


@pytest.mark.parametrize(
    "variables",
    [BY_HAND, POD | {"LOCAL_RANK": "0"}, pod_variables(0, 1, "master", 23456) | BY_HAND],
)
def test_a_process_that_was_started_as_a_rank_stays_one(under, variables):
    job = under(variables)
    assert job.outer == Placement(1, 2, 0, 1, "your launcher", ("master", 23456))
    assert job.config.launch.nnodes == 1


@pytest.mark.parametrize(
    ("variables", "overrides", "words"),
    [
        (pod_variables(0, 3, "master", 1, each=1), [], r"make 3 rank\(s\)"),
        (pod_variables(0, 2, "master", 1, each=2), ["parallel.dp=1"], r"make 4 rank\(s\)"),
        ({"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "worker-0:1"}, [], "elastic"),
        (BY_HAND | {"RANK": "2"}, [], "RANK=2 is not below"),
    ],
)
def test_variables_that_cannot_give_the_job_are_refused(under, variables, overrides, words):
    with pytest.raises(UserError, match=words):
        under(variables, *overrides)


def test_the_manifest_gives_each_rank_a_gpu_and_keeps_the_run(monkeypatch):
    spec = yaml.safe_load((ROOT / "kubernetes/pytorchjob.yaml").read_text())["spec"]
    roles = spec["pytorchReplicaSpecs"].values()
    pods = sum(role["replicas"] for role in roles)
    for name, value in pod_variables(0, pods, "master", 23456, spec["nprocPerNode"]).items():
        monkeypatch.setenv(name, value)
    for role in roles:
        (container,) = role["template"]["spec"]["containers"]
        job = plan_job(load_config(container["args"], "train"))
        assert job.setup.world_size == pods * container["resources"]["limits"]["nvidia.com/gpu"]
        assert job.config.run.dir.startswith(container["volumeMounts"][0]["mountPath"])
