"""One rank's share of the model, and the three calls that all ranks make together.

`forward` only measures. `forward_backward` adds to the gradient, and `optim_step` applies it.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from conf.schema import OptimConfig
from data.samples import Samples
from model.balance import Balance
from model.layout import Layout
from model.microbatch import Batcher, Loss, Microbatch, with_lessons
from model.objectives.distill import Teach
from model.objectives.objective import Objective, Totals
from model.ops.context import Context
from model.ops.fp8 import Fp8Products
from model.ops.groups import ExchangeGroup, TensorGroup
from model.pieces import Piece
from model.routing import Observer, Routing, Tally
from model.stage import Stage
from parallel.activity import ActivityLog
from parallel.all_to_all import AllToAllGroup
from parallel.device import DTYPES, platform_of
from parallel.executor import Executor
from parallel.expert_loads import ExpertLoads
from parallel.mesh import HostGroup, Mesh
from parallel.p2p import Links
from parallel.paired_passes import PairedPasses
from parallel.schedule import Program, forward_program
from parallel.setup import Setup
from parallel.tensor import TensorParallelGroup
from parallel.weights.buckets import BucketedWeights
from parallel.weights.matrices import Peers
from parallel.weights.optimizer_state import OptimizerState, optimizer_state
from parallel.weights.replicas import Replicas
from parallel.weights.shard import Shard, Weights


@dataclass(frozen=True)
class StepResult:
    """The objective's metrics, `grad_norm` and those of the experts: the same on every rank."""

    metrics: dict[str, float]

    @property
    def loss(self) -> float:
        return self.metrics["loss"]

    @property
    def grad_norm(self) -> float:
        return self.metrics["grad_norm"]

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.metrics.values()))


class _Pass(NamedTuple):
    """What a call of `forward_backward` leaves on the device for the step's metrics."""

    objective: Objective
    terms: Tensor  # this rank's share of the objective's sums, and then of its counts
    tally: Tally | None


