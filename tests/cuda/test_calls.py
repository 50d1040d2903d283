"""What the jobs ask of CUDA, cuBLAS and NCCL, by the null runtime's log."""

import json
from collections import Counter

import pytest

from tests.cuda.conftest import HOST_FAR_AHEAD
from tests.cuda.jobs import JOBS, STEPS, merged
from tools.null_cuda import log
from tools.null_cuda.log import of_kind

pytestmark = pytest.mark.null_runtime
each_job = pytest.mark.parametrize("name", JOBS)
LAYERS_AND_MICROBATCHES = 4 * 4  # of the job "sequence"


def last_steps(run):
    """Each rank's, when all is warm."""
    steps = [log.steps(calls) for calls in run.ranks]
    assert steps and all(len(own) == STEPS - 1 for own in steps)
    return [own[-1] for own in steps]


@each_job
def test_the_host_waits_once_in_a_step_and_where_it_needs_the_experts_loads(trained, name):
    """With ep, or without grouped products: once for each of three layers and each micro-batch."""
    routings = {"experts-ep": 3 * 2, "experts-ep-sharded": 3 * 2, "experts-fp32": 3 * 4}
    routings |= {"experts-dualpipev": 3 * 4, "experts-fp8": 3 * 4}
    syncs = {len(of_kind(step, "sync")) for step in last_steps(trained(name, null=True))}
    assert syncs == {1 + routings.get(name, 0)}


def test_hopper_multiplies_all_experts_at_once(trained):
    """Two products forward, two for the input's gradient and two for the weights'."""
    steps = last_steps(trained("experts", null=True))
    names = [call.name for step in steps for call in of_kind(step, "kernel")]
    assert sum("prepare_grouped_gemm_data" in name for name in names) == 6 * 3 * 4


def test_fp8_multiplies_the_decoders_matrices_and_not_the_heads(trained):
    """Three products for each of a layer's four matrices, on a rank with two layers."""
    steps = last_steps(trained("fp8", null=True))
    for step in steps:
        rowwise = [c for c in of_kind(step, "kernel") if "WarpSpecializedFP8" in c.name]
        assert len(of_kind(step, "product", factor_bytes=1)) + len(rowwise) == 3 * 4 * 2 * 4
        # Each product casts its activations, and a step casts each matrix once for each way.
        casts = [c for c in of_kind(step, "kernel") if "BitwiseAnd" in c.name]
        assert len(casts) == (4 * 4 + 2) * 4 * 2
    assert [bool(of_kind(step, "product", factor_bytes=2)) for step in steps] == [False, True]


def test_dualpipev_hides_the_transfers_that_no_shared_expert_does(trained):
    def exposed_share(name):
        step = last_steps(trained(name, null=True))[0]
        sends = log.overlaps(step, "collective", name="send")
        beside = [count for call, count in sends if call.count == 16 * 2048 * 2 * 512]
        return beside.count(0) / len(beside)

    assert exposed_share("experts-dualpipev") < 0.3 and exposed_share("experts-ep") == 0.5


def test_the_shared_expert_computes_while_tokens_travel_there_and_back(trained):
    for step in last_steps(trained("experts-ep", null=True)):
        sends = log.overlaps(step, "collective", name="send")
        hidden = Counter(beside for call, beside in sends if call.count == 16 * 2048 * 2 * 512)
        assert hidden == {0: 2 * 3 * 2, 2: 3 * 2, 4: 3 * 2}


@each_job
def test_all_products_are_aligned_and_sum_gradients_in_fp32(trained, name):
    for calls in trained(name, null=True).ranks:
        assert of_kind(calls, "product", sum_bytes=4) and not of_kind(calls, "product", aligned=0)
        assert not of_kind(calls, "product", factor_bytes=4) or "fp32" in name


@each_job
def test_communicators_open_before_the_weights_take_the_memory(trained, name):
    for calls in trained(name, null=True).ranks:
        assert max(call.in_use for call in of_kind(calls, "connect")) <= 2 << 20
        assert of_kind(calls, "expandable_segment")


@pytest.mark.parametrize("name", ["1f1b", "all-blocking"])
def test_links_take_two_blocks_and_other_groups_have_no_limit(trained, name):
    for calls in trained(name, null=True).ranks:
        links = {call.communicator for call in of_kind(calls, "collective", name="recv")}
        links |= {call.communicator for call in of_kind(calls, "collective", name="send")}
        assert (
            links == {call.communicator for call in of_kind(calls, "connect", max_ctas=2)} != set()
        )


def test_transfers_travel_behind_compute_unless_they_are_to_block(trained):
    def hidden(name, transfer):
        steps = last_steps(trained(name, null=True))
        return [n > 0 for step in steps for _, n in log.overlaps(step, "collective", name=transfer)]

    assert sum(hidden("1f1b", "send")) > 0.8 * len(hidden("1f1b", "send"))
    assert any(hidden("1f1b", "recv"))
    assert not any(hidden("all-blocking", "send") + hidden("all-blocking", "recv"))


