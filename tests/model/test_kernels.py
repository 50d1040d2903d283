"""Each kernel, eager and as a formula to compile, against autograd on the plain equation."""

import os
import subprocess
import sys
from collections import Counter
from functools import partial
from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from conf.schema import MoeShape, RopeConfig
from model.blocks.delta_net import Reach
from model.blocks.experts import Experts
from model.blocks.mlp import Activation, GatedMlp
from model.ops.fp8 import Fp8Products
from model.ops.kernels import Kernels, eager, fused, products
from model.ops.rope import rotation_table
from parallel.device.cuda_kernels import CudaKernels
from support.errors import UserError
from tests.one_process import OneProcess, random_samples, tiny

both = pytest.mark.parametrize("kernels", [eager, fused], ids=["eager", "fused"])
DTYPES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_near(found, expected, dtype):
    assert found.dtype == dtype
    assert (found - expected).abs().max() <= DTYPES[dtype] * expected.abs().max()


@both
@each_dtype
@pytest.mark.parametrize("width", [8, 11])
def test_rope_turns_queries_and_keys_and_leaves_values(kernels, dtype, width):
    heads, grad = random(5, 6, width, dtype=dtype), random(5, 6, width, dtype=dtype, seed=1)
    angles = torch.arange(5)[:, None, None] / RopeConfig().theta ** (torch.arange(4) / 4)
    plain, cos, sin = heads.float().requires_grad_(), angles.cos().repeat(1, 1, 2), angles.sin()
    first, second = plain[:, :5, :8].chunk(2, -1)
    turned = plain[:, :5, :8] * cos + torch.cat([-second * sin, first * sin], -1)
    expected = torch.cat([torch.cat([turned, plain[:, :5, 8:]], 2), plain[:, 5:]], 1)
    expected.backward(grad.float())

    table = rotation_table(RopeConfig(), 8, torch.arange(5)).to(dtype)
    assert_near(kernels.rotate(heads.detach(), table, 5), expected, dtype)
    assert_near(kernels.rotate_backward(*grad.split([4, 1, 1], 1), table), plain.grad, dtype)


@both
@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_the_gated_activation(kernels, dtype, activation):
    gate_up, grad = 3 * random(5, 12, dtype=dtype), random(5, 6, dtype=dtype, seed=1)
    plain = gate_up.float().clone().requires_grad_()
    gate = (
        F.silu(plain[:, :6]) if activation == "silu" else F.gelu(plain[:, :6], approximate="tanh")
    )
    (gate * plain[:, 6:]).backward(grad.float())
    assert_near(kernels.glu_backward(grad, gate_up, activation), plain.grad, dtype)


@both
@each_dtype
def test_the_loss_keeps_the_small_gradient_of_a_target_that_is_almost_sure(kernels, dtype):
    logits, targets = random(4, 16, dtype=dtype), torch.tensor([[3], [0], [7], [7]])
    logits[:, 13:] = -torch.inf  # padding
    logits[2, 7] = 9
    weights, plain = torch.tensor([[0.5], [0.0], [2.0], [1.0]]), logits.double().requires_grad_()
    (F.cross_entropy(plain, targets[:, 0], reduction="none") * weights[:, 0]).sum().backward()

    exponentials, top, total = kernels.exponentiate(logits)
    assert_near(top + total.log(), plain.logsumexp(1, keepdim=True), torch.float32)
    kernels.logit_gradient(logits, exponentials, top, weights / total, targets, weights)
    torch.testing.assert_close(logits.double(), plain.grad, rtol=1e-2, atol=0)


@both
@each_dtype
@pytest.mark.parametrize("lengths", [[2], [1, 6, 2, 3]], ids=str)
def test_the_convolution_starts_anew_in_each_document(kernels, dtype, lengths):
    x, grad = (random(sum(lengths), 2, 3, dtype=dtype, seed=seed) for seed in (0, 1))
    weight = random(2, 3, 4, dtype=dtype, seed=2)
    plain, taps = (each.float().clone().requires_grad_() for each in (x, weight))
    documents = (F.pad(own.flatten(1).T, (3, 0)) for own in plain.split(lengths))
    convolved = [F.conv1d(own, taps.view(6, 1, 4), groups=6).T for own in documents]
    (expected := F.silu(torch.cat(convolved)).view_as(x)).backward(grad.float())

    reach = Reach(4).build(torch.cat([torch.arange(n) for n in lengths])).to(dtype)
    x_grad, weight_grad = kernels.convolve_backward(grad, x, weight, reach)
    assert_near(kernels.convolve(x, weight, reach), expected, dtype)
    assert_near(x_grad, plain.grad, dtype)
    assert_near(weight_grad, taps.grad, torch.float32)