class Engine:
    """After building one, fill `weight_pieces()` and call `weights.all_gather()`.

    Each call takes this dp rank's samples: any number of whole micro-batches, but the same number
    on all ranks. Where `needs_samples` is false, padding will do.
    """

    def __init__(
        self,
        setup: Setup,
        layout: Layout,
        program: Program,
        device: torch.device,
        activity: ActivityLog | None = None,
        balance: Balance | None = None,
        student: "Engine | None" = None,
    ) -> None:
        """A teacher's engine takes the groups and links of its `student`."""
        self.setup, self.program, self.device = setup, program, device
        self.activity = activity or ActivityLog(device)
        architecture, dtype = setup.architecture, DTYPES[setup.precision]
        self._expert_layers = len(architecture.specs.routed_blocks)
        expert_grid = setup.expert_grid if setup.experts else None
        whole_stage = setup.exchanges_matrices
        mesh = student.mesh if student else Mesh(setup.grid, device, expert_grid, whole_stage)
        self.mesh: Mesh = mesh
        platform = platform_of(device.type)
        self._sum_dtype = platform.sum_dtype

        self._replicas = Replicas(setup, layout, program.stage_ranks, mesh)
        if not student:
            mesh.connect(*mesh.within_stage, *self._replicas.groups)
        links = student.executor.links if student else Links(mesh, program.stage_ranks)

        pair = PairedPasses(device)
        tp = TensorGroup()
        if setup.tp > 1:
            tp = TensorParallelGroup(mesh["tp"], setup.sequence_parallel, setup.workload.tp_chunks)
        kernels = platform.kernels(setup.compile)
        shapes = setup.attention_shapes
        self.attention_notice = kernels.attention.choose_kernels(shapes, dtype, device)
        # Under FSDP, caching the fp8 weights would take the memory that sharding saves.
        fp8 = Fp8Products(kernels, setup.shard != "full") if setup.precision == "fp8" else None
        ep = AllToAllGroup(mesh["ep"], pair, setup.ep_on_node) if setup.ep > 1 else ExchangeGroup()
        self._context = context = Context(
            architecture,
            setup.recompute,
            tp,
            kernels,
            ep=ep,
            cp=AllToAllGroup(mesh["cp"], pair) if setup.cp > 1 else ExchangeGroup(),
            balance=balance or Balance(),
            fp8=fp8,
            tuning=architecture.tuning,
            sum_dtype=platform.sum_dtype,
            frees_weights=setup.shard == "full",
        )
        own = program.stages_of(mesh["pp"].rank())
        self.stages = {index: Stage(architecture, context, layout, index) for index in own}
        self.weights = _allocate(self.stages, setup, mesh, self.activity)
        self.executor: Executor = Executor(
            setup,
            layout,
            self.stages,
            context.weight_gradients,
            links,
            self.activity,
            device,
            pair,
        )

        self._has_head = self.stages[own[-1]].lm_head is not None
        self._loads = ExpertLoads(self.stages.values(), mesh, self._expert_layers)
        self.needs_samples = setup.reads_samples(layout, own)
        shape = setup.seq_len, setup.micro_batch_size, setup.mask_documents
        self._batcher = Batcher(
            architecture,
            architecture.specs.tables,
            *shape,
            device,
            dtype,
            mesh["cp"].rank(),
            setup.cp,
        )
        self._forward_program = cache(
            partial(forward_program, program.stage_ranks, overlap=setup.overlap_p2p)
        )
        self._passes: list[_Pass] = []  # since the last step
        self.teacher: Engine | None = None
        if theirs := setup.of_teacher:
            layout = theirs.even_layout(len(layout.stages))
            self.teacher = Engine(theirs, layout, program, device, self.activity, student=self)

    def weight_pieces(self) -> list[Piece]:
        return [piece for shard in self.weights.shards for piece in shard.pieces(shard.master)]

    def new_optimizer(self, config: OptimConfig) -> OptimizerState:
        """All ranks call this together."""
        peers = None
        if self.setup.exchanges_matrices:
            host = HostGroup(self.setup.grid.groups("dp", "cp", "tp"))
            peers = Peers(self.mesh["stage"], host.gather)
        return optimizer_state(self.setup, self.weights.trained, config, self.device, peers)

    def owns(self, shard: Shard) -> bool:
        """Of the ranks with a copy of a shard, one counts it in the norm and saves it."""
        return self._replicas.owns(shard)

    def forward(self, samples: Samples, objective: Objective) -> Totals:
        """The objective's terms over all dp ranks' samples. Routers count no token."""
        terms = self._terms(objective, *self._run_forward(samples, objective))
        self.activity.begin("wait", "the loss of the other ranks")
        dist.all_reduce(terms)
        return Totals(*terms.view(2, -1).tolist())

    def predict(self, samples: Samples, objective: Objective) -> list[Microbatch]:
        """Like `forward`, for what the objective leaves in the micro-batches."""
        return self._run_forward(samples, objective)[0]

    def reported(self, batches: list[Microbatch]) -> Tensor:
        """What the objective reported, on each rank's host, as [all dp ranks' rows, seq_len]."""
        first, mesh = batches[0], self.mesh
        shape = self.setup.dp, len(batches), first.samples * first.seq_len
        values, own = torch.zeros(shape, device=self.device), first.own_tokens
        if self._has_head and mesh.is_first("tp"):
            reports = torch.stack([batch.reports[0] for batch in batches])
            values[mesh["dp"].rank(), :, own.start : own.stop] = reports
        self.activity.begin("wait", "the results of the other ranks")
        dist.all_reduce(values)
        return values.view(-1, first.seq_len).cpu()

    @torch.no_grad()
    def _run_forward(
        self, samples: Samples, objective: Objective
    ) -> tuple[list[Microbatch], list[Tensor]]:
        batches = self._microbatches(samples, objective, None)
        program, seq_len = self._forward_program(len(batches)), batches[0].seq_len
        sums = self.executor.run(program, batches, None, seq_len)
        self._forget_fp8_weights()
        return batches, sums

    def forward_backward(
        self,
        samples: Samples,
        objective: Objective,
        last: bool = False,
        observer: Observer | None = None,
    ) -> list[Microbatch]:
        """Add the objective's gradient to the step's, without waiting for the device.

        If this is the `last` call of the step, the sum over dp overlaps its backward passes.
        """
        if not self._passes:
            self.weights.zero_gradients()
        routing = self._routing(samples, observer)
        batches, sums = self._microbatches(samples, objective, routing), []
        planned = self.program.microbatches  # no more fit in the planned memory at once
        for start in range(0, len(batches), planned):
            own, ends_step = batches[start:][:planned], last and start + planned >= len(batches)
            stage_finished = self.weights.stage_finished if ends_step else None
            program = self.program.shortened(len(own))
            sums += self.executor.run(program, own, stage_finished, own[0].seq_len)
        self._forget_fp8_weights()
        terms = self._terms(objective, batches, sums)
        self._passes.append(_Pass(objective, terms, routing.tally if routing else None))
        return batches

    def optim_step(self, optimizer: OptimizerState, lr: float, skip: bool = False) -> StepResult:
        """Update the weights, unless the result is not finite or any rank asks to `skip`.

        The host waits for a GPU once, for the gradient norm. The update is only queued.
        """
        result = self.reduce_gradients(skip)
        if result.finite:
            self.activity.begin("compute", "the optimizer's step")
            optimizer.step(lr, result.grad_norm)
            self._loads.update_biases(self._context.balance.bias_rate)
            self.weights.start_all_gather()
        return result

    def reduce_gradients(self, skip: bool = False) -> StepResult:
        """End a step without an update, and leave its whole gradient in each shard's `grad`.

        The metrics of several calls of `forward_backward` add up, as their gradients do.
        """
        passes, self._passes = self._passes, []
        values, metrics = iter(self._reduce(passes, skip).tolist()), Counter[str]()
        for objective, terms, _ in passes:
            sums, counts = (list(islice(values, len(terms) // 2)) for _ in range(2))
            metrics.update(objective.metrics(Totals(sums, counts)))
        squared_norm, *experts = values
        found = {**metrics, "grad_norm": math.sqrt(squared_norm)}
        if experts:
            found |= {"moe/balance_loss": experts[0], "moe/max_load": max(experts[1:])}
        return StepResult(found)

    def _reduce(self, passes: list[_Pass], skip: bool) -> Tensor:
        """Sum the gradients. Return each pass's terms, the squared norm, and the experts' terms."""
        self.activity.begin("wait", "the gradients of the other ranks")
        self.weights.finish_reduction()
        self._replicas.sum_gradients(self.weights.trained)
        self.activity.begin("compute", "the gradient norm")
        owned = (shard.grad for shard in self.weights.trained if self.owns(shard))
        start = torch.full((1,), math.nan if skip else 0.0, device=self.device)
        norms = torch.cat([start, *(part for grad in owned for part in _row_norms(grad))])
        totals = [*(each.terms for each in passes), norms.to(self._sum_dtype).square_().sum()[None]]
        self.activity.begin("wait", "the loss and gradient norm of the other ranks")
        if self._expert_layers:
            tallies = [each.tally for each in passes if each.tally]
            totals.append(self._loads.collect(tallies, self._sum_dtype))
        dist.all_reduce(joined := torch.cat(totals))
        return joined

    def _terms(
        self, objective: Objective, batches: Sequence[Microbatch], sums: list[Tensor]
    ) -> Tensor:
        """This rank's share of the sums and the counts. All tp ranks have the same logprobs."""
        size, mesh = objective.num_terms(len(self._batcher.depths)), self.mesh
        terms = torch.zeros(2 * size, dtype=self._sum_dtype, device=self.device)
        if self._has_head and mesh.is_first("tp") and (loss := batches[0].loss):
            terms[:size] = sum(sums[1:], sums[0])
            if mesh.is_first("dp", "cp"):
                terms[size:] = loss.counts()
        return terms

    def _routing(self, samples: Samples, observer: Observer | None) -> Routing | None:
        if not self._loads.routers:
            return None
        real = self._batcher.to_device(self._batcher.real(samples))
        tally = Tally(self._sum_over_dp(real.sum((1, 2))))
        return Routing(real, tally, self.setup.recompute == "full", observer)

    def _microbatches(
        self, samples: Samples, objective: Objective, routing: Routing | None
    ) -> list[Microbatch]:
        if self.teacher and objective.taught_by:
            taught = self.teacher.predict(samples, Teach())
            return with_lessons(self._split(samples, objective, routing), taught)
        return self._split(samples, objective, routing)

    def _split(
        self, samples: Samples, objective: Objective, routing: Routing | None
    ) -> list[Microbatch]:
        batcher = self._batcher
        if not self.needs_samples:
            return batcher.without_tokens(len(samples.tokens) // batcher.size)
        counted = batcher.counted(samples, objective)
        counts = batcher.to_device(objective.counts(samples, counted))
        # Only the head asks for the counts.
        total = self._sum_over_dp(counts) if self._has_head else lambda: counts
        return batcher.split(samples, Loss(objective, counted, total), routing)

    def _sum_over_dp(self, counts: Tensor) -> Callable[[], Tensor]:
        """Start the all-reduce and return its wait, as it queues behind the weights' all-gather."""
        dp = self.mesh["dp"]
        summing = dist.all_reduce(counts, group=dp, async_op=True) if dp.size() > 1 else None

        @cache
        def wait() -> Tensor:
            if summing:
                with self.activity.waiting_for("the token counts of the other dp ranks"):
                    summing.wait()
            return counts

        return wait

    def _forget_fp8_weights(self) -> None:
        if self._context.fp8:
            self._context.fp8.forget_weights()


def _row_norms(flat: Tensor) -> tuple[Tensor, Tensor]:
    """Take norms by rows: one fp32 sum over millions of elements would depend on the sharding."""
    whole_rows = len(flat) - len(flat) % 4096
    return torch.linalg.vector_norm(flat[:whole_rows].view(-1, 4096), dim=1), flat[whole_rows:]


def _allocate(stages: dict[int, Stage], setup: Setup, mesh: Mesh, activity: ActivityLog) -> Weights:
    dtype = DTYPES[setup.precision]
    weights: Weights
    if setup.shard == "full":
        from parallel.weights.fsdp import FullyShardedWeights  # slow to import

        weights = FullyShardedWeights(stages, mesh, dtype, setup.fsdp_units)
    else:
        split = setup.shard == "optimizer"
        weights = BucketedWeights(stages, mesh, dtype, split, setup.optimizer, activity)
    for stage in stages.values():
        for stored in stage.stored_buffers:
            values = torch.zeros(stored.numel, device=mesh.device)
            stage.attach(stored.spec.path, values.view(stored.shape))
            weights.shards.append(Shard(values, values[:0], stored.spec, stored.boxes, 0))
    return weights
