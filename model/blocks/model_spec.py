"""A whole model as specs: one for each block."""

from dataclasses import dataclass
from functools import cached_property

from model.attention_kernels import AttentionShape
from model.blocks.attention import Attention
from model.blocks.decoder import DecoderLayer
from model.blocks.delta_net import DeltaNet
from model.blocks.latent_attention import LatentAttention
from model.blocks.mtp import MultiTokenLayer
from model.blocks.part import Part, Table
from model.blocks.router import Router
from model.blocks.vocabulary import Lookup, Output
from model.layout import Block

_PATHS = {"E": "embedding", **dict.fromkeys("taf", "layers.{}"), "m": "mtp.{}", "L": ""}


@dataclass(frozen=True)
class ModelSpec:
    embedding: Lookup
    layers: tuple[DecoderLayer, ...]
    mtp: tuple[MultiTokenLayer, ...]
    output: Output

    @cached_property
    def by_kind(self) -> dict[str, tuple[Part, ...]]:
        return {"E": (self.embedding,), "t": self.layers, "m": self.mtp, "L": (self.output,)}

    def __getitem__(self, block: Block) -> Part:
        if block.kind in "af":
            return self.layers[block.number].half(block.kind)
        return self.by_kind[block.kind][block.number]

    @cached_property
    def can_cut_layers(self) -> bool:
        """A plug-in's own class of layer may join its branches in any way."""
        return all(type(layer) is DecoderLayer for layer in self.layers)

    def routes(self, block: Block) -> bool:
        return _has_router(self[block]) if block.kind in "af" else block in self.routed_blocks

    @staticmethod
    def path(block: Block) -> str:
        """The path of the block's module in its stage. The parts of `L` sit on the stage itself."""
        return _PATHS[block.kind].format(block.number)

    @cached_property
    def distinct_blocks(self) -> dict[Part, Block]:
        """Each different spec, and the first block that has it."""
        found: dict[Part, Block] = {}
        for kind, specs in self.by_kind.items():
            for number, spec in enumerate(specs):
                found.setdefault(spec, Block(kind, number))
        return found

    @cached_property
    def parts(self) -> list[Part]:
        """All parts of the distinct blocks, nested parts included."""
        return [part for block in self.distinct_blocks for part in block.walk()]

    def attention_shapes(self, seq_len: int, documents: bool) -> frozenset[AttentionShape]:
        kinds = Attention, LatentAttention, DeltaNet
        return frozenset(p.shape(seq_len, documents) for p in self.parts if isinstance(p, kinds))

    @cached_property
    def routed_blocks(self) -> frozenset[Block]:
        """The whole blocks that have experts."""
        routes = {spec: _has_router(spec) for spec in self.distinct_blocks}
        return frozenset(
            Block(kind, number)
            for kind, specs in self.by_kind.items()
            for number, spec in enumerate(specs)
            if routes[spec]
        )

    @cached_property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(table for part in self.parts for table in part.tables()))


def _has_router(spec: Part) -> bool:
    return any(isinstance(part, Router) for part in spec.walk())
