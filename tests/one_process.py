"""Tiny models and samples, and the one process that every layout is compared with."""

from functools import partial

import numpy as np
import torch

from checkpoint.huggingface.weights import PretrainedWeights
from data.samples import Samples
from model.assembled import Model
from model.init import initialize
from model.objectives.next_token import NextTokenLoss
from model.ops.nf4 import fill_quantized
from model.whole import WholeModel
from training.verify.comparison import perturb_adapters


def tiny(**changes):
    shape = {"hidden_size": 16, "num_heads": 4, "num_kv_heads": 2, "head_dim": 4, "ffn_size": 22}
    return Model(**{"num_layers": 3, "vocab_size": 101, **shape, **changes})


def random_samples(count, seq_len, vocab_size, seed=0):
    """Tokens, and document numbers with a new document at about every fourth token."""
    random = np.random.default_rng(seed)
    tokens = random.integers(vocab_size, size=(count, seq_len + 1))
    starts = random.random(tokens.shape) < 0.25
    starts[:, 0] = False
    return tokens, starts.cumsum(1).astype(np.int32)


def initialize_all(pieces, architecture, seed, std):
    fill = partial(initialize, architecture=architecture, seed=seed, std=std)
    fill(piece for piece in pieces if piece.tensor.is_floating_point())
    fill_quantized((piece for piece in pieces if not piece.tensor.is_floating_point()), fill)
    perturb_adapters(pieces, std)
    for name, (top, *rest), tensor in pieces:
        if name.endswith(".token_delta"):  # at zero, it would not show in the input's gradient
            rows, columns = top + torch.arange(len(tensor)), rest[0] + torch.arange(tensor.shape[1])
            tensor.add_(((3 * rows[:, None] + columns) % 7 - 3) * std / 3)


def import_weights(folder, pieces, catalog=None):
    PretrainedWeights(folder, catalog).fill(pieces)


class OneProcess(WholeModel):
    def __init__(self, architecture, seed=0, std=0.3, z_loss=0.0, balance=None, kernels=None):
        super().__init__(architecture, torch.device("cpu"), kernels, balance)
        initialize_all(self.pieces, architecture, seed, std)
        self.z_loss = z_loss

    def backward(
        self, tokens, documents=None, mtp_loss_weight=0.1, samples_at_once=None, scored=None
    ):
        """Each depth's mean loss. Documents are masked if they are given."""
        masked = documents is not None
        samples = Samples(tokens, documents if masked else np.zeros(tokens.shape, np.int32), scored)
        objective = NextTokenLoss(mtp_loss_weight, self.z_loss)
        return self.forward_backward(samples, objective, masked, samples_at_once).means

    def logits(self, tokens):
        """Next-token logits [samples, seq_len, vocabulary] for [samples, seq_len + 1] tokens."""
        seen, head = [], self.stage.lm_head
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])):
            self.backward(np.asarray(tokens))
        with torch.no_grad():
            logits = head.logits(seen[0], head.weight)[:, : self.architecture.vocab_size]
        return logits.unflatten(0, (len(tokens), -1))
