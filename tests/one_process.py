"""The whole model in this process, with no mesh, schedule or buckets: what layouts must equal."""

import numpy as np
import torch

from model.architecture import Architecture
from model.context import Context
from model.init import initialize
from model.layout import Layout
from model.microbatch import Batcher
from model.pieces import cut_into_pieces
from model.stage import Stage


def tiny(**changes):
    shape = {"hidden_size": 16, "num_heads": 4, "num_kv_heads": 2, "head_dim": 4, "ffn_size": 22}
    return Architecture(**{"num_layers": 3, "vocab_size": 101, **shape, **changes})


def random_samples(count, seq_len, vocab_size, seed=0):
    """Tokens, and document numbers with a new document at about every fourth token."""
    random = np.random.default_rng(seed)
    tokens = random.integers(vocab_size, size=(count, seq_len + 1))
    starts = random.random(tokens.shape) < 0.25
    starts[:, 0] = False
    return tokens, starts.cumsum(1).astype(np.int32)


class OneProcess:
    """`weights` and `gradients` map each logical name to a view of the model's own tensors."""

    def __init__(self, architecture, seed=0, std=0.3):
        self.architecture = architecture
        blocks = "E" + "t" * architecture.num_layers + "m" * architecture.mtp_layers + "L"
        self.stage = Stage(Context(architecture), Layout((blocks,)), 0)
        self.pieces, self.gradients, parameters = [], {}, {}
        for stored in self.stage.stored:
            if stored.spec.name not in parameters:
                weight = parameters[stored.spec.name] = torch.nn.Parameter(
                    torch.empty(stored.shape)
                )
                weight.grad = torch.zeros_like(weight)
                self.pieces += cut_into_pieces(weight.detach().view(-1), 0, stored.boxes)
                for piece in cut_into_pieces(weight.grad.view(-1), 0, stored.boxes):
                    self.gradients[piece.name] = piece.tensor
            self.stage.attach(stored.spec.path, parameters[stored.spec.name])
        self.weights = {piece.name: piece.tensor for piece in self.pieces}
        initialize(self.pieces, architecture, seed, std)

    def backward(self, tokens, documents=None, mtp_loss_weight=0.1):
        """Set `gradients` from [samples, seq_len + 1] tokens; return each depth's mean loss."""
        self.stage.zero_grad(set_to_none=False)
        batch, counts = self._batch(tokens, documents, mtp_loss_weight)
        (sums,) = self.stage(batch)
        sums.sum().backward()
        return (sums.detach() / counts).tolist()

    @torch.no_grad()
    def logits(self, tokens):
        """Next-token logits [samples, seq_len, vocabulary] for [samples, seq_len + 1] tokens."""
        seen = []
        with self.stage.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])):
            self.stage(self._batch(tokens, None, 0)[0])
        return (seen[0] @ self.stage.lm_head.weight.T).unflatten(0, (len(tokens), -1))

    def _batch(self, tokens, documents, mtp_loss_weight):
        tokens, masked = np.asarray(tokens), documents is not None
        documents = documents if masked else np.zeros(tokens.shape, np.int32)
        count, length = tokens.shape
        cpu = torch.device("cpu")
        batcher = Batcher(self.architecture, length - 1, count, masked, cpu, torch.float32)
        inputs, targets = batcher.shift(tokens, documents)
        counts = (targets >= 0).sum((1, 2)).clamp(min=1)
        extra = self.architecture.mtp_layers
        weights = torch.tensor([1.0] + [mtp_loss_weight / max(extra, 1)] * extra) / counts
        return batcher.split(inputs, targets, documents, weights)[0], counts
