"""What the Hugging Face tests cannot show: wide products, multi-token layers, packed documents."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, rms_norm
from transformers import LlamaConfig, LlamaModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests.one_process import OneProcess, random_samples, tiny

MTP_WEIGHT = 0.3


class Reference:
    """transformers' layers, and DeepSeek-V3's equations 21 to 25 in plain autograd."""

    def __init__(self, ours, z_loss=0.0):
        self.z_loss = z_loss
        shape = self.shape = ours.architecture
        self.weights = {name: w.clone().requires_grad_() for name, w in ours.weights.items()}
        config = LlamaConfig(
            num_hidden_layers=0, hidden_size=shape.hidden_size, head_dim=shape.head_dim,
            num_attention_heads=shape.num_heads, num_key_value_heads=shape.num_kv_heads,
            intermediate_size=shape.ffn_size, vocab_size=3, rms_norm_eps=shape.norm_eps,
            attn_implementation="sdpa",
        )  # fmt: skip
        self.rotary, self.template = LlamaModel(config).rotary_emb, LlamaDecoderLayer(config, 0)

    def layer(self, prefix, x):
        own = {n: self.weights[f"{prefix}.{n}"] for n, _ in self.template.named_parameters()}
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        return torch.func.functional_call(self.template, own, x, {"position_embeddings": angles})

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.shape.norm_eps)

    def token_losses(self, tokens):
        """For each depth, the losses within one document."""
        embedding = self.weights["embedding.weight"]
        head = self.weights.get("lm_head.weight", embedding)
        x = embedding[tokens[None, :-1]]
        for number in range(self.shape.num_layers):
            x = self.layer(f"layers.{number}", x)
        for depth in range(min(1 + self.shape.mtp_layers, len(tokens) - 1)):
            if depth:
                block = f"mtp.{depth - 1}"
                ahead = self.norm(f"{block}.embedding_norm", embedding[tokens[None, depth:-1]])
                joined = torch.cat([ahead, self.norm(f"{block}.hidden_norm", x[:, :-1])], -1)
                x = self.layer(f"{block}.layer", joined @ self.weights[f"{block}.proj.weight"].T)
            logits = self.norm("norm", x[0]) @ head.T
            penalty = self.z_loss * logits.logsumexp(-1).square()  # in the gradient, not the loss
            losses = cross_entropy(logits, tokens[depth + 1 :], reduction="none")
            yield depth, losses + (penalty - penalty.detach())

    def backward(self, documents):
        found = [[] for _ in range(1 + self.shape.mtp_layers)]
        for document in (each for each in documents if len(each) > 1):
            for depth, losses in self.token_losses(torch.as_tensor(document)):
                found[depth].append(losses)
        first, *others = losses = [torch.cat(each).mean() for each in found]
        (first + MTP_WEIGHT * sum(others) / max(len(others), 1)).backward()
        return [loss.item() for loss in losses]


def assert_equal(architecture, tokens, numbers=None, std=0.3, z_loss=0.0):
    ours, generator = OneProcess(architecture, 0, std, z_loss), torch.Generator().manual_seed(0)
    for weight in (weight for weight in ours.weights.values() if weight.dim() == 1):
        weight.uniform_(0.5, 1.5, generator=generator)
    documents = list(tokens)
    if numbers is not None:
        documents = [
            row[own == n] for row, own in zip(tokens, numbers, strict=True) for n in {*own}
        ]
    theirs = Reference(ours, z_loss)
    losses = ours.backward(tokens, numbers, MTP_WEIGHT)
    assert losses == pytest.approx(theirs.backward(documents), rel=1e-5)
    for name, weight in theirs.weights.items():
        assert (ours.gradients[name] - weight.grad).abs().max() < 2e-5 * weight.grad.abs().max(), (
            name
        )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("depths", [0, 1, 2])
def test_multi_token_layers(depths, tied):
    assert_equal(tiny(mtp_layers=depths, tie_embeddings=tied), random_samples(3, 9, 101)[0])


def test_z_loss():
    assert_equal(tiny(mtp_layers=1), *random_samples(3, 9, 101), z_loss=0.3)


def test_documents_of_three_and_five_tokens_are_as_if_alone():
    tokens, numbers = random_samples(1, 7, 101)[0], np.array([[0] * 3 + [1] * 5], np.int32)
    assert_equal(tiny(mtp_layers=2), tokens, numbers)


def test_many_packed_documents_are_as_if_alone():
    assert_equal(tiny(mtp_layers=2), *random_samples(3, 20, 101))


@pytest.mark.parametrize("length", [129, 192, 200])
def test_lengths_that_a_cpu_attends_to_in_bands(length):
    assert_equal(tiny(num_layers=1), random_samples(2, length, 101)[0], std=0.1)


def test_logits_whose_exponentials_would_overflow():
    assert_equal(tiny(num_layers=0), random_samples(2, 9, 101)[0], std=30)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_a_width_at_which_a_cpu_may_change_its_matrix_routine(capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    wide = tiny(num_layers=1, hidden_size=128, head_dim=32, ffn_size=300, vocab_size=1100)
    assert_equal(wide, random_samples(2, 150, 1100)[0], std=0.05)
