"""The table of logical parameters, from the architecture alone.

Initialisation, weight decay, gradient sums, the norm, checkpoints and the planner all read it.
"""

import math
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

from model.architecture import Architecture
from model.layout import Block, Layout

EMBEDDING = "embedding.weight"
Init = Literal["normal", "residual", "ones", "zeros"]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def share(length: int, rank: int, size: int) -> range:
    """A rank's near-equal part of `length` items. Nothing is padded."""
    return range(length * rank // size, length * (rank + 1) // size)


def aligned(length: int) -> int:
    """Rounded up so that what follows starts on 16 bytes, as a GPU's fast matrix kernels need.

    They are fastest on 128, which is taken where it wastes little.
    """
    multiple = 64 if length >= 1024 else 8
    return math.ceil(length / multiple) * multiple


def head_chunk_tokens(tokens: int) -> int:
    """How many of a micro-batch's tokens have logits at one time."""
    return min(math.ceil(tokens / 2), 2048)


@dataclass(frozen=True)
class ParameterSpec:
    """One use of a logical parameter. A shared parameter has one name and several paths."""

    name: str  # the same under every layout, and the key in checkpoints
    shape: tuple[int, ...]
    init: Init
    path: str  # the stage's tensor that stores it; specs with one path are stacked by rows
    tp_dim: int | None = None  # the dimension that tensor parallelism splits
    per_head: bool = False  # whole on each tp rank, but applied to that rank's heads only
    padded: bool = False  # stored with rows of zeros after it, up to an aligned number

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    def box(self, tp_rank: int = 0, tp: int = 1) -> Box:
        """The part that one tensor-parallel rank holds."""
        parts = [
            share(length, tp_rank, tp) if dim == self.tp_dim else range(length)
            for dim, length in enumerate(self.shape)
        ]
        return Box(tuple(part.start for part in parts), tuple(map(len, parts)))

    def numel(self, tp_rank: int = 0, tp: int = 1) -> int:
        return math.prod(self.box(tp_rank, tp).shape)


def block_parameters(architecture: Architecture, block: Block) -> list[ParameterSpec]:
    """Every parameter that a block uses, shared ones included."""
    hidden = architecture.hidden_size
    embedding = _vocabulary("embedding", architecture)
    match block.kind:
        case "E":
            return [embedding]
        case "t":
            return _decoder(architecture, f"layers.{block.number}")
        case "m":
            prefix = f"mtp.{block.number}"
            return [
                replace(embedding, path=f"{prefix}.embedding.weight"),
                _norm(f"{prefix}.embedding_norm", hidden),
                _norm(f"{prefix}.hidden_norm", hidden),
                _matrix(f"{prefix}.proj", hidden, 2 * hidden, tp_dim=None),
                *_decoder(architecture, f"{prefix}.layer"),
            ]
        case _:
            head = _vocabulary("lm_head", architecture)
            tied = replace(head, name=EMBEDDING)
            return [_norm("norm", hidden), tied if architecture.tie_embeddings else head]


def stage_parameters(architecture: Architecture, layout: Layout, stage: int) -> list[ParameterSpec]:
    return [
        spec for block in layout.blocks[stage] for spec in block_parameters(architecture, block)
    ]


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a stage on one tp rank: logical parameters' parts, stacked by rows."""

    spec: ParameterSpec  # the first of them; the rest differ only in name and rows
    boxes: tuple[tuple[str, Box], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(box.shape[0] for _, box in self.boxes)
        return (aligned(rows) if self.spec.padded else rows, *self.boxes[0][1].shape[1:])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def stored_tensors(specs: list[ParameterSpec], tp_rank: int = 0, tp: int = 1) -> list[StoredTensor]:
    stacks = [list(stack) for _, stack in groupby(specs, key=lambda spec: spec.path)]
    return [
        StoredTensor(stack[0], tuple((spec.name, spec.box(tp_rank, tp)) for spec in stack))
        for stack in stacks
    ]


def model_parameters(architecture: Architecture) -> dict[str, ParameterSpec]:
    """Each logical parameter once, by name, in the model's order."""
    table: dict[str, ParameterSpec] = {}
    for spec in stage_parameters(architecture, Layout((architecture.blocks,)), 0):
        table.setdefault(spec.name, spec)
    return table


def embedding_stages(architecture: Architecture, layout: Layout) -> list[int]:
    """The stages that use the embedding, which is the only shared parameter."""
    users = {"E", "m", "L"} if architecture.tie_embeddings else {"E", "m"}
    return [stage for stage, kinds in enumerate(layout.stages) if users & set(kinds)]


def _decoder(architecture: Architecture, prefix: str) -> list[ParameterSpec]:
    hidden, ffn, head_dim = architecture.hidden_size, architecture.ffn_size, architecture.head_dim
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    query, key = architecture.num_heads * head_dim, architecture.num_kv_heads * head_dim
    qkv = {f"{attention}.q_proj": query, f"{attention}.k_proj": key, f"{attention}.v_proj": key}

    specs = [_norm(f"{prefix}.input_layernorm", hidden)]
    specs += [
        _matrix(module, rows, hidden, tp_dim=0, stored_in=f"{attention}.qkv_proj")
        for module, rows in qkv.items()
    ]
    if architecture.qkv_bias:
        specs += [
            ParameterSpec(f"{module}.bias", (rows,), "zeros", f"{attention}.qkv_proj.bias", 0)
            for module, rows in qkv.items()
        ]
    if architecture.qk_norm:
        specs += [
            replace(_norm(f"{attention}.{norm}", head_dim), per_head=True)
            for norm in ("q_norm", "k_norm")
        ]
    return [
        *specs,
        _matrix(f"{attention}.o_proj", hidden, query, tp_dim=1, init="residual"),
        _norm(f"{prefix}.post_attention_layernorm", hidden),
        _matrix(f"{mlp}.gate_proj", ffn, hidden, tp_dim=0, stored_in=f"{mlp}.gate_up_proj"),
        _matrix(f"{mlp}.up_proj", ffn, hidden, tp_dim=0, stored_in=f"{mlp}.gate_up_proj"),
        _matrix(f"{mlp}.down_proj", hidden, ffn, tp_dim=1, init="residual"),
    ]


def _matrix(
    module: str,
    rows: int,
    columns: int,
    tp_dim: int | None,
    init: Init = "normal",
    stored_in: str | None = None,
) -> ParameterSpec:
    path = f"{stored_in or module}.weight"
    return ParameterSpec(f"{module}.weight", (rows, columns), init, path, tp_dim)


def _vocabulary(module: str, architecture: Architecture) -> ParameterSpec:
    """Its rows are the logits' width, so an odd number would slow all products of the head."""
    spec = _matrix(module, architecture.vocab_size, architecture.hidden_size, tp_dim=0)
    return replace(spec, padded=True)


def _norm(module: str, width: int) -> ParameterSpec:
    return ParameterSpec(f"{module}.weight", (width,), "ones", f"{module}.weight")
