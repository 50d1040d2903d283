"""Device hygiene on the meta device, which runs anywhere, and the numerics again on GPUs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from parallel import mesh, tensor
from parallel.engine import Engine
from tests.parallel.harness import case
from tests.training.runs import assert_identical

TIED = {"tie_embeddings": True}


def step_on_meta(case):
    """There, a stray CPU tensor or a read of a value raises. Collectives only check devices."""

    def collective(*arguments, **options):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))
        return SimpleNamespace(wait=lambda: None, is_completed=lambda: True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh.DeviceMesh, "from_group", lambda *_, **__: None)
        for name in ("all_reduce", "isend", "irecv"):
            patch.setattr(dist, name, collective)
        for name in ("all_gather", "reduce_scatter"):
            patch.setattr(tensor, name, collective)
            patch.setattr(f"parallel.buckets.{name}", collective)
        engine = Engine(case.setup, case.layout, case.program(), torch.device("meta"), 0.1)
        engine.weights.publish()
        return engine.enqueue_gradients(case.own_samples(engine)).device.type


@pytest.mark.parametrize(
    ("schedule", "settings"),
    [
        ("1f1b", {"recompute": "full", "mask_documents": True}),
        ("zbv", {"dp": 2, "shard": "optimizer", "precision": "bf16"}),
        ("zero_bubble", {"tp": 2, "sequence_parallel": True, "recompute": "selective"}),
    ],
)
def test_a_step_stays_on_its_device_and_never_waits_for_it(ranks, schedule, settings):
    job = case("Et|t|m|L", schedule, {"family": "qwen3", **TIED}, pp=2, **settings)
    assert set(ranks.run(job.setup.world_size, step_on_meta, job)) == {"meta"}


def on_gpus(count, overrides):
    return pytest.param(overrides.split(), marks=pytest.mark.gpu(count), id=overrides)


GPU_JOBS = [
    on_gpus(1, "parallel.schedule=1f1b"),
    on_gpus(1, "parallel.schedule=zbv parallel.offload=true parallel.recompute=selective"),
    on_gpus(1, "data.mask_documents=true parallel.recompute=full"),
    on_gpus(1, "train.compile=true model.family=qwen3"),
    on_gpus(2, "parallel.pp=2"),
    on_gpus(2, "parallel.pp=2 parallel.schedule=zbv"),
    on_gpus(2, "parallel.pp=2 parallel.overlap_p2p=false"),
    on_gpus(2, "parallel.dp=2 parallel.shard=optimizer"),
    on_gpus(2, "parallel.dp=2 parallel.shard=full"),
    on_gpus(2, "parallel.tp=2 parallel.sequence_parallel=true"),
    on_gpus(8, "parallel.pp=2 parallel.dp=2 parallel.tp=2"),
]


def gpu_job(overrides):
    one_copy = [] if any("parallel.dp" in each for each in overrides) else ["parallel.dp=1"]
    model = ["parallel.layout=Et|t|m|L", "model.tie_embeddings=true", "model.num_kv_heads=2"]
    return [*model, *one_copy, *overrides, "train.device=cuda"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("overrides", GPU_JOBS)
def test_gpus_equal_one_process(cli, overrides, precision):
    output = cli("verify", *gpu_job(overrides), f"train.precision={precision}").stdout
    assert f"cuda rank(s) in {precision}" in output


@pytest.mark.parametrize("overrides", GPU_JOBS)
def test_gpus_resume_exactly(cli, tmp_path, overrides):
    job = ["train", *gpu_job(overrides), "train.steps=4", "train.deterministic=true"]
    cli(*job, "run.dir=unbroken")
    cli(*job, "run.dir=resumed", "train.exit_at_step=2")
    cli(*job, "run.dir=resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken", 4)
