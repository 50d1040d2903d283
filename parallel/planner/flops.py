"""The arithmetic that the model needs, whatever runs it."""

from collections import Counter
from collections.abc import Iterable

from model.layout import Block, Layout
from parallel.setup import Setup


def model_flops(setup: Setup, blocks: Iterable[Block] | str | None = None) -> float:
    """The FLOPs of one step over all ranks, for these blocks or else the whole model.

    Letters stand for the first blocks of their kinds. Recompute and masked attention do not count.
    """
    blocks = setup.architecture.blocks if blocks is None else blocks
    numbered = Layout((blocks,)).blocks[0] if isinstance(blocks, str) else blocks
    specs = Counter(setup.architecture.specs[block] for block in numbered)
    forward = sum(count * spec.flops(setup.seq_len) for spec, count in specs.items())
    return 3.0 * setup.seq_len * setup.micro_batch_size * setup.microbatches * setup.dp * forward