def test_sequence_parallelism_hides_all_but_one_chunk_of_each_collective(trained):
    """A layer has six gathers and four sums, in four chunks. Two of each are hidden whole."""
    for step in last_steps(trained("sequence", null=True)):
        hidden = Counter(call.name for call, beside in log.overlaps(step, "collective") if beside)
        each = {"all_gather": 4 * 3 + 2 * 4, "reduce_scatter": 2 * 3 + 2 * 4}
        assert hidden == {name: count * LAYERS_AND_MICROBATCHES for name, count in each.items()}


def test_deferred_weight_gradients_gather_behind_the_product_before(trained):
    for step in last_steps(trained("zero_bubble-sequence", null=True)):
        gathers = log.overlaps(step, "collective", name="all_gather")
        in_passes, deferred = 4 * 3, 4  # chunks of a layer; a rank has half the layers
        hidden = sum(beside > 0 for _, beside in gathers)
        assert hidden == (in_passes // 2 + deferred) * LAYERS_AND_MICROBATCHES


def test_sharded_weights_are_gathered_behind_the_first_forwards(trained):
    for step in last_steps(trained("sharded-optimizer", null=True)):
        beside = [count for _, count in log.overlaps(step, "collective", name="all_gather")]
        # In the order of use: the embedding at once, and the head after all four layers.
        assert beside == sorted(beside) and beside[0] == 0 and beside[-1] >= 2 * 4
        assert any(count for _, count in log.overlaps(step, "collective", name="reduce_scatter"))


def test_offload_copies_each_way_on_its_own_stream_beside_compute(trained):
    run = trained("zbv-offload-masks", null=True)
    for step in last_steps(run):
        out, back = (
            [each for each in log.overlaps(step, "copy", to=to) if each[0].stream]
            for to in ("host", "device")
        )
        (out_stream,), (back_stream,) = ({call.stream for call, _ in way} for way in (out, back))
        assert out_stream != back_stream
        assert sum(call.bytes for call, _ in out) == sum(call.bytes for call, _ in back) > 0
        # A copy back starts a pass ahead. Compute waits for a copy out within two passes.
        assert min(beside for _, beside in back) >= 4
        assert 0 < max(beside for _, beside in out) <= 4 + 3 * 16 + 4


def test_a_host_far_ahead_pins_and_holds_only_what_the_plan_says(pipeloom):
    """Of many micro-batches, 1F1B has only a few in flight."""
    job = merged(*JOBS["1f1b"], "parallel.offload=true", "train.global_batch_size=384")
    quick = ["train.steps=2", "train.eval_every=0", "checkpoint.async_save=false", "run.dir=run"]
    run = pipeloom("train", *merged(*job, *quick), null=True, env=HOST_FAR_AHEAD)
    pinned = [sum(call.bytes for call in of_kind(calls, "pin")) for calls in run.ranks]
    plan = json.loads(pipeloom("plan", *job, "--json", null=True).stdout)["ranks"]
    assert pinned == pytest.approx([rank["offloaded_bytes"] for rank in plan], rel=0.03)
    peaks = [size * 2**30 for key, size in run.metrics[-1].items() if key.endswith("memory_gib")]
    assert peaks == pytest.approx([rank["peak_bytes"] for rank in plan], rel=0.03)


def test_masks_take_the_flash_kernel_once_a_layer(trained):
    for step in last_steps(trained("zbv-offload-masks", null=True)):
        names = [call.name for call in of_kind(step, "kernel")]
        assert sum("flash_bwd_dq_dk_dv" in name for name in names) == 2 * 4


def test_ranks_on_one_gpu_pass_for_hosts_and_share_its_peak(trained):
    run = trained("1f1b", null=True)
    first, second = (of_kind(calls, "connect")[0] for calls in run.ranks)
    assert first.gpu == second.gpu and len({first.host, second.host, "own"}) == 3
    last = run.metrics[-1]
    assert last["mfu"] == pytest.approx(2 * last["tflops"] / 989)


def test_doctor_warns_of_tcp_only_where_nccl_takes_it(pipeloom):
    job = ["doctor", "parallel.pp=2", "model.num_layers=2"]
    own, shared = pipeloom(*job, null=True, gpus=2), pipeloom(*job, null=True, gpus=1)
    assert "TCP" not in own.stdout and "NCCL is on TCP at rank(s) 0, 1" in shared.stdout
    assert [(c.gpu, c.host) for c, *_ in (of_kind(r, "connect") for r in own.ranks)] == [
        (0, "own"),
        (1, "own"),
    ]
    assert "NCCL warned" not in own.stdout and own.stderr == ""


def test_doctor_shows_nccls_warnings_and_keeps_the_users_log(pipeloom, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    env = {"NULL_CUDA_NCCL_WARNS": "1", "NCCL_DEBUG_FILE": f"{logs}/%h.%p"}
    run = pipeloom("doctor", "parallel.pp=2", "model.num_layers=2", null=True, env=env)
    assert run.stderr.count("NCCL WARN a warning of the null runtime\n") == 2
    assert "warning: NCCL warned at rank(s) 0, 1" in run.stdout and "on TCP" in run.stdout
    assert ["NCCL INFO" in path.read_text() for path in logs.iterdir()] == [True, True]
