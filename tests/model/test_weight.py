"""One weight serves dense layers and experts. The oracle is autograd on merged matrices."""

import pytest
import torch
from torch import nn
from torch.nn.functional import silu

from model.ops.context import Context
from model.ops.experts import ExpertsModule, Sorting
from model.ops.kernels.products import Groups
from model.ops.weight import Weight, WeightModule
from model.tuning import Tuning
from tests.one_process import tiny

RANK, SCALE = 2, 1.5
CONTEXT = Context(tiny(), tuning=Tuning(scale=SCALE))
EXPERT_OF_ROW = torch.tensor([0, 0, 0, 2, 2, 2, 2])  # expert 1 has no row
GROUPS = Groups(torch.tensor([3, 3, 7], dtype=torch.int32), [3, 3])


def fill(module, experts, outputs, inputs, adapted, bias=True):
    """Random parameters. Returns the merged matrices, as a function of them."""
    shapes = {
        "weight": (experts * outputs, inputs),
        "lora_a": (experts * RANK * len(adapted), inputs),
        "lora_b": (experts * sum(own.stop - own.start for own in adapted), RANK),
    }
    for name, shape in (shapes | ({"bias": (experts * outputs,)} if bias else {})).items():
        setattr(module, name, nn.Parameter(torch.randn(shape)))
    module.adapted_columns = adapted

    merged, start = module.weight.view(experts, outputs, inputs).clone(), 0
    a, b = module.lora_a.view(experts, -1, RANK, inputs), module.lora_b.view(experts, -1, RANK)
    for number, own in enumerate(adapted):
        end = start + own.stop - own.start
        merged[:, own] += SCALE * b[:, start:end] @ a[:, number]
        start = end
    return merged


def times(matrices, x):
    return (matrices @ x[:, :, None])[:, :, 0]


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["dense", "experts"])
def test_a_bias_and_an_adapter_are_the_same_for_both(groups):
    """Of three stacked matrices, the first and the last have an adapter."""
    torch.manual_seed(0)
    experts, of_row = (3, EXPERT_OF_ROW) if groups else (1, torch.zeros(7, dtype=torch.long))
    module, x, grad = WeightModule(CONTEXT), torch.randn(7, 5).requires_grad_(), torch.randn(7, 9)
    merged = fill(module, experts, 9, 5, [slice(0, 4), slice(6, 9)])
    expected = times(merged[of_row], x) + module.bias.view(experts, -1)[of_row]

    weight = Weight(module, groups)
    with torch.no_grad():
        output, thin = weight.forward(x, addend=None if groups else module.bias)
        x_grad, thin_grad = weight.backward_input(grad)
        grads = weight.backward_weight(lambda: grad, lambda: x, thin, thin_grad)
    expected_grads = torch.autograd.grad(expected, [x, *weight.parameters], grad)
    torch.testing.assert_close((output, x_grad, *grads), (expected, *expected_grads))


def test_experts_train_adapters_on_a_frozen_base():
    torch.manual_seed(0)
    experts = ExpertsModule(CONTEXT, 3, (5, 4), "silu")
    gate_up = fill(experts.gate_up, 3, 8, 5, [slice(0, 4), slice(4, 8)])[EXPERT_OF_ROW]
    down = fill(experts.down, 3, 5, 4, [slice(0, 5)], bias=False)[EXPERT_OF_ROW]
    x, weights = (torch.randn(7, width).requires_grad_() for width in (5, 1))
    gate, up = (times(gate_up, x) + experts.gate_up.bias.view(3, -1)[EXPERT_OF_ROW]).chunk(2, dim=1)
    expected = weights * times(down, silu(gate) * up)

    trained = [x, weights, *(p for name, p in experts.named_parameters() if "weight" not in name)]
    expected_grads = torch.autograd.grad(expected, trained, grad := torch.randn(7, 5))
    for module in (experts.gate_up, experts.down):
        module.weight.requires_grad_(False)
    rows = torch.arange(7)
    output = experts(x, weights, Sorting(rows, rows, rows[:, None], None, CONTEXT.kernels), GROUPS)
    found = output, *torch.autograd.grad(output, trained, grad)
    torch.testing.assert_close(found, (expected, *expected_grads), rtol=1e-4, atol=1e-4)
