"""What a part tells the planner: amounts of work and bytes, for one micro-batch on one rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import NamedTuple

from model.attention_kernels import AttentionKernel, AttentionKernels, AttentionShape


@dataclass(frozen=True)
class Workload:
    """The micro-batch, and the settings that change what a part does with it."""

    samples: int
    seq_len: int
    element: int = 4  # bytes of an activation's element
    tp: int = 1
    sequence_parallel: bool = False
    recompute: str = "none"
    compiled: bool = False
    mask_documents: bool = False
    fully_sharded: bool = False
    device: str = "cpu"
    ep: int = 1
    ep_imbalance: float = 1.0  # the busiest ep rank's rows over the mean
    cp: int = 1
    # The paths of this part's frozen modules, each with the size of its adapter.
    frozen: tuple[tuple[str, int], ...] = ()
    fp8: bool = False  # for the decoder's matrix products
    grouped_products: bool = False  # whether the device multiplies all experts in one call
    scored_share: float = 1.0  # of the tokens, on average; only those get logits
    attention: AttentionKernels = AttentionKernels()
    scores_first: bool = False  # the head runs once more, without gradients
    ep_on_node: int = 1  # if the ep group spans nodes, how many of its ranks share one
    teacher_width: int = 0  # the head computes a teacher's logits too, from states this wide
    tp_chunks: int = 1  # the pieces in which tp's collectives move the tokens

    def attention_kernel(self, shape: AttentionShape) -> AttentionKernel:
        return self.attention.choose(shape, bf16=self.element == 2)

    def within(self, name: str) -> "Workload":
        """The workload of the inner part `name`."""
        inner = [(path.partition("."), size) for path, size in self.frozen]
        own = tuple((rest, size) for (first, _, rest), size in inner if first == name)
        return replace(self, frozen=own) if self.frozen else self

    @property
    def trains(self) -> bool:
        return "" not in dict(self.frozen)

    @property
    def adapter_size(self) -> int:
        return dict(self.frozen).get("", 0)

    def saves_input_of(self, name: str) -> bool:
        return dict(self.frozen).get(name, 1) > 0

    @property
    def tokens(self) -> int:
        """A micro-batch's tokens on one cp rank. Below, "all tokens" means these."""
        return self.samples * self.seq_len // self.cp

    @property
    def own_tokens(self) -> int:
        """The tokens that one rank holds between blocks, after any sequence parallelism."""
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    @property
    def token_share(self) -> int:
        """One rank's tokens in a part that always splits the tokens over tp, such as a router."""
        return math.ceil(self.tokens / self.tp)

    def between(self, width: int) -> int:
        """The bytes that one rank holds of a tensor of this width between blocks."""
        return self.own_tokens * width * self.element

    def whole(self, width: int) -> int:
        """The bytes of a tensor of this width for all tokens."""
        return self.tokens * width * self.element

    def split(self, width: int) -> int:
        """The bytes for all tokens and the largest tp share of the width."""
        return self.whole(math.ceil(width / self.tp))

    def gathered(self, width: int) -> int:
        """The bytes of the all-gathered copy that sequence parallelism makes."""
        return self.whole(width) * self.sequence_parallel


@dataclass(frozen=True)
class Load:
    """The work of one pass."""

    products: float = 0  # FLOPs
    attention: float = 0  # FLOPs of attention, which run slower than matrix products
    elementwise: float = 0  # bytes read and written without train.compile
    accumulated: float = 0  # bytes of fp32 gradients, which a GPU adds to while it multiplies
    operations: float = 0  # operations that the host dispatches, such as a norm or a projection
    tp_sums: float = 0  # all-reduces of a hidden state over tp
    ep_exchanges: float = 0  # all-to-alls
    ep_bytes: float = 0  # bytes that a rank puts into those all-to-alls
    cp_exchanges: float = 0
    cp_bytes: float = 0
    fp8_products: float = 0  # FLOPs
    node_bytes: float = 0  # that ep passes on inside a node

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Effort:
    forward: Load = Load()
    backward_input: Load = Load()
    backward_weight: Load = Load()

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(*map(add, vars(self).values(), vars(other).values()))


def elementwise(forward: float, backward: float) -> Effort:
    """One operation that reads and writes the given bytes in each pass."""
    return Effort(Load(elementwise=forward, operations=1), Load(elementwise=backward, operations=1))


def in_fp8(effort: Effort, inputs: int, outputs: int, weights: float) -> Effort:
    """The effort with its products in fp8, plus casting `inputs` and `outputs` bytes.

    The cost of casting the weights is left out.
    """

    def cast(load: Load, size: float, scaled: float = 0) -> Load:
        own = Load(elementwise=3.5 * size + 8 * scaled, operations=1, fp8_products=load.products)
        return replace(load, products=0) + own if load.products else load

    forward, backward, for_weights = vars(effort).values()
    for_weights = cast(replace(for_weights, accumulated=0), inputs + outputs, 3 * weights)
    return Effort(cast(forward, inputs), cast(backward, outputs), for_weights)


def head_exchanges(size: float, work: Workload) -> Effort:
    """cp's all-to-alls before and after attention, which move `size` bytes and repack them."""
    each = Load(elementwise=3 * size, operations=3, cp_exchanges=2, cp_bytes=size)
    return Effort(each, each) if work.cp > 1 else Effort()


class Footprint(NamedTuple):
    """Activation memory, in bytes."""

    saved: int = 0  # from forward to backward, besides the input
    deferred: int = 0  # from backward_input to backward_weight
    forward_scratch: int = 0  # temporary tensors on top of `saved`, while the pass runs
    backward_scratch: int = 0
    split_scratch: int = 0  # the same for backward_input
    offloadable: int = 0  # set by the planner: the part of `saved` that leaves the device

    @property
    def resident(self) -> int:
        return self.saved - self.offloadable


def in_sequence(steps: Sequence[Footprint], hidden: int) -> Footprint:
    """The footprint of steps run in sequence. Each step saves its input of `hidden` bytes."""
    forward = backward = split = 0
    saved = deferred = 0  # by the steps after this one
    for step in reversed(steps):
        forward = max(forward, step.forward_scratch - saved)
        backward = max(backward, step.backward_scratch - saved)
        # A split backward frees little on its way: it trades saved tensors for gradients.
        split = max(split, step.split_scratch + deferred - saved)
        saved += step.saved + hidden
        deferred += step.deferred
    return Footprint(saved - hidden * bool(steps), deferred, forward, backward, split)
