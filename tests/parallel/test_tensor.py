"""tp's collectives in chunks: the same gradients, with each chunk sent as soon as it can be."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from conf.schema import MoeShape
from parallel import tensor
from parallel.planner import make_plan
from parallel.setup import check_degrees
from support.errors import UserError
from tests.marks import slow
from tests.parallel.harness import assert_equals_one_process, case

BIASES = {"attention_bias": True, "mlp_bias": True, "tie_embeddings": True}
EXPERTS = {"moe": MoeShape(experts=4, top_k=2, ffn_size=8, shared_ffn_size=8)}


@pytest.mark.parametrize(
    ("schedule", "model", "settings"),
    [
        ("1f1b", BIASES, {"tp_chunks": 5}),
        ("1f1b", BIASES, {"tp_chunks": 4, "sequence_parallel": True}),
        ("zero_bubble", {}, {"tp_chunks": 9, "sequence_parallel": True, "recompute": "selective"}),
        ("1f1b", EXPERTS, {"tp_chunks": 4, "sequence_parallel": True, "mask_documents": True}),
        slow("zbv", EXPERTS, {"tp_chunks": 2, "sequence_parallel": True, "cp": 2, "ep": 4}),
        slow("1f1b", EXPERTS, {"tp_chunks": 3, "dp": 2, "shard": "full", "recompute": "full"}),
        slow("1f1b", BIASES, {"tp_chunks": 2, "sequence_parallel": True, "pp": 2, "offload": True}),
    ],
)
def test_chunks_of_unequal_sizes_give_one_process_s_gradients(ranks, schedule, model, settings):
    model = model | {"num_heads": 4, "num_kv_heads": 4}
    assert_equals_one_process(ranks, case("Et|tmL", schedule, model, tp=2, **settings))


def order_of_calls():
    calls, tp = [], tensor.TensorParallelGroup(dist.group.WORLD, True, chunks=3)

    class Noted:
        def __init__(self, name, work):
            self.work = work
            calls.append(name)

        def wait(self):
            calls.append("wait")
            self.work.wait()

    def noting(name):
        real = getattr(tensor, name)
        return patch.object(tensor, name, lambda *a, **k: Noted(name, real(*a, **k)))

    def doubled(rows, out):
        calls.append("product")
        return torch.mul(rows, 2, out=out)

    whole = torch.arange(28.0).view(14, 2)
    with noting("all_gather"), noting("reduce_scatter"):
        gathered, output = tp.gather_for(doubled, tp.own(whole), 2)
        total = tp.start_reduce_of(doubled, output, 2)()
    assert gathered.equal(whole) and total.equal(8 * tp.own(whole))
    return calls


def test_a_product_waits_only_for_its_own_chunk(ranks):
    gathering = ["all_gather"] * 3 + ["wait", "product"] * 3
    summing = ["product", "reduce_scatter"] * 3 + ["wait"] * 3
    assert ranks.run(2, order_of_calls) == [gathering + summing] * 2


def test_long_micro_batches_get_chunks_and_a_shorter_plan():
    def on_gpus(**settings):
        model = {"hidden_size": 8192, "ffn_size": 28672, "num_heads": 64, "num_kv_heads": 8}
        return case("EttL", model=model, device="cuda", precision="bf16", tp=8, **settings)

    lengths = {512: 1, 2048: 2, 4096: 4, 65536: 4}
    assert {n: on_gpus(seq_len=n).setup.workload.tp_chunks for n in lengths} == lengths
    whole, chunked = (on_gpus(seq_len=4096, tp_chunks=chunks) for chunks in (1, None))
    spent = [make_plan(c.setup, c.layout, "1f1b", None, None).spent for c in (whole, chunked)]
    assert 0.25 * spent[0].tp < spent[1].tp < 0.8 * spent[0].tp


def test_chunks_without_tp_are_refused():
    with pytest.raises(UserError, match=r"tp_chunks has no effect with parallel\.tp=1"):
        check_degrees(case("EtL", tp_chunks=2).setup)
