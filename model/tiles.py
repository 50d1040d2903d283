"""Tile sizes that the kernels and the planner must agree on."""

import math

# The delta rule multiplies within chunks of tokens. Its portable form takes a span at a time.
DELTA_CHUNK, DELTA_SPAN = 64, 512
SINK_COLUMNS = 8  # by which the portable attention widens its heads, so that they stay aligned


def head_chunk_tokens(tokens: int, taught: bool = False) -> int:
    """How many of a micro-batch's tokens have logits at one time. A teacher has its own."""
    return math.ceil(min(tokens / 2, 2048) / (2 if taught else 1))


def window_band(window: int) -> int:
    """How many queries attend at one time, if the kernel has no window support.

    A multiple of 16 keeps each band's view of the mask aligned, as a GPU's kernel needs.
    """
    return min(max(window // 64 * 16, 32), 512)


def heads_of_a_rank(heads: int, ranks: int) -> int:
    """The number of heads on one tp or cp rank.

    Key and value heads are repeated until the ranks divide them.
    """
    return heads // math.gcd(heads, ranks)


def nf4_band(device: str) -> int:
    """The values that are dequantized at once: a cache's worth, or enough to fill a GPU."""
    return 1 << 18 if device == "cpu" else 1 << 24


def matrices_at_once(elements: int) -> int:
    """How many equal matrices of this size an optimizer transforms in one batch."""
    return max((1 << 24) // elements, 1)
