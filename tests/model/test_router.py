"""The router's losses against megatron-core's, and the pieces of the experts' fast path."""

import numpy as np
import pytest
import torch
from torch.nn.functional import grouped_mm

from conf.schema import MoeShape
from model.balance import BIAS, Balance
from model.ops.kernels import eager, fused, routing
from parallel.device import cuda_kernels
from support.megatron import import_megatron
from tests.one_process import OneProcess, random_samples, tiny

SAMPLES, SEQ_LEN, EXPERTS, TOP_K = 4, 9, 6, 2
GATE = "layers.0.mlp.gate"


@pytest.mark.filterwarnings("ignore:::megatron")
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_losses_and_their_gradient_are_megatrons(scoring):
    megatron = import_megatron("transformer.moe.moe_utils")
    shape = tiny(num_layers=1, moe=MoeShape(EXPERTS, TOP_K, 5, scoring=scoring))
    tokens, inputs = random_samples(SAMPLES, SEQ_LEN, 101)[0], []
    plain, balanced = OneProcess(shape), OneProcess(shape, balance=Balance(0.7, 0.2))
    plain.stage.routers[GATE].register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    for model in (plain, balanced):
        model.weights[f"{GATE}.{BIAS}"].copy_(torch.linspace(-0.2, 0.2, EXPERTS))
        model.backward(tokens, samples_at_once=2)

    weight = plain.weights[f"{GATE}.weight"].clone().requires_grad_()
    logits, losses = torch.cat(inputs).detach() @ weight.T, []
    for sample in logits.split(SEQ_LEN):
        chosen, scores = megatron.compute_routing_scores_for_aux_loss(sample, TOP_K, scoring)
        counted = scores, chosen.sum(0), SEQ_LEN, TOP_K, EXPERTS
        losses.append(megatron.switch_load_balancing_loss_func(*counted, 1.0))
    loss = torch.stack(losses).mean()
    (0.7 * loss + megatron.z_loss_func(logits, 0.2)).backward()

    assert balanced.balance_loss == plain.balance_loss == pytest.approx(loss.item(), rel=1e-6)
    added = balanced.gradients[f"{GATE}.weight"] - plain.gradients[f"{GATE}.weight"]
    torch.testing.assert_close(added, weight.grad, rtol=1e-4, atol=1e-6)


@pytest.fixture(params=[False, True], ids=["eager", "as compiled"])
def either_form(request, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: request.param)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_routers_weights_and_backward_are_autograds(scoring, normalize):
    """On a rank's seven tokens, of which two end one sample and the last is padding."""
    spec, place = (
        routing.Rule(EXPERTS, TOP_K, scoring, normalize, 2.5),
        routing.TokenPlace(torch.arange(3, 10), 3, 5),
    )
    generator, real = torch.Generator().manual_seed(0), torch.arange(7) < 6
    logits, grad = (torch.randn(7, width, generator=generator) for width in (EXPERTS, TOP_K))
    _, picks = routing.choose_experts(logits, torch.linspace(-0.2, 0.2, EXPERTS), spec)
    _, favoured, _ = routing.sum_by_sample(logits, picks, real, spec, place)

    plain = logits.clone().requires_grad_()
    scores = plain.sigmoid() if scoring == "sigmoid" else plain.softmax(1)
    weights = scores.gather(1, picks[0])
    weights = 2.5 * (weights / weights.sum(1, keepdim=True) if normalize else weights)
    loss = (weights * grad).sum() + 0.2 * plain[:6].logsumexp(1).square().sum() / 11
    for own in scores[:6].split([2, 4]):
        rates = own.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS) / (TOP_K * len(own))
        loss = loss + 0.7 * EXPERTS * (own / own.sum(1, keepdim=True) * rates).sum() / 11
    loss.backward()

    tensors = grad, logits, picks[0], favoured, real, torch.tensor(11)
    found = routing.router_backward(*tensors, spec, 0.7, 0.2, place, torch.float32)
    torch.testing.assert_close(found, plain.grad)
    torch.testing.assert_close(routing.routing_weights(logits, picks[0], spec), weights)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("routed", [None, torch.arange(9) % 4 > 0], ids=["all", "padded"])
