"""Fills rows with whole conversations. Checkpoints rely on the result: it must never change.

A source is split round-robin into piles, so that each is a fair sample of it, and one pile is
packed at a time. The number of rows depends on the lengths alone, so every epoch has equally many.
"""

import hashlib
import math
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from data.indexed import Numbers, Ranges, TokenFile
from data.positions import Position
from data.samples import Samples
from support.errors import UserError
from support.log import log
from support.text import counted, shown

# A pile's last row may be nearly empty, so a pile holds enough conversations for many rows.
_PILE_ROWS, _SMALLEST_PILE, _LARGEST_PILE = 256, 4096, 2**17
_ROW_STEP = 64  # tokens
_USUAL_ROW = 4096  # only long conversations lead to longer rows, which cost time and memory
_FULL, _TRIED = 0.97, 4096  # rows are lengthened until this many conversations pack this densely
_FEWEST_ROWS = 256  # rows are not lengthened to fewer than these, as a run needs enough steps


@dataclass(frozen=True)
class Packing:
    conversations: Ranges
    seq_len: int  # a row has one token more
    pile_rows: tuple[int, ...]
    tokens: int  # the tokens in all rows, without padding
    trained_tokens: int
    cut: int  # conversations that are truncated to fit a row
    left_out: int  # conversations that truncation would leave with no trained token
    longest: int
    pairs: bool = False  # pairs are never cut, and leave a row's last token free: it is no input

    @property
    def enough(self) -> int:
        """The seq_len that fits every conversation."""
        return self.longest - 1 + self.pairs

    @property
    def rows(self) -> int:
        return sum(self.pile_rows)

    def pile(self, file: TokenFile, number: int, key: str) -> list[Numbers]:
        """The conversations in each row of a pile.

        `key` seeds the order of rows and breaks ties.
        """
        members = _members(self.conversations, number, len(self.pile_rows))
        members = members[permutation(len(members), f"{key} conversations")]
        size = self.seq_len + 1 - self.pairs
        rows = best_fit(_measure(file, members, size, self.pairs)[0], size)
        return [members[rows[row]] for row in permutation(len(rows), f"{key} rows")]


def plan_packing(
    file: TokenFile,
    conversations: Ranges,
    seq_len: int,
    advance: Callable[[int], None],
    pairs: bool = False,
) -> Packing:
    """Count the rows in one pass over the index. `advance` gets each pile's size."""
    size, mean = seq_len + 1 - pairs, file.contents.tokens / file.contents.documents
    each = min(max(_PILE_ROWS * size / mean, _SMALLEST_PILE), _LARGEST_PILE)
    piles = math.ceil(len(conversations) / each)
    pile_rows, totals, longest = [], np.zeros(4, np.int64), 0
    for number in range(piles):
        kept, trained, whole = _measure(file, _members(conversations, number, piles), size, pairs)
        pile_rows.append(len(best_fit(kept, size)))
        is_cut = (kept > 0) & (whole > size)
        totals += [kept.sum(), trained.sum(), is_cut.sum(), (kept == 0).sum()]
        longest = max(longest, int(whole.max()))
        advance(len(kept))
    tokens, trained_tokens, cut, left_out = totals.tolist()
    counts = (tokens, trained_tokens, cut, left_out, longest)
    return Packing(conversations, seq_len, tuple(pile_rows), *counts, pairs)


def permutation(count: int, key: str) -> Numbers:
    """A permutation from a hash, because numpy's generators may change between releases."""
    ranks = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")
    return np.argsort(ranks, kind="stable")


def _members(conversations: Ranges, number: int, piles: int) -> Numbers:
    return conversations.take(np.arange(number, len(conversations), piles))


