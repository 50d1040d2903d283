"""The executor over links that behave as NCCL may, and the life of its buffers."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from parallel.grid import Grid
from parallel.mesh import Mesh
from parallel.p2p import Links
from parallel.schedule import Op
from parallel.schedule.program import SEND_PASSES
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case, compute_gradients, one_step


class Queued:
    def __init__(self, future):
        self.wait = future.result


class LinksOfAGpu(Links):
    """No thread waits for a send. A later pass does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._waiters.clear()


def step_on_one_stream(case):
    """All of a rank's transfers run in turn, each blocks until matched, and sends are read late."""
    stream = ThreadPoolExecutor(1)

    def queue(transfer, tensor, **options):
        def run():
            time.sleep(0.002)
            transfer(tensor, **options).wait()

        return Queued(stream.submit(run))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "isend", partial(queue, dist.isend))
        patch.setattr(dist, "irecv", partial(queue, dist.irecv))
        patch.setattr("parallel.engine.Links", LinksOfAGpu)
        return one_step(case)


@pytest.mark.parametrize("pp", [2, slow(4)])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble", "zbv"])
def test_blocking_transfers_that_read_their_buffers_late(ranks, schedule, pp):
    uneven = case("E|(t|)*3,m|m||L", schedule, pp=pp, microbatches=5)
    assert_equals_one_process(ranks, uneven, step=step_on_one_stream)


def life_of_a_send():
    links = Links(Mesh(Grid({"pp": 2}), torch.device("cpu")), (0, 1))
    if dist.get_rank() == 1:
        dist.barrier()
        links.receive(received := torch.empty(1000), 0).wait()
        return received.sum().item()
    tensor = torch.ones(1000)
    memory = StorageWeakRef(tensor.untyped_storage())
    links.send_and_release(tensor, 1)
    del tensor
    links.release_sent()
    freed_early = memory.expired()
    dist.barrier()
    deadline = time.monotonic() + 20
    while not memory.expired() and time.monotonic() < deadline:
        links.release_sent()
        time.sleep(0.001)
    freed = memory.expired()
    links.finish_sends()
    return freed_early, freed


def test_a_buffer_lives_until_its_send_ends_and_no_longer(ranks):
    assert ranks.run(2, life_of_a_send) == [(False, True), 1000]


def passes_that_hold_a_send():
    links = LinksOfAGpu(Mesh(Grid({"pp": 2}), torch.device("cpu")), (0, 1))
    if dist.get_rank() == 1:
        links.receive(torch.empty(1000), 0).wait()
        dist.barrier()
        return None
    tensor = torch.ones(1000)
    memory = StorageWeakRef(tensor.untyped_storage())
    links.send_and_release(tensor, 1)
    del tensor
    dist.barrier()
    held = []
    for _ in range(SEND_PASSES + 1):
        links.release_sent()
        held.append(not memory.expired())
    return held


def test_on_a_gpu_a_buffer_lives_for_a_fixed_number_of_passes(ranks):
    assert ranks.run(2, passes_that_hold_a_send)[0] == [True] * SEND_PASSES + [False]


def computes_before_each_reduction(case):
    engine, seen = case.engine(), []
    all_reduce = dist.all_reduce

    def noting(tensor, *arguments, async_op=False, **options):
        if async_op and tensor.is_floating_point():  # not the token counts
            seen.append(engine.activity.current()[0].what)
        return all_reduce(tensor, *arguments, async_op=async_op, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", noting)
        compute_gradients(engine, case.own_samples(engine))
    return [(action.op, action.stage, action.microbatch) for action in dict.fromkeys(seen)]


def test_a_stage_is_reduced_as_soon_as_its_last_backward_ends(ranks):
    for seen in ranks.run(2, computes_before_each_reduction, case("Et|tL", dp=2)):
        assert seen == [(Op.BACKWARD, 1, 2), (Op.BACKWARD, 0, 2)]
