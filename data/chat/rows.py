"""The packed rows of a source of conversations, in the order of each epoch."""

from dataclasses import replace

import numpy as np

from data.chat.packing import Packing, permutation
from data.indexed import Numbers, TokenFile
from data.progress import Position
from data.samples import Samples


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
