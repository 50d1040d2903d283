"""Fills rows with whole conversations. Checkpoints rely on the result: it must never change.

A source is split round-robin into piles, so that each is a fair sample of it, and one pile is
packed at a time. The number of rows depends on the lengths alone, so every epoch has equally many.
"""

import hashlib
import math
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from data.indexed import Numbers, TokenFile

# A pile's last row may be nearly empty, so a pile holds enough conversations for many rows.
_PILE_ROWS, _SMALLEST_PILE, _LARGEST_PILE = 256, 4096, 2**17


@dataclass(frozen=True)
class Packing:
    conversations: range
    seq_len: int  # a row has one token more
    pile_rows: tuple[int, ...]
    tokens: int  # the tokens in all rows, without padding
    trained_tokens: int
    cut: int  # conversations that are truncated to fit a row
    left_out: int  # conversations that truncation would leave with no trained token
    longest: int

    @property
    def rows(self) -> int:
        return sum(self.pile_rows)

    def pile(self, file: TokenFile, number: int, key: str) -> list[Numbers]:
        """The conversations in each row of a pile.

        `key` seeds the order of rows and breaks ties.
        """
        members = _members(self.conversations, number, len(self.pile_rows))
        members = members[permutation(len(members), f"{key} conversations")]
        kept, _, _ = _measure(file, members, self.seq_len + 1)
        rows = best_fit(kept, self.seq_len + 1)
        return [members[rows[row]] for row in permutation(len(rows), f"{key} rows")]


def plan_packing(
    file: TokenFile, conversations: range, seq_len: int, advance: Callable[[int], None]
) -> Packing:
    """Count the rows in one pass over the index. `advance` gets each pile's size."""
    size, mean = seq_len + 1, file.contents.tokens / file.contents.documents
    each = min(max(_PILE_ROWS * size / mean, _SMALLEST_PILE), _LARGEST_PILE)
    piles = math.ceil(len(conversations) / each)
    pile_rows, totals, longest = [], np.zeros(4, np.int64), 0
    for number in range(piles):
        kept, trained, whole = _measure(file, _members(conversations, number, piles), size)
        pile_rows.append(len(best_fit(kept, size)))
        totals += [
            kept.sum(),
            trained.sum(),
            ((kept > 0) & (whole > size)).sum(),
            (kept == 0).sum(),
        ]
        longest = max(longest, int(whole.max()))
        advance(len(kept))
    tokens, trained_tokens, cut, left_out = totals.tolist()
    counts = (tokens, trained_tokens, cut, left_out, longest)
    return Packing(conversations, seq_len, tuple(pile_rows), *counts)


def permutation(count: int, key: str) -> Numbers:
    """A permutation from a hash, because numpy's generators may change between releases."""
    ranks = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")
    return np.argsort(ranks, kind="stable")


def _members(conversations: range, number: int, piles: int) -> Numbers:
    return np.arange(conversations.start + number, conversations.stop, piles)


def _measure(file: TokenFile, members: Numbers, size: int) -> tuple[Numbers, Numbers, Numbers]:
    """Each conversation's kept tokens (0 if it is left out), trained tokens and full length."""
    starts, lengths, counts = file.sequences(members)
    firsts = np.cumsum(counts) - counts
    inside = np.clip(size - (starts - starts[firsts].repeat(counts)), 0, lengths)
    trained = np.add.reduceat(inside[1::2], firsts // 2)
    whole = np.add.reduceat(lengths, firsts)
    return np.minimum(whole, size) * (trained > 0), trained, whole


def best_fit(lengths: Numbers, size: int) -> list[list[int]]:
    """Best-fit decreasing: the longest first, each into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each row's free tokens and number, sorted
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect_left(rooms, (length, 0))) == len(rooms):
            rooms.append((size, len(rows)))
            rows.append([])
        room, row = rooms.pop(at)
        rows[row].append(item)
        insort(rooms, (room - length, row))
    return rows
