"""The order of documents and of sources. Checkpoints rely on it: it must never change.

It uses only hashes and plain arithmetic, and no table that grows with documents or steps.
"""

import hashlib
import heapq
import math
from dataclasses import replace

import numpy as np

from data.indexed import Numbers, TokenFile
from data.progress import Position

_ROUNDS = 8


def slot_count(documents: int) -> int:
    """An epoch has a few more slots than documents, so that they fill a rectangle."""
    return math.prod(_rectangle(documents))


def shuffled(slots: Numbers, documents: int, key: str) -> Numbers:
    """The document in each slot; a number past the last document marks an empty slot.

    A Feistel network: each round shifts one coordinate by a hash of the other, which can be
    undone, so no document comes twice.
    """
    height, width = map(np.uint64, _rectangle(documents))
    salts = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")
    row, column = np.divmod(slots.astype(np.uint64), width)
    for row_salt, column_salt in salts.reshape(-1, 2):
        row = (row + _mix(column ^ row_salt) % height) % height
        column = (column + _mix(row ^ column_salt) % width) % width
    result: Numbers = (row * width + column).astype(np.int64)
    return result


def _rectangle(documents: int) -> tuple[int, int]:
    height = max(4, math.isqrt(documents))  # a smaller one cannot reach every order
    return height, max(4, -(-documents // height))


def _mix(x: np.typing.NDArray[np.uint64]) -> np.typing.NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def advance(
    file: TokenFile, position: Position, count: int, seed: int
) -> tuple[Numbers, Numbers, Position]:
    """Move on by `count` tokens.

    Returns the starts and lengths of the spans, one a document, that hold those tokens and at
    least one more, and the new position. Held-out documents keep their slots and count as empty,
    so a position stays true when another share is held out.
    """
    contents = file.contents
    slots = slot_count(contents.documents)
    all_starts, all_lengths = [], []
    here, left = position, count
    while True:
        likely_enough = 16 + 2 * left * contents.documents // position.end
        stop = min(here.slot + likely_enough, slots)
        key = f"{contents.fingerprint} {here.seed} {here.epoch}"
        documents = shuffled(np.arange(here.slot, stop), contents.documents, key)
        starts = file.starts(documents)
        starts[0] += here.offset
        lengths = np.maximum(np.minimum(file.starts(documents + 1), position.end) - starts, 0)
        reach = np.cumsum(lengths)
        last = int(np.searchsorted(reach, left, side="right"))
        all_starts.append(starts[: last + 1])
        all_lengths.append(lengths[: last + 1])
        if last < len(reach):
            break
        left -= int(reach[-1])
        if stop < slots:
            here = replace(here, slot=stop, offset=0)
        else:
            here = replace(here, epoch=here.epoch + 1, seed=seed, slot=0, offset=0)
    offset = left - int(reach[last - 1]) if last else left + here.offset
    here = replace(here, tokens=position.tokens + count, slot=here.slot + last, offset=offset)
    return np.concatenate(all_starts), np.concatenate(all_lengths), here


def blend(weights: dict[str, float], drawn: dict[str, int], samples: int) -> dict[str, list[int]]:
    """Which of the next samples each source gives, after it has given `drawn`.

    A source is due at even intervals of 1 / weight, so every stretch of samples has the blend's
    proportions. Sources start out of phase, or those of equal weight would come in a clump.
    """
    phases = {key: (index + 0.5) / len(weights) for index, key in enumerate(sorted(weights))}
    queue = sorted(((drawn[key] + phases[key]) / weights[key], key) for key in weights)
    rows: dict[str, list[int]] = {}
    for row in range(samples):
        key = queue[0][1]
        rows.setdefault(key, []).append(row)
        due = (drawn[key] + len(rows[key]) + phases[key]) / weights[key]
        heapq.heapreplace(queue, (due, key))
    return rows
