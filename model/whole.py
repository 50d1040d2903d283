"""The whole model in one process, in fp32: the reference that every layout must match."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from model.architecture import Architecture
from model.blocks.router import Balance
from model.context import Context
from model.layout import even_layout
from model.microbatch import NO_TARGET, Batcher, depth_weights
from model.ops.kernels import Kernels
from model.pieces import Piece, cut_into_pieces
from model.routing import Observer, Routing, Tally
from model.stage import Stage


class WholeModel:
    """Fill `pieces` before use.

    `weights` and `gradients` are named views of the model's tensors.
    """

    def __init__(
        self,
        architecture: Architecture,
        device: torch.device,
        kernels: Kernels | None = None,
        z_loss: float = 0.0,
        balance: Balance | None = None,
    ) -> None:
        self.architecture, self.device = architecture, device
        layout = even_layout(architecture.num_layers, architecture.mtp_layers, 1)
        context = Context(
            architecture, kernels=kernels or Kernels(), z_loss=z_loss, balance=balance or Balance()
        )
        self.stage = Stage(context, layout, 0)
        self.pieces: list[Piece] = []
        self.gradients: dict[str, Tensor] = {}
        parameters: dict[str, nn.Parameter] = {}
        for stored in [*self.stage.stored, *self.stage.stored_buffers]:
            if (name := stored.spec.name) not in parameters:
                values = torch.zeros(stored.shape, device=device)
                weight = parameters[name] = nn.Parameter(values, stored.spec.spread.trains)
                self.pieces += cut_into_pieces(values.view(-1), 0, stored.boxes)
                if weight.requires_grad:
                    weight.grad = torch.zeros_like(weight)
                    for piece in cut_into_pieces(weight.grad.view(-1), 0, stored.boxes):
                        self.gradients[piece.name] = piece.tensor
            self.stage.attach(stored.spec.path, parameters[name])
        self.weights = {piece.name: piece.tensor for piece in self.pieces}
        self.tally = Routing().tally  # of the last step

    @property
    def balance_loss(self) -> float:
        """The last step's balance loss, as the mean over the expert layers."""
        return sum(map(float, self.tally.balance_losses())) / max(len(self.stage.routers), 1)

    def backward(
        self,
        tokens: NDArray[np.int64],
        documents: NDArray[np.int32] | None = None,
        mtp_loss_weight: float = 0.1,
        samples_at_once: int | None = None,
        observer: Observer | None = None,
        scored: NDArray[np.bool_] | None = None,
    ) -> list[float]:
        """Set `gradients` from [samples, seq_len + 1] tokens; return each depth's mean loss."""
        self.stage.zero_grad(set_to_none=False)
        masked, size = documents is not None, samples_at_once or len(tokens)
        documents = np.zeros(tokens.shape, np.int32) if documents is None else documents
        seq_len = tokens.shape[1] - 1
        batcher = Batcher(self.architecture, seq_len, size, masked, self.device, torch.float32)
        inputs, targets = batcher.shift(tokens, documents, scored)
        counts = (targets != NO_TARGET).sum((1, 2)).clamp(min=1)
        weights = depth_weights(self.architecture, mtp_loss_weight, self.device) / counts
        totals = torch.zeros_like(weights, dtype=torch.float64)
        real = batcher.real(documents)
        self.tally = Tally(lambda: real.sum((1, 2)))
        routing = Routing(real, self.tally, observer=observer)
        for batch in batcher.split(inputs, targets, documents, weights, routing):
            (sums,) = self.stage(batch)
            sums.sum().backward()
            totals += sums.detach()
        return (totals / counts).tolist()