def _measure(
    file: TokenFile, members: Numbers, size: int, pairs: bool
) -> tuple[Numbers, Numbers, Numbers]:
    """Each conversation's kept tokens (0 if it is left out), trained tokens and full length."""
    starts, lengths, counts = file.sequences(members)
    firsts = np.cumsum(counts) - counts
    inside = np.clip(size - (starts - starts[firsts].repeat(counts)), 0, lengths)
    trained = np.add.reduceat(inside[1::2], firsts // 2)
    whole = np.add.reduceat(lengths, firsts)
    trained = trained * (whole <= size) if pairs else trained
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


def fitting_length(files: list[TokenFile], least: int, most: int, pairs: bool = False) -> int:
    """A seq_len that packs well, and cuts at most 1 in 1,000 conversations that `most` holds."""
    lengths = np.concatenate(
        [np.diff(f.starts(np.arange(f.contents.documents + 1))) for f in files]
    )
    lengths += pairs
    needed = int(lengths.max()) - 1
    if needed > _USUAL_ROW and len(fitting := np.sort(lengths[lengths <= most + 1])):
        needed = max(int(fitting[-1 - len(fitting) // 1000]) - 1, _USUAL_ROW)
    seq_len = min(max(math.ceil(needed / _ROW_STEP) * _ROW_STEP, least), most)
    tried, most = lengths[:: math.ceil(len(lengths) / _TRIED)], min(most, _USUAL_ROW)
    while seq_len < min(most, lengths.sum() / (2 * _FEWEST_ROWS)):
        if tried.sum() / (len(best_fit(tried, seq_len + 1)) * (seq_len + 1)) >= _FULL:
            break
        seq_len = min(2 * seq_len, most)
    return seq_len


def report_packing(label: str, packings: list[Packing], training: bool) -> None:
    """For all the shards of an entry."""
    rows, size = sum(each.rows for each in packings), packings[0].seq_len + 1
    count = sum(len(each.conversations) for each in packings)
    tokens, cut = sum(each.tokens for each in packings), sum(each.cut for each in packings)
    left_out = sum(each.left_out for each in packings)
    enough = f"train.seq_len={max(each.enough for each in packings)} fits them all."
    name = f"{shown(label)}, for {'training' if training else 'validation'}"
    unit, fits = ("pair", "fits") if packings[0].pairs else ("conversation", "reaches a reply")
    if training and not rows:
        raise UserError(
            f"no {unit} of {shown(label)} {fits} within train.seq_len={size - 1}"
            f"\nRaise it: {enough}"
        )
    if training:
        log.info(
            f"{name}: {counted(count - left_out, unit)} in {counted(rows, 'row')}, "
            f"{tokens / (rows * size):.1%} full; "
            f"{sum(each.trained_tokens for each in packings):,} of {tokens:,} tokens carry a loss"
        )
    if left_out and packings[0].pairs:
        log.info(
            f"{name}: left out {counted(left_out, unit)} whose two sides exceed a row. {enough}"
        )
    elif cut or left_out:
        log.info(
            f"{name}: {counted(cut + left_out, 'conversation')} longer than a row: {cut:,} cut "
            f"short, and {left_out:,} left out as no reply begins in time. {enough}"
        )


class PackedRows:
    """Holds one pile at a time, so ask for rows in rising order."""

    def __init__(self, file: TokenFile, packing: Packing) -> None:
        self._file, self._packing = file, packing
        self._key = ""  # identifies the cached pile
        self._pile: list[Numbers] = []

    def fill(self, samples: Samples, row: int, number: int, order: str = "") -> None:
        """Write row `number` of the epoch whose key is `order` into a row of padding."""
        assert samples.scored is not None
        starts, lengths, counts = self._file.sequences(self._conversations(number, order))
        # Only a conversation that is alone in its row can be longer than the row.
        lengths = np.clip(samples.tokens.shape[1] - (np.cumsum(lengths) - lengths), 0, lengths)
        size = lengths.sum()
        samples.tokens[row, :size] = self._file.read(starts, lengths)
        counts = np.full(2 * len(counts), 2) if self._packing.pairs else counts
        samples.documents[row, :size] = np.arange(len(counts)).repeat(counts).repeat(lengths)
        samples.scored[row] = False
        samples.scored[row, :size] = (np.arange(len(lengths)) % 2).repeat(lengths)

    def _conversations(self, number: int, order: str) -> Numbers:
        sizes = np.array(self._packing.pile_rows)
        piles = permutation(len(sizes), order)
        ends = np.cumsum(sizes[piles])
        at = int(ends.searchsorted(number, "right"))
        if (key := f"{order} {piles[at]}") != self._key:
            self._pile, self._key = self._packing.pile(self._file, int(piles[at]), key), key
        return self._pile[number - int(ends[at] - sizes[piles[at]])]


class ChatRoute:
    """A `Route` through conversations, on which each row counts as seq_len tokens.

    It has no end, since a row follows from its number alone.
    """

    tokens = 2**62

    def __init__(self, file: TokenFile, packing: Packing, origin: Position, seed: int) -> None:
        self._rows, self._fingerprint = PackedRows(file, packing), file.contents.fingerprint
        self._origin, self._seed = origin, seed

    def position(self, count: int) -> Position:
        origin = self._origin
        later, slot = divmod(origin.slot + count // origin.seq_len, origin.rows)
        seed, epoch = self._seed if later else origin.seed, origin.epoch + later
        return replace(origin, seed=seed, tokens=origin.tokens + count, epoch=epoch, slot=slot)

    def fill(self, samples: Samples, rows: list[int], first: int) -> None:
        """Fill `rows` with the packed rows that follow the route's first `first` tokens."""
        for number, row in enumerate(rows):
            at = self.position(first + number * self._origin.seq_len)
            self._rows.fill(samples, row, at.slot, f"{self._fingerprint} {at.seed} {at.epoch}")


def repacked(position: Position, packing: Packing) -> Position:
    """The same share of the same epoch, in rows that may have been packed anew."""
    rows, seq_len = packing.rows, packing.seq_len
    slot = position.slot * rows // max(position.rows, 1)
    tokens = (position.epoch * rows + slot) * seq_len
    return replace(position, slot=slot, tokens=tokens, rows=rows, seq_len=seq_len)
