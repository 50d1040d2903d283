"""The whole model in one process, in fp32: the reference that every layout must match."""

import torch
from torch import Tensor, nn

from data.samples import Samples
from model.assembled import Model
from model.balance import Balance
from model.layout import even_layout
from model.microbatch import Batcher, Loss
from model.objectives.objective import Objective, Totals
from model.ops.context import Context
from model.ops.kernels import Kernels
from model.ops.nf4 import stored_dtype
from model.pieces import Piece, cut_into_pieces
from model.routing import Observer, Routing, Tally
from model.stage import Stage


class WholeModel:
    """Fill `pieces` before use.

    `weights` and `gradients` are named views of the model's tensors.
    """

    def __init__(
        self,
        architecture: Model,
        device: torch.device,
        kernels: Kernels | None = None,
        balance: Balance | None = None,
    ) -> None:
        self.architecture, self.device = architecture, device
        layout = even_layout(architecture.num_layers, architecture.mtp_layers, 1)
        context = Context(
            architecture,
            kernels=kernels or Kernels(),
            balance=balance or Balance(),
            tuning=architecture.tuning,
        )
        self.stage = Stage(architecture, context, layout, 0)
        self.pieces: list[Piece] = []
        self.gradients: dict[str, Tensor] = {}
        parameters: dict[str, nn.Parameter] = {}
        for stored in [*self.stage.stored, *self.stage.stored_buffers]:
            if (name := stored.spec.name) not in parameters:
                values = torch.zeros(stored.shape, dtype=stored_dtype(stored.spec), device=device)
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

    def forward_backward(
        self,
        samples: Samples,
        objective: Objective,
        mask_documents: bool = False,
        samples_at_once: int | None = None,
        observer: Observer | None = None,
    ) -> Totals:
        """Set `gradients` to those of the objective."""
        self.stage.zero_grad(set_to_none=False)
        rows, length = samples.tokens.shape
        shape = length - 1, samples_at_once or rows, mask_documents
        tables = self.architecture.specs.tables
        batcher = Batcher(self.architecture, tables, *shape, self.device, torch.float32)
        counted, real = (
            batcher.counted(samples, objective),
            batcher.to_device(batcher.real(samples)),
        )
        counts = batcher.to_device(objective.counts(counted))
        self.tally = Tally(lambda: real.sum((1, 2)))
        routing = Routing(real, self.tally, observer=observer)
        totals = torch.zeros(len(counts), dtype=torch.float64)
        for batch in batcher.split(samples, Loss(objective, counted, lambda: counts), routing):
            sums, root = self.stage(batch)
            root.backward(root.detach())
            totals += sums.cpu()
        return Totals(totals.tolist(), counts.tolist())
