"""The whole model in one process, in fp32: the reference that every layout must match."""

import torch
from torch import Tensor, nn

from data.samples import Samples
from model.assembled import Model
from model.balance import Balance
from model.layout import even_layout
from model.microbatch import Batcher, Loss, Microbatch, with_lessons
from model.objectives.distill import Teach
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
        sum_dtype: torch.dtype = torch.float64,
    ) -> None:
        self.architecture, self.device = architecture, device
        layout = even_layout(architecture.num_layers, architecture.mtp_layers, 1)
        context = Context(
            architecture,
            kernels=kernels or Kernels(),
            balance=balance or Balance(),
            tuning=architecture.tuning,
            sum_dtype=sum_dtype,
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
        self.teacher: WholeModel | None = None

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
        batcher = self._batcher(samples, mask_documents, samples_at_once)
        real = batcher.to_device(batcher.real(samples))
        self.tally = Tally(lambda: real.sum((1, 2)))
        batches = self._split(
            batcher, samples, objective, Routing(real, self.tally, observer=observer)
        )
        if self.teacher:
            taught = self.teacher.forward(samples, Teach(), mask_documents, samples_at_once)
            batches = with_lessons(batches, taught)
        assert batches[0].loss
        counts = batches[0].loss.counts()
        totals = torch.zeros(len(counts), dtype=torch.float64)
        for batch in batches:
            sums, root = self.stage(batch)
            root.backward(root.detach())
            totals += sums.cpu()
        return Totals(totals.tolist(), counts.tolist())

    @torch.no_grad()
    def forward(
        self,
        samples: Samples,
        objective: Objective,
        mask_documents: bool = False,
        samples_at_once: int | None = None,
    ) -> list[Microbatch]:
        """The micro-batches, with what the objective has left in them."""
        batcher = self._batcher(samples, mask_documents, samples_at_once)
        batches = self._split(batcher, samples, objective, None)
        for batch in batches:
            self.stage(batch)
        return batches

    def _batcher(self, samples: Samples, mask_documents: bool, at_once: int | None) -> Batcher:
        (rows, length), model = samples.tokens.shape, self.architecture
        shape = length - 1, at_once or rows, mask_documents
        return Batcher(model, model.specs.tables, *shape, self.device, torch.float32)

    def _split(
        self, batcher: Batcher, samples: Samples, objective: Objective, routing: Routing | None
    ) -> list[Microbatch]:
        counted = batcher.counted(samples, objective)
        counts = batcher.to_device(objective.counts(samples, counted))
        return batcher.split(samples, Loss(objective, counted, lambda: counts), routing)
