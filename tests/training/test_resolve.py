import pytest

from model.assembled import model_parameters
from pipeloom.commands.verify import fit_to_machine
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from support.log import held_back
from training.job import machine
from training.job.degrees import choose_compile
from training.job.resolve import plan_job, resolve_job
from training.job.saved import with_whole_run


@pytest.fixture(autouse=True)
def gpus(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "gpu_memory_bytes", lambda kind: 80 * machine.GIB)
    monkeypatch.setattr(machine, "gpu_has_bf16", lambda kind: True)
    monkeypatch.setattr(machine, "has_triton", lambda: True)
    monkeypatch.setattr(machine, "gpu_name", lambda kind="cuda": "NVIDIA H100 80GB HBM3")

    def gpus(count):
        monkeypatch.setattr(machine, "gpu_count", lambda kind="cuda": count * (kind == "cuda"))

    gpus(0)
    return gpus


def planned(arguments):
    return plan_job(load_config(arguments.split(), "train"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            "train.global_batch_size=30 train.micro_batch_size=4",
            "not a multiple of train.micro_batch_size=4 × parallel.dp=1",
        ),
        ("model.num_heads=5", "num_heads=5 does not divide model.hidden_size=64"),
        ("model.num_kv_heads=3", "num_kv_heads=3 does not divide model.num_heads=4"),
        ("model.head_dim=7", "RoPE turns pairs"),
        ("train.seq_len=1000000", "train.seq_len"),
        ("model.vocab_size=100", "vocab"),
        ("model.num_kv_heads=2 parallel.tp=8", "tp=8 cannot split model.num_heads=4 with 2 key"),
        ("parallel.sequence_parallel=true", "no effect with parallel.tp=1"),
        (
            "parallel.tp=2 parallel.sequence_parallel=true train.seq_len=7 "
            "train.micro_batch_size=1",
            "Make train.seq_len a multiple of 2",
        ),
        ("parallel.fsdp.min_params=5", "no effect with parallel.shard=none"),
        ("parallel.shard=full parallel.fsdp.modules=[blocks.*]", "matches no module"),
        ("parallel.shard=full parallel.schedule=zbv", "cannot run with parallel.shard=full"),
        ("parallel.pp=2 parallel.layout=Et|(tt|)*7L", "9 stages"),
        ("parallel.layout=EttL model.num_layers=3", "model.num_layers"),
        ("parallel.layout=EttL parallel.virtual_stages=2", "gives each rank 1"),
        ("parallel.memory_limit_gib=0.001", "rank 0"),
        ("model.rope.factor=2", "no effect with model.rope.kind=default"),
        ("model.rope.kind=yarn", "needs model.rope.original_positions"),
        ("optim.min_lr=1", "above optim.lr"),
        ("optim.betas=[0.9]", "two numbers"),
        ("train.exit_at_step=101", "after the last"),
        ("train.device=cuda", "needs 1 GPU"),
        ("checkpoint.weights_only=true", "Set checkpoint.load too"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(tmp_path, arguments, words):
    with pytest.raises(UserError, match=words):
        resolve_job(load_config(arguments.split(), "train"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "layers", "stages"),
    [
        ("parallel.pp=2", 8, 8),
        ("parallel.pp=1", 8, 8),
        ("parallel.layout=even", 8, 4),
        ("parallel.layout=even parallel.virtual_stages=2 model.num_layers=16", 16, 8),
        ("parallel.layout=E|(t|)*3,m|m||L", 3, 8),
    ],
)
def test_the_layout_sets_the_depth(change, layers, stages):
    job = planned(f"+experiment=llama_pp4 {change}")
    assert (job.setup.architecture.num_layers, len(job.plan.layout.stages)) == (layers, stages)


@pytest.mark.parametrize(
    ("count", "arguments", "expected"),
    [
        (0, "parallel.pp=2", ("cpu", "fp32", 1, "none")),
        (8, "parallel.pp=2", ("cuda", "bf16", 4, "optimizer")),
        (8, "+experiment=llama_pp4 parallel.pp=1", ("cuda", "bf16", 4, "optimizer")),
        (6, "parallel.pp=2", ("cuda", "bf16", 2, "optimizer")),
        (8, "parallel.pp=2 train.device=cpu", ("cpu", "fp32", 1, "none")),
        (4, "parallel.pp=4 launch.nnodes=2", ("cuda", "bf16", 2, "optimizer")),
    ],
)
def test_what_is_left_unset_follows_the_machine(gpus, count, arguments, expected):
    gpus(count)
    setup = planned(arguments).setup
    assert (setup.device, setup.precision, setup.dp, setup.shard) == expected


def test_gpus_left_idle_and_settings_without_effect_are_named(gpus):
    gpus(3)
    idle, weight = sorted(planned("model.mtp_loss_weight=0.5").notices)
    assert "2 of 3 GPUs" in idle and "multiple of 12" in idle and "no m layer" in weight


def test_a_gpu_keeps_room_for_what_is_no_tensor(gpus):
    gpus(1)
    assert "limit of 76.0 GiB" in planned("model=llama3_8b").plan.overflow


@pytest.mark.parametrize("count", [2, 3])
def test_too_few_gpus_mean_the_cpu_and_advice(gpus, count):
    gpus(count)
    job = planned("+experiment=llama_pp4")
    assert job.setup.device == "cpu"
    assert "parallel.pp=2" in job.notices[0]


@pytest.mark.parametrize(("name", "count"), [("8b", 8_030_261_248), ("70b", 70_553_706_496)])
def test_llama_3_has_its_published_size_and_fits(name, count):
    job = planned(f"+experiment=llama3_{name}")
    assert sum(spec.numel() for spec in model_parameters(job.setup.architecture).values()) == count
    assert job.plan.overflow is None and job.plan.peak_bytes < 80e9


@pytest.mark.system
def test_ranks_that_share_gpus_share_their_memory(gpus):
    gpus(1)
    assert "parallel.share_gpus=true" in planned("+experiment=llama_pp4").notices[0]
    job = planned("+experiment=llama_pp4 parallel.share_gpus=true")
    assert (job.setup.device, job.setup.ranks_per_gpu) == ("cuda", 4)
    assert "4 ranks take turns" in job.notices[0]
    gpus(3)  # the fullest has three of eight, and the preset's own limit is for a whole GPU
    assert (
        "limit of 22.7 GiB"
        in planned("+experiment=llama3_8b parallel.share_gpus=true").plan.overflow
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.device=cuda parallel.pp=2", "parallel.share_gpus=true, or train.device=cpu"),
        (
            "parallel.share_gpus=true parallel.dp=64 train.global_batch_size=256",
            "cannot share 1 GPU",
        ),
        ("train.device=gpu", "train.device is 'gpu'"),
        ("train.device=npu", "train.device=npu needs 1 GPU.* has 0\nUse train.device=cpu"),
        (
            "parallel.offload=true parallel.schedule=gpipe train.global_batch_size=2048",
            "parallel.offload needs .* of a node's memory, and this one has 1.00 GiB",
        ),
    ],
)
def test_what_one_gpu_cannot_do_is_refused(gpus, monkeypatch, arguments, words):
    gpus(1)
    monkeypatch.setattr(machine, "host_memory_bytes", lambda: machine.GIB)
    with pytest.raises(UserError, match=words):
        resolve_job(load_config(arguments.split(), "train"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("parallel.share_gpus=true", "share_gpus has no effect"),
        ("parallel.offload=true", "offload has no effect"),
        ("train.device=cuda model.ffn_size=200 parallel.tp=2", "multiples of 8"),
        ("train.device=npu", "untested"),
    ],
)
def test_notices_about_devices(arguments, words):
    (notice,) = planned(arguments).notices
    assert words in notice


@pytest.mark.parametrize(
    ("arguments", "device", "sharing"),
    [
        ("parallel.pp=2 parallel.dp=2", "cuda", 4),
        ("parallel.pp=2 parallel.share_gpus=false", "cpu", 1),
        ("+experiment=llama3_70b", "cpu", 1),
    ],
)
def test_verify_shares_a_gpu_where_the_ranks_fit_on_it(gpus, arguments, device, sharing):
    gpus(1)
    setup = fit_to_machine(load_config(arguments.split(), "verify")).setup
    assert (setup.device, setup.ranks_per_gpu) == (device, sharing)


def test_a_shrunk_job_keeps_the_chunks_that_its_real_rows_would_have():
    job = "model=llama3_8b model.num_layers=2 parallel.tp=2 train.seq_len=8192 train.device=cpu"
    job += " parallel.memory_limit_gib=80 parallel.layout=Eta|fL parallel.pp=2"
    real, shrunk = planned(job).setup, fit_to_machine(load_config(job.split(), "verify")).setup
    assert shrunk.seq_len < real.seq_len
    assert shrunk.workload.tp_chunks == real.workload.tp_chunks > 1


@pytest.mark.parametrize(
    ("given", "chunks"),
    [("", 4), ("parallel.tp=1", None), ("parallel=auto", None), ("parallel=auto parallel.tp=2", 4)],
)
def test_a_resume_keeps_the_saved_chunks_unless_tp_may_become_1(given, chunks):
    saved = planned("parallel.tp=2 parallel.tp_chunks=4").config
    resumed = with_whole_run(load_config(given.split(), "train"), saved, None)
    assert resumed.parallel.tp_chunks == chunks


def test_this_machines_gpu_is_refused_by_name_if_it_lacks_fp8(gpus, monkeypatch):
    gpus(1)
    monkeypatch.setattr(machine, "gpu_name", lambda kind="cuda": "NVIDIA GeForce RTX 3090")
    monkeypatch.setattr(machine, "gpu_has_fp8", lambda kind="cuda": False)
    with pytest.raises(UserError, match="fp8 cannot run on NVIDIA GeForce RTX 3090"):
        planned("train.precision=fp8")


def test_gpus_compile_by_default_and_say_so_where_they_cannot(gpus, monkeypatch, tmp_path):
    gpus(1)
    monkeypatch.setenv("CC", "true")  # any program that exists
    assert planned("").setup.compile and not planned("train.device=cpu").setup.compile
    with monkeypatch.context() as patch:
        patch.setattr(machine, "has_triton", lambda: False)
        assert choose_compile("auto", "cuda") == "false"
    monkeypatch.setenv("CC", "no-such-compiler")
    assert choose_compile("auto", "cuda") == "false"

    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not planned("").setup.compile
    with held_back() as notices:
        assert choose_compile("auto", "cuda") == "false"
    assert any("Running uncompiled" in each and "a compiler (gcc" in each for each in notices)
