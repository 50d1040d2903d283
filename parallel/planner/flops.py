"""The arithmetic that the model needs, whatever runs it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from model.architecture import Architecture
from model.blocks.part import Part
from model.layout import Block, Layout
from model.parameters import block_parameters, frozen_blocks
from parallel.setup import Setup


def model_flops(setup: Setup, blocks: Iterable[Block] | str | None = None) -> float:
    """The FLOPs of one step over all ranks, for these blocks or else the whole model.

    Letters stand for the first blocks of their kinds. Recompute and masked attention do not count.
    """
    blocks = setup.architecture.blocks if blocks is None else blocks
    numbered = Layout((blocks,)).blocks[0] if isinstance(blocks, str) else list(blocks)
    passes: defaultdict[Part, float] = defaultdict(float)
    for block, count in zip(numbered, _passes(setup.architecture, numbered), strict=True):
        passes[setup.architecture.specs[block]] += count
    flops = sum(count * spec.flops(setup.seq_len) for spec, count in passes.items())
    return setup.step_tokens * flops


def _passes(model: Architecture, blocks: Sequence[Block]) -> Iterator[float]:
    """Each block's work in forward passes: its own, the input's gradient and the weights'."""
    if not model.tuning.frozen:
        yield from [3.0] * len(blocks)
        return
    frozen = set(Layout((model.blocks,)).blocks[0][: frozen_blocks(model)])
    for block in blocks:
        specs = block_parameters(model, block)
        trained = sum(spec.numel() for spec in specs if spec.spread.trains)
        yield 1 if block in frozen else 2 + trained / sum(spec.numel() for spec in specs)