@pytest.mark.parametrize("masked", [False, True])
def test_cudas_choice_of_kernels_gives_the_portable_gradients(masked):
    """As far as a CPU has them: torch's own norm, and keys and values repeated for each head."""
    shape = tiny(family="qwen3", mtp_layers=1)
    portable, cuda = OneProcess(shape), OneProcess(shape, kernels=CudaKernels())
    assert CudaKernels().native_norm and not Kernels().native_norm
    for name, weight in portable.weights.items():
        cuda.weights[name].copy_(weight)
    tokens, documents = random_samples(2, 9, shape.vocab_size)
    losses = [model.backward(tokens, documents if masked else None) for model in (portable, cuda)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    for name, expected in portable.gradients.items():
        assert_near(cuda.gradients[name], expected, torch.float32)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_the_products_by_onednn_equal_the_plain_ones(monkeypatch):
    monkeypatch.setattr(products, "_suits_onednn", lambda x, weight: True)
    monkeypatch.setattr(products, "_amd_family", lambda: products._ZEN_5)
    x, weight, grad = random(9, 7), random(300, 7, seed=1), random(9, 300, seed=2)
    total, output = weight.clone(), torch.empty(9, 300)
    products.add_product(total, grad, x)
    products.project_into(output, x, weight)
    assert_near(total, weight + grad.T @ x, torch.float32)
    assert_near(output, x @ weight.T, torch.float32)
    assert_near(products.project(grad, weight.T, x), grad @ weight + x, torch.float32)


def test_an_unknown_activation_is_refused():
    for make in (partial(GatedMlp, 8, 8), partial(Experts, 8, 8, 4, 2)):
        with pytest.raises(UserError, match="'relu' is not known\nChoose silu or gelu_tanh"):
            make("relu")
    assert set(eager.ACTIVATIONS) == set(get_args(Activation))


@pytest.fixture
def traced(monkeypatch):
    """The tensors that each variant of a kernel is compiled for. It makes no code."""
    variants, compile_ = [], torch.compile

    def compile_nothing(formula, options, **settings):
        def backend(graph, _):
            nodes = graph.graph.find_nodes(op="placeholder")
            given = [node.meta["example_value"] for node in nodes]
            variants.append((formula.__name__, [x for x in given if isinstance(x, torch.Tensor)]))
            return graph

        return compile_(formula, backend=backend, **settings)

    monkeypatch.setattr(torch, "compile", compile_nothing)
    yield variants
    torch.compiler.reset()


def symbolic(tensors):
    """The dimensions whose size or stride is not fixed."""
    pairs = (enumerate(zip(x.shape, x.stride(), strict=True)) for x in tensors)
    return {dim for own in pairs for dim, sizes in own if {type(n) for n in sizes} != {int}}


@pytest.mark.system
def test_compiled_kernels_have_fixed_widths_and_one_variant_for_any_rows(traced):
    """The norms of a Qwen3 have three shapes, and padding changes the experts' rows."""
    shape = tiny(family="qwen3_moe", num_layers=1, moe=MoeShape(4, 2, 6))
    model = OneProcess(shape, kernels=Kernels(compiled=True))
    documents = np.where(np.arange(10) < np.c_[[4, 6, 7]], 0, -1).astype(np.int32)
    model.backward(random_samples(3, 9, 101)[0], documents, samples_at_once=1)

    varying = Counter(name for name, tensors in traced if symbolic(tensors))
    assert all(symbolic(tensors) <= {0} for _, tensors in traced)
    assert varying["scaled_glu"] == varying["scaled_glu_backward"] == 1
    assert [name for name, _ in traced].count("rms_norm") == 3 and not varying["rms_norm"]


def test_a_cast_that_meets_many_sizes_keeps_its_widths_fixed(traced):
    kernels = Kernels(compiled=True)
    for width in (16, 32):
        for rows in range(2, 10):
            kernels.rows_to_fp8(random(rows, width))
    assert [symbolic(tensors) for _, tensors in traced] == [*[set()] * 4, {0}] * 2


def test_an_experts_fp8_weight_gradient_is_not_compiled_for_each_count_of_tokens(traced):
    compiled, plain = (Fp8Products(Kernels(each), keeps_weights=False) for each in (True, False))
    for tokens in range(1, 200, 17):
        grad, x = (random(tokens, 32, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
        found, expected = torch.zeros(2, 32, 32)
        compiled.add_product(found, grad, x)
        plain.add_product(expected, grad, x)
        assert torch.equal(found, expected)
    assert sum(name.endswith("to_fp8") for name, _ in traced) == 4 + 1


def test_determinism_is_among_the_compilers_options(monkeypatch):
    """So that it holds on any thread."""
    seen = []
    monkeypatch.setattr(torch, "compile", lambda f, options, **_: seen.append(options) or f)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    CudaKernels(compiled=True)
    assert seen and all(options["deterministic"] for options in seen)


@pytest.mark.system  # it compiles nine times
def test_a_compiled_kernel_takes_more_kinds_of_argument_than_torch_allows_by_default():
    kernels = Kernels(compiled=True)
    for dimensions in range(1, torch._dynamo.config.recompile_limit + 2):
        total, product = torch.zeros([2] * dimensions), random(*[2] * dimensions)
        kernels.add_scaled(total, product, torch.tensor(2.0), torch.tensor(4.0))
        assert torch.equal(total, product * 8)


COUNT_CACHE_HITS = """
import torch
from model.ops.kernels import Kernels
total, product = torch.zeros(64), torch.arange(64.0)
Kernels(compiled=True).add_scaled(total, product, torch.tensor(2.0), torch.tensor(4.0))
assert torch.equal(total, product * 8)
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.system  # it compiles twice, with an empty cache
@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="it needs AVX2"
)
def test_a_cpu_reuses_only_kernels_that_were_compiled_for_its_vector_width(tmp_path):
    def cache_hits(capability):
        own = {"ATEN_CPU_CAPABILITY": capability, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", COUNT_CACHE_HITS]
        return int(subprocess.check_output(command, env=os.environ | own))

    assert [cache_hits(capability) for capability in ("avx2", "default", "avx2")] == [0, 0, 1]