def test_the_counting_sort_is_a_stable_sort(routed):
    choices = torch.rand(9, EXPERTS, generator=torch.Generator().manual_seed(0)).topk(3).indices
    chosen = routing.mark_choices(choices, routed, EXPERTS)
    counted = chosen.flatten().cumsum(0).view_as(chosen)
    slots, tokens, places, ends = routing.place_choices(choices, routed, counted)

    keys = (choices if routed is None else choices.where(routed[:, None], EXPERTS)).flatten()
    expected = keys.argsort(stable=True)[: ends[-1]]
    assert ends.equal(keys.bincount(minlength=EXPERTS)[:EXPERTS].cumsum(0))
    assert slots[: ends[-1]].equal(expected) and tokens[: ends[-1]].equal(expected // 3)
    assert places.flatten()[expected].tolist() == list(range(ends[-1]))


@pytest.mark.parametrize("top_k", [1, TOP_K])
def test_padding_goes_to_no_expert_and_changes_no_gradient(top_k):
    """The reference has each sample alone, cut to its length. The last is all padding."""
    shape, lengths = tiny(num_layers=2, moe=MoeShape(EXPERTS, top_k, 5)), [SEQ_LEN + 1, 4, 7, 0]
    model, tokens, rows = OneProcess(shape), random_samples(SAMPLES, SEQ_LEN, 101)[0], []
    expected = {name: torch.zeros_like(grad) for name, grad in model.gradients.items()}
    for sample, length in zip(tokens, lengths[:3], strict=False):
        model.backward(sample[None, :length])
        for name, grad in model.gradients.items():
            expected[name] += grad * (length - 1) / (sum(lengths) - 3)

    experts = model.stage.layers["1"].mlp.experts
    experts.register_forward_pre_hook(lambda _, given: rows.append(len(given[2].tokens)))
    documents = np.where(np.arange(SEQ_LEN + 1) < np.c_[lengths], 0, -1).astype(np.int32)
    model.backward(tokens, documents, samples_at_once=1)
    assert rows == [top_k * count for count in (SEQ_LEN, 4, 7, 0)]
    torch.testing.assert_close(model.gradients, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kernels", [eager, fused], ids=["eager", "fused"])
def test_the_scaled_activation(kernels):
    generator = torch.Generator().manual_seed(0)
    gate_up, scales, grad = (torch.randn(5, width, generator=generator) for width in (12, 1, 6))
    plain, plain_scales = gate_up.clone().requires_grad_(), scales.clone().requires_grad_()
    output = torch.nn.functional.silu(plain[:, :6]) * plain[:, 6:] * plain_scales
    output.backward(grad)
    found = kernels.scaled_glu_backward(grad, gate_up, scales, "silu")
    torch.testing.assert_close(found, (plain.grad, plain_scales.grad[:, 0], output))


def test_grouped_products_give_the_loops_gradients(monkeypatch):
    """A CPU has the same operator, in fp32 too. Two experts get no token."""
    calls = []
    monkeypatch.setattr(cuda_kernels.CudaKernels, "multiplies_groups", lambda *_: True)
    monkeypatch.setattr(
        cuda_kernels, "grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k)
    )
    shape = tiny(num_layers=1, moe=MoeShape(EXPERTS, TOP_K, 8))
    loop, grouped = (
        OneProcess(shape),
        OneProcess(shape, kernels=cuda_kernels.CudaKernels()),
    )
    loop.weights[f"{GATE}.{BIAS}"][[0, 3]] = -9
    for name, weight in loop.weights.items():
        grouped.weights[name].copy_(weight)
    for model in (loop, grouped):
        model.backward(random_samples(SAMPLES, SEQ_LEN, 101)[0])
    assert len(calls) == 6
    torch.testing.assert_close(grouped.gradients, loop.gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("value_dim", [2, 12])
def test_latent_attention_holds_no_score_matrix(value_dim):
    options = {"v_head_dim": value_dim}
    shape = tiny(family="deepseek_v3", num_layers=1, num_kv_heads=4, options=options)
    with torch.profiler.profile() as profile:
        OneProcess(shape).backward(random_samples(1, 40, 101)[0])
    attention = {event.name for event in profile.events() if "aten::_scaled_dot" in event.name}
    assert attention and all("flash" in name for name in attention)
