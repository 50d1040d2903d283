from itertools import combinations

import pytest
import torch

from model.init import initialize
from model.pieces import Piece
from tests.one_process import OneProcess, tiny


def test_no_two_matrices_are_alike_and_the_seed_changes_all():
    first, second = (OneProcess(tiny(mtp_layers=1), seed).weights for seed in (0, 1))
    matrices = [weight for both in (first, second) for weight in both.values() if weight.dim() == 2]
    for one, other in combinations(matrices, 2):
        assert not torch.equal(one.flatten()[:16], other.flatten()[:16])


def test_the_spread_of_fresh_weights():
    weights = OneProcess(tiny(num_layers=8, hidden_size=256, family="qwen2"), std=0.02).weights
    assert weights["layers.3.mlp.up_proj.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert weights["layers.3.mlp.down_proj.weight"].std() == pytest.approx(0.005, rel=0.05)
    assert weights["norm.weight"].eq(1).all()
    assert weights["layers.0.self_attn.q_proj.bias"].eq(0).all()


def test_a_piece_that_spans_bands_is_the_same_as_in_the_whole():
    shape = tiny(num_layers=0, vocab_size=4000)
    whole = OneProcess(shape).weights["embedding.weight"]
    piece = Piece("embedding.weight", (1000, 5), torch.empty(2500, 7))
    initialize([piece], shape, 0, 0.3)
    assert torch.equal(piece.tensor, whole[1000:3500, 5:12])
    assert len(whole.unique(dim=0)) == 4000
