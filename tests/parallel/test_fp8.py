"""`train.precision=fp8`: one layer against torchao, and how far layouts and formats differ."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from model.ops.context import Context
from model.ops.fp8 import Fp8Products
from model.ops.kernels import Kernels, eager, fused
from model.ops.kernels.products import Groups
from model.ops.linear import Linear
from tests.marks import slow
from tests.one_process import tiny
from tests.parallel.harness import case, compute_gradients, one_step, region
from tests.parallel.test_experts import SHARED


def distance(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def test_a_layer_equals_torchaos_rowwise_recipe():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    # Rows and columns of very different sizes, which one scale for all would flush to zero.
    x, grad, weight = (
        (torch.randn(r, c) * 8 ** torch.randn(r, 1) * 8 ** torch.randn(c)).bfloat16()
        for r, c in ((48, 64), (48, 32), (32, 64))
    )
    plain = nn.Linear(64, 32, bias=False, dtype=torch.bfloat16)
    plain.weight.data.copy_(weight)
    recipe = Float8LinearConfig.from_recipe_name("rowwise")
    object.__setattr__(recipe, "emulate", True)
    theirs = convert_to_float8_training(nn.Sequential(plain), config=recipe)[0]
    ours = Linear(Context(tiny(), fp8=Fp8Products(Kernels(), True)), None)
    ours.weight = nn.Parameter(weight.clone())
    ours.weight.grad_dtype = None
    ours.weight.grad = torch.zeros(32, 64)

    def results(layer):
        (output := layer(own := x.clone().requires_grad_())).backward(grad)
        return output.detach(), own.grad, layer.weight.grad

    exact = x.float() @ weight.float().T, grad.float() @ weight.float(), grad.float().T @ x.float()
    for found, expected, unrounded in zip(results(ours), results(theirs), exact, strict=True):
        torch.testing.assert_close(found.bfloat16(), expected, rtol=2**-7, atol=0)
        assert 0.01 < distance(found, unrounded) < 0.1


def test_a_weight_gradient_hardly_depends_on_the_micro_batches():
    torch.manual_seed(0)
    products, grad, x = Fp8Products(Kernels(), True), torch.randn(510, 40), torch.randn(510, 50)
    totals = torch.zeros(2, 40, 50)
    for total, count in zip(totals, (1, 5), strict=True):
        for own in zip(grad.bfloat16().chunk(count), x.bfloat16().chunk(count), strict=True):
            products.add_product(total, *own)
    assert distance(*totals) < 1e-5 < 0.02 < distance(totals[0], grad.T @ x) < 0.06


@pytest.mark.parametrize("name", ["rows_to_fp8", "columns_to_fp8"])
def test_the_casts_for_compiling_equal_the_eager_ones(name):
    torch.manual_seed(0)
    x = (torch.randn(32, 48) * 8 ** torch.randn(32, 1)).bfloat16()
    for ours, theirs in zip(getattr(fused, name)(x), getattr(eager, name)(x), strict=True):
        assert ours.is_contiguous() and torch.equal(ours.float(), theirs.float())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_so_that_the_step_is_skipped(bad):
    x, weight = torch.ones(3, 16).bfloat16(), torch.ones(16, 16).bfloat16()
    x[0, 5], x[1] = bad, 0
    output = Fp8Products(Kernels(), False).project(x, weight)
    assert not output[0].isfinite().any() and output[1:, 0].tolist() == [0, 16]


def test_each_expert_is_multiplied_as_a_layer_of_its_own():
    torch.manual_seed(0)
    products, groups = Fp8Products(Kernels(), True), Groups(torch.tensor([5, 5, 12]), [5, 5])
    rows, weights = torch.randn(12, 20).bfloat16(), torch.randn(3, 10, 20).bfloat16()
    alone = [products.project(x, w) for x, w in ((rows[:5], weights[0]), (rows[5:], weights[2]))]
    assert torch.equal(products.project_groups(rows, weights, groups), torch.cat(alone))


def gradients(ranks, layout, schedule="1f1b", model=None, **settings):
    batch = {"micro_batch_size": 2, "microbatches": 4, "seq_len": 16, "precision": "fp8"}
    own, found = case(layout, schedule, model, **batch | settings), {}
    for _, _, pieces in ranks.run(own.setup.world_size, one_step, own):
        for name, offsets, values, _ in pieces:
            whole = found.setdefault(name, np.zeros((128,) * values.ndim, np.float32))
            whole[region(offsets, values)] = values
    return {name: torch.from_numpy(values) for name, values in found.items()}


@pytest.mark.parametrize(
    ("layout", "schedule", "model", "settings", "most"),
    [
        ("Et|t|t|L", "zbv", None, {"pp": 2}, 1e-6),
        ("EtttL", "1f1b", None, {"micro_batch_size": 1, "microbatches": 8}, 1e-5),
        ("EtttL", "1f1b", None, {"dp": 2, "microbatches": 2, "shard": "full"}, 0.005),
        ("Et|ttL", "dualpipev", SHARED, {"dp": 2, "microbatches": 2, "ep": 2}, 0.12),
        slow("EtttL", "1f1b", None, {"tp": 2, "sequence_parallel": True, "tp_chunks": 2}, 0.3),
    ],
)
def test_how_far_layouts_differ(ranks, layout, schedule, model, settings, most):
    """Where bf16 sums in another order, as under tp, some values round to another fp8 number."""
    one = gradients(ranks, "EtttL", model=model)
    split = gradients(ranks, layout, schedule, model, **settings)
    print(worst := max(distance(split[name], one[name]) for name in one))
    assert worst < most


def casts_in_each_step(case):
    engine, counts = case.engine(), []
    cast = (products := engine._context.fp8)._cast
    weights = {p.data_ptr() for stage in engine.stages.values() for p in stage.parameters()}

    def counting(x, **options):
        counts[-1] += x.data_ptr() in weights
        return cast(x, **options)

    products._cast = counting
    for step in range(2):
        counts.append(0)
        compute_gradients(engine, case.own_samples(engine, step))
    return counts


def test_the_decoders_matrices_alone_are_cast_and_once_a_step_each_way(ranks):
    (counts,) = ranks.run(1, casts_in_each_step, case("EttL", precision="fp8", recompute="full"))
    assert counts == [2 * 4 * 2] * 2


@pytest.mark.system
@pytest.mark.timeout(1800)
def test_a_small_run_ends_within_two_percent_of_bf16(start, tmp_path):
    job = ["+experiment=llama_pp4", "parallel.pp=1", "parallel.layout=even", "train.steps=150"]
    runs = [
        start("train", *job, f"train.precision={way}", f"run.dir={way}") for way in ("bf16", "fp8")
    ]
    assert [run.finish(timeout=1500).status for run in runs] == [0, 0]
    lines = [(tmp_path / way / "metrics.jsonl").read_text().splitlines() for way in ("bf16", "fp8")]
    bf16, fp8 = (json.loads(own[-1])["val_loss"] for own in lines)
    print(bf16, fp8)
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.02)
