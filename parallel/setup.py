"""What a run computes and over which ranks, and the checks that it can be split that way."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from conf.schema import FsdpConfig
from model.assembled import Model
from model.attention_kernels import AttentionKernels, AttentionShape, expected_kernels
from model.blocks.costs import Workload
from model.blocks.part import divisors
from model.layout import Layout, even_layout
from model.objectives.distill import Teach
from model.objectives.next_token import NextTokenLoss
from model.objectives.objective import Objective
from model.parameters import NF4_BLOCK
from parallel.fsdp_units import choose_units
from parallel.gpus import ASSUMED, GROUPED_PRODUCTS, gpu_named
from parallel.grid import Grid
from parallel.optimizers.adamw import AdamW
from parallel.optimizers.optimizer import MatrixOptimizer, Optimizer
from support.errors import UserError

# A product of fewer rows leaves much of a GPU idle, and more chunks hide little more.
_CHUNK_TOKENS, _MOST_CHUNKS = 2048, 4


class Speeds(NamedTuple):
    """The speeds that the user gave. For the others, a plan takes the GPU's data sheet."""

    device_tflops: float | None = None
    matmul_tflops: float | None = None
    link_gbps: float | None = None
    dp_gbps: float | None = None
    tp_gbps: float | None = None
    cp_gbps: float | None = None
    ep_gbps: float | None = None
    network_gbps: float | None = None


class Method(NamedTuple):
    """What a job minimizes, and how."""

    objective: Objective
    optimizer: Optimizer


