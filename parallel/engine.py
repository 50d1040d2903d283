"""One rank's share of the model, and the passes that all ranks make over it together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from data.samples import Samples
from model.context import Context
from model.layout import Layout
from model.microbatch import NO_TARGET, Batcher, Microbatch, depth_weights
from model.ops.tensor_group import TensorGroup
from model.pieces import Piece
from model.stage import Stage
from parallel.activity import ActivityLog
from parallel.device import DTYPES, platform_of
from parallel.executor import Executor
from parallel.mesh import Mesh
from parallel.p2p import Links
from parallel.schedule import Program, forward_program
from parallel.setup import Setup
from parallel.tensor import TensorParallelGroup
from parallel.weights.buckets import BucketedWeights
from parallel.weights.replicas import Replicas
from parallel.weights.shard import Shard, Weights


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    mtp_loss: float | None  # the mean over depths
    grad_norm: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + (self.mtp_loss or 0) + self.grad_norm)


class Engine:
    """After building one, fill `weight_pieces()` and call `weights.publish()`."""

    def __init__(
        self,
        setup: Setup,
        layout: Layout,
        program: Program,
        device: torch.device,
        mtp_loss_weight: float,
        activity: ActivityLog | None = None,
        z_loss: float = 0.0,
    ) -> None:
        self.setup, self.program, self.device = setup, program, device
        self.activity = activity or ActivityLog(device)
        self.mesh = mesh = Mesh(setup.grid, device)
        architecture, dtype = setup.architecture, DTYPES[setup.precision]
        platform = platform_of(device.type)
        self._sum_dtype = platform.sum_dtype

        self._replicas = Replicas(setup, layout, program.stage_ranks, mesh)
        mesh.connect(mesh["dp"], mesh["tp"], *self._replicas.groups)
        links = Links(mesh, program.stage_ranks)

        tp = TensorParallelGroup(mesh["tp"], setup.sequence_parallel) if setup.tp > 1 else None
        kernels = platform.kernels(setup.compile)
        context = Context(
            architecture, setup.recompute, tp or TensorGroup(), kernels, z_loss=z_loss
        )
        own = program.stages_of(mesh["pp"].rank())
        self.stages = {index: Stage(context, layout, index) for index in own}
        self.weights = _allocate(self.stages, setup, mesh, self.activity)
        self.executor = Executor(
            setup, layout, self.stages, context.weight_gradients, links, self.activity, device
        )

        self._head = self.stages[own[-1]].lm_head
        self.needs_samples = setup.mask_documents or any(set(layout.stages[s]) - {"t"} for s in own)
        self._batcher = Batcher(
            architecture, setup.seq_len, setup.micro_batch_size, setup.mask_documents, device, dtype
        )
        self._forward_program = cache(
            partial(forward_program, program.stage_ranks, overlap=setup.overlap_p2p)
        )
        self._depth_weights = depth_weights(architecture, mtp_loss_weight, device)

    def weight_pieces(self) -> list[Piece]:
        return [piece for shard in self.weights.shards for piece in shard.pieces(shard.master)]

    def owns(self, shard: Shard) -> bool:
        """Of the ranks with a copy of a shard, one counts it in the norm and saves it."""
        return self._replicas.owns(shard)

    def compute_gradients(self, samples: Samples | None) -> StepResult:
        """Leave each shard's `grad` as the whole batch's. `samples` are this dp rank's."""
        *losses, squared_norm = self.enqueue_gradients(samples).tolist()
        mtp_loss = sum(losses[1:]) / len(losses[1:]) if losses[1:] else None
        return StepResult(losses[0], mtp_loss, math.sqrt(squared_norm))

    def spoil_step(self) -> StepResult:
        """Take part in a step for which this rank has no samples. No rank's result is finite."""
        rows = self.program.microbatches * self.setup.micro_batch_size
        padding = Samples.padding(rows, self.setup.seq_len) if self.needs_samples else None
        self.enqueue_gradients(padding, spoiled=True).tolist()
        return StepResult(math.nan, None, math.nan)

    def enqueue_gradients(self, samples: Samples | None, spoiled: bool = False) -> Tensor:
        """All of that without waiting for the device: each depth's loss, then the squared norm."""
        self.weights.zero_gradients()
        batches, counts = self._microbatches(samples, self.program.microbatches)
        sums = self.executor.run(self.program, batches, self.weights.stage_finished)

        self.activity.begin("wait", "the gradients of the other ranks")
        self.weights.finish_reduction()
        self._replicas.sum_gradients(self.weights.trained)
        self.activity.begin("compute", "the gradient norm")
        owned = (shard.grad for shard in self.weights.trained if self.owns(shard))
        norms = torch.cat([sums[:0], *(part for grad in owned for part in _row_norms(grad))])
        squared_norm = norms.to(self._sum_dtype).square_().sum(0, keepdim=True)
        totals = torch.cat([sums.to(self._sum_dtype) / counts.clamp(min=1), squared_norm])
        self.activity.begin("wait", "the loss and gradient norm of the other ranks")
        dist.all_reduce(totals.fill_(math.nan) if spoiled else totals)
        return totals

    @torch.no_grad()
    def sum_loss(self, samples: Samples) -> tuple[float, int]:
        """The next-token loss summed over all dp ranks' samples, and how many tokens it covers."""
        count = len(samples.tokens) // self.setup.micro_batch_size
        batches, counts = self._microbatches(samples, count)
        sums = self.executor.run(self._forward_program(count), batches)
        speaks = self._head is not None and self.mesh["dp"].rank() == self.mesh["tp"].rank() == 0
        totals = torch.stack([x.to(self._sum_dtype) for x in (sums[0], counts[0] * speaks)])
        self.activity.begin("wait", "the validation loss of the other ranks")
        dist.all_reduce(totals)
        loss, tokens = totals.tolist()
        return loss, round(tokens)

    def _microbatches(
        self, samples: Samples | None, count: int
    ) -> tuple[Sequence[Microbatch], Tensor]:
        """Also each depth's number of targets, which on the ranks with `L` is over all of dp."""
        if samples is None:
            return self._batcher.without_tokens(count), torch.ones_like(self._depth_weights)
        inputs, targets = self._batcher.shift(samples.tokens, samples.documents, samples.scored)
        counts = (targets != NO_TARGET).sum((1, 2))
        loss_weights = torch.empty_like(self._depth_weights)

        def weigh() -> None:
            torch.div(self._depth_weights, counts.clamp(min=1), out=loss_weights)

        if self._head is None or self.setup.dp == 1:
            weigh()
        else:
            # The sum queues behind the weights that are still arriving. Only the head waits for it.
            summing = dist.all_reduce(counts, group=self.mesh["dp"], async_op=True)

            def before_the_head(*_: object) -> None:
                hook.remove()
                with self.activity.waiting_for("the token counts of the other dp ranks"):
                    summing.wait()
                weigh()

            hook = self._head.register_forward_pre_hook(before_the_head)
        return self._batcher.split(inputs, targets, samples.documents, loss_weights), counts


def _allocate(stages: dict[int, Stage], setup: Setup, mesh: Mesh, activity: ActivityLog) -> Weights:
    dtype = DTYPES[setup.precision]
    if setup.shard != "full":
        return BucketedWeights(stages, mesh, dtype, setup.shard == "optimizer", activity)
    from parallel.weights.fsdp import FullyShardedWeights  # slow to import

    return FullyShardedWeights(stages, mesh, dtype, setup.fsdp_units)


def _row_norms(flat: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row: one fp32 sum over millions of elements would depend on how they are split."""
    whole_rows = len(flat) - len(flat) % 4096
    return torch.linalg.vector_norm(flat[:whole_rows].view(-1, 4096), dim=1), flat[whole_rows:]