@dataclass(frozen=True)
class Setup:
    """All that the planner and the ranks need, except the layout and the schedule."""

    architecture: Model
    seq_len: int
    micro_batch_size: int
    microbatches: int  # per pipeline and step
    pp: int = 1
    dp: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    overlap_p2p: bool = True
    shard: str = "none"
    fsdp_units: frozenset[str] = frozenset()  # module names, where shard is "full"
    recompute: str = "none"
    offload: bool = False
    mask_documents: bool = False
    compile: bool = False
    device: str = "cpu"
    precision: str = "fp32"
    ranks_per_gpu: float = 1  # on average; more than 1 only with parallel.share_gpus
    ep: int = 1
    ep_imbalance: float = 1.0
    cp: int = 1
    gpu: str | None = None  # its name in parallel/gpus.py, if it is known
    links_unknown: bool = False  # it is some other GPU than the assumed one, or may be
    gpus_per_node: int | None = None  # unset: as that GPU is usually sold
    scored_share: float = 1.0
    speeds: Speeds = field(default_factory=Speeds)
    optimizer: Optimizer = field(default_factory=AdamW)
    deterministic: bool = False
    objective: Objective = field(default_factory=NextTokenLoss)
    tp_chunks: int | None = None  # unset: `workload` chooses

    @cached_property
    def of_teacher(self) -> "Setup | None":
        """The teacher's set-up on the same ranks. Each stage has an even share of its layers."""
        if not isinstance(teacher := self.objective.taught_by, Model):
            return None
        return replace(
            self,
            architecture=teacher,
            objective=Teach(),
            ep=self.ep if teacher.specs.routed_blocks else 1,
            fsdp_units=choose_units(teacher, FsdpConfig()) if self.shard == "full" else frozenset(),
            precision="bf16" if self.precision == "fp8" else self.precision,
            recompute="none",
            offload=False,
        )

    def even_layout(self, stages: int) -> Layout:
        return even_layout(self.architecture.num_layers, self.architecture.mtp_layers, stages)

    @property
    def experts(self) -> int:
        """What ep must divide, for the model and its teacher. It is 0 if neither has experts."""
        own = self.architecture.moe.experts * bool(self.architecture.specs.routed_blocks)
        teacher = self.objective.taught_by
        has_experts = isinstance(teacher, Model) and teacher.specs.routed_blocks
        return math.gcd(own, teacher.moe.experts) if teacher and has_experts else own

    @property
    def node_size(self) -> int:
        """How many ranks share a node. CPU ranks all do, unless they are known not to."""
        gpu = gpu_named(self.gpu or ASSUMED) if self.device != "cpu" else None
        usual = gpu.per_node if gpu else self.world_size
        return min(self.gpus_per_node or usual, self.world_size)

    @property
    def ep_on_node(self) -> int:
        """If an ep group spans nodes, how many of its consecutive ranks share one. Else 1."""
        return math.gcd(self.ep, self.node_size) if self.ep > self.node_size else 1

    @property
    def exchanges_matrices(self) -> bool:
        """Whether a stage's ranks send each other the parts of the optimizer's matrices."""
        return isinstance(self.optimizer, MatrixOptimizer) and self.world_size > self.pp

    @property
    def grid(self) -> Grid:
        """The busiest traffic goes between neighbours, and pipeline transfers go farthest."""
        return Grid({"pp": self.pp, "dp": self.dp, "cp": self.cp, "tp": self.tp})

    @property
    def expert_grid(self) -> Grid:
        """The grid for the experts: a stage's dp × cp × tp ranks, regrouped as edp × ep."""
        return Grid({"pp": self.pp, "edp": self.dp * self.cp * self.tp // self.ep, "ep": self.ep})

    @property
    def degrees(self) -> dict[str, int]:
        """The size of every axis of both grids."""
        return self.grid.sizes | self.expert_grid.sizes | {"dp_cp": self.dp * self.cp}

    @property
    def named_degrees(self) -> str:
        used = {"cp": self.cp > 1, "ep": self.ep > 1}
        axes = (axis for axis in ("pp", "dp", "cp", "tp", "ep") if used.get(axis, True))
        return " ".join(f"{axis}={getattr(self, axis)}" for axis in axes)

    @property
    def world_size(self) -> int:
        return len(self.grid)

    @property
    def step_tokens(self) -> int:
        return self.seq_len * self.micro_batch_size * self.microbatches * self.dp

    @property
    def token_shares(self) -> int:
        """Among how many ranks a micro-batch's tokens are split."""
        return self.cp * (self.tp if self.sequence_parallel else 1)

    @property
    def attention_shapes(self) -> frozenset[AttentionShape]:
        return self.architecture.specs.attention_shapes(self.seq_len, self.mask_documents)

    @cached_property
    def workload(self) -> Workload:
        attention = AttentionKernels()
        if self.device == "cuda" and (gpu := gpu_named(self.gpu or ASSUMED)):
            attention = expected_kernels(gpu.capability, self.deterministic, self.attention_shapes)
        tokens = self.micro_batch_size * self.seq_len // self.cp
        chunks = self.tp_chunks or min(max(tokens // _CHUNK_TOKENS, 1), _MOST_CHUNKS)
        return Workload(
            self.micro_batch_size,
            self.seq_len,
            element=4 if self.precision == "fp32" else 2,
            tp=self.tp,
            sequence_parallel=self.sequence_parallel,
            recompute=self.recompute,
            compiled=self.compile,
            mask_documents=self.mask_documents,
            fully_sharded=self.shard == "full",
            device=self.device,
            ep=self.ep,
            ep_imbalance=self.ep_imbalance,
            ep_on_node=self.ep_on_node,
            cp=self.cp,
            fp8=self.precision == "fp8",
            grouped_products=self.precision == "bf16" and attention.capability in GROUPED_PRODUCTS,
            attention=attention,
            scored_share=self.scored_share,
            scores_first=self.objective.reads_pairs,
            tp_chunks=chunks if self.tp > 1 else 1,
            teacher_width=getattr(self.objective.taught_by, "hidden_size", 0),
        )

    def reads_samples(self, layout: Layout, stages: Iterable[int]) -> bool:
        """Whether these stages need the samples. Dense layers do only to mask documents."""
        blocks = (block for stage in stages for block in layout.blocks[stage])
        if self.mask_documents or self.objective.taught_by:
            return True
        return any(b.kind in "EmL" or self.architecture.specs.routes(b) for b in blocks)

    @property
    def boundary_shape(self) -> tuple[int, int]:
        """The shape of a hidden state between blocks, and so of each transfer."""
        return self.workload.own_tokens, self.architecture.hidden_size


def check_degrees(setup: Setup) -> None:
    _check_ep(setup)
    work = setup.workload
    for part in setup.architecture.specs.parts:
        part.check_degrees(work)
    _check_token_shares(setup)
    _check_nf4(setup)
    try:
        if setup.of_teacher:
            check_degrees(setup.of_teacher)
    except UserError as error:
        raise UserError(f"for objective.teacher, {error}") from error


def _check_ep(setup: Setup) -> None:
    if setup.ep > 1 and not setup.experts:
        raise UserError(
            f"parallel.ep={setup.ep} has no effect: the model has no layer with experts\n"
            "Set model.moe.experts, or remove parallel.ep."
        )
    copy = setup.cp * setup.tp
    if (ranks := setup.dp * copy) % setup.ep:
        common = math.gcd(ranks, setup.experts)
        raise UserError(
            f"parallel.ep={setup.ep} does not divide the {ranks} rank(s) of a stage (dp × cp × "
            "tp), among which it splits the experts\n"
            f"Set parallel.dp={math.lcm(setup.ep, copy) // copy}, or "
            f"parallel.ep to one of {', '.join(map(str, divisors(common)))}."
        )


def _check_token_shares(setup: Setup) -> None:
    if setup.sequence_parallel and setup.tp == 1:
        raise UserError(
            "parallel.sequence_parallel has no effect with parallel.tp=1\n"
            "Raise parallel.tp, or set parallel.sequence_parallel=false."
        )
    if (setup.tp_chunks or 1) > 1 and setup.tp == 1:
        raise UserError(
            "parallel.tp_chunks has no effect with parallel.tp=1\nRaise parallel.tp, or remove it."
        )
    shares = setup.token_shares
    if setup.micro_batch_size * setup.seq_len % shares:
        by = [f"parallel.cp={setup.cp}"] if setup.cp > 1 else []
        if setup.sequence_parallel:
            by.append(f"parallel.sequence_parallel at parallel.tp={setup.tp}")
        raise UserError(
            f"a micro-batch's tokens are split by {' and '.join(by)}, but {shares} does not divide "
            f"train.micro_batch_size={setup.micro_batch_size} × train.seq_len={setup.seq_len}\n"
            f"Make train.seq_len a multiple of {shares}."
        )


def _check_nf4(setup: Setup) -> None:
    cut = setup.architecture.nf4_blocks_across_tp if setup.architecture.quantize else {}
    if uneven := [name for name, blocks in cut.items() if blocks % setup.tp]:
        working = []
        for tp in divisors(math.gcd(*cut.values())):
            with suppress(UserError):
                check_degrees(replace(setup, tp=tp, ep=1, sequence_parallel=False, tp_chunks=None))
                working.append(str(tp))
        raise UserError(
            f"parallel.tp={setup.tp} would cut a block of {NF4_BLOCK} values in {uneven[0]}, which "
            "model.quantize=nf4 scales together\nSet parallel.tp to one of "
            f"{', '.join(working)}."
        )
