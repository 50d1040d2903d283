"""The batches that a rank validates on.

All validation text is laid end to end and cut into rows of seq_len targets. Which rows are read
depends on nothing else but the limit, so every layout scores the same tokens. Conversations come
after the text, packed as for training but always in one order.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import numpy as np

from data.chat.packing import PackedRows
from data.corpus import Corpus
from data.indexed import Numbers
from data.samples import Samples
from data.splits import Split
from data.stream import fill_rows, number_documents


@dataclass(frozen=True)
class Stretch:
    """One source's part of the validation text. Its edge rows may hold a neighbour's tokens."""

    label: str
    targets: range
    rows: Numbers  # the numbers of the rows that are read
    packed: Split | None = None  # set if the rows are packed conversations


def choose_rows(corpus: Corpus, seq_len: int, limit: float = 0) -> list[Stretch]:
    """Under a limit, each source keeps its share of the rows, evenly spread, and at least one."""
    kept = min(limit / max(corpus.validation_tokens - 1, 1), 1) if limit else 1
    stretches, end = [], 0
    for label, splits in groupby(_text(corpus), lambda split: split.label):
        start, end = max(end, 1), end + sum(split.tokens for split in splits)
        if start < end:
            first, last = (start - 1) // seq_len, (end - 2) // seq_len
            total = last - first + 1
            count = total if kept == 1 else max(int((end - start) * kept / seq_len), 1)
            stretches.append(Stretch(label, range(start, end), first + _spread(count, total)))
    for split in corpus.validation:
        if split.packing and (total := split.packing.rows):
            rows = _spread(max(int(total * kept), 1), total)
            stretches.append(Stretch(split.label, range(0), rows, split))
    return stretches


def _spread(count: int, total: int) -> Numbers:
    """`count` evenly spaced numbers below `total`."""
    return (2 * np.arange(count) + 1) * total // (2 * count)


def _text(corpus: Corpus) -> list[Split]:
    return [split for split in corpus.validation if not split.packing]


def _pieces(corpus: Corpus) -> list[tuple[str, range]]:
    """The text's consecutive tokens, each with the key of its file."""
    return [
        (split.key, range(start, stop))
        for split in _text(corpus)
        for start, stop in zip(split.ranges.starts, split.ranges.stops, strict=True)
    ]


def validation_batches(
    corpus: Corpus,
    seq_len: int,
    batch_size: int,
    dp_rank: int,
    dp: int,
    stretch: Stretch | None = None,
    micro_batch_size: int | None = None,
) -> Iterator[Samples]:
    """Equally many padded batches for each dp rank. Without a `stretch`, they hold all the text.

    The last batch may have fewer micro-batches.
    """
    pieces, packed = _pieces(corpus), None
    if stretch and stretch.packed and stretch.packed.packing:
        packed = PackedRows(corpus.files[stretch.packed.key], stretch.packed.packing)
    begins = [0, *accumulate(len(tokens) for _, tokens in pieces)]
    rows = stretch.rows if stretch else np.arange(math.ceil((begins[-1] - 1) / seq_len))
    multiple = micro_batch_size or batch_size
    for done in range(0, len(rows), batch_size * dp):
        size = min(batch_size, math.ceil((len(rows) - done) / dp / multiple) * multiple)
        starts = rows[done + dp_rank * size :][:size] * seq_len
        samples = Samples.padding(size, seq_len)
        if packed:
            samples = replace(samples, scored=np.zeros(samples.tokens.shape, bool))
            for row, start in enumerate(starts.tolist()):
                packed.fill(samples, row, start // seq_len)
            yield samples
            continue
        for row, start in enumerate(starts.tolist()):
            stop = min(start + seq_len + 1, begins[-1])
            tokens, lengths = _read(corpus, pieces, begins, start, stop)
            fill_rows(samples, [row], tokens, number_documents(tokens, lengths, corpus.end_id))
        if stretch:
            places = np.pad(starts, (0, size - len(starts)))[:, None] + np.arange(seq_len + 1)
            scored = (places >= stretch.targets.start) & (places < stretch.targets.stop)
            samples = replace(samples, scored=scored)
        yield samples


def _read(
    corpus: Corpus, pieces: list[tuple[str, range]], begins: list[int], start: int, stop: int
) -> tuple[Numbers, Numbers]:
    """These tokens of the text, and the lengths of the documents among them."""
    tokens, lengths = [], []
    while start < stop:
        at = bisect_right(begins, start) - 1
        key, piece = pieces[at]
        file, count = corpus.files[key], min(stop, begins[at + 1]) - start
        first = piece.start + start - begins[at]
        tokens.append(file.read(np.array([first]), np.array([count])))
        lengths.append(np.diff(file.edges(first, first + count).clip(first, first + count)))
        start += count
    spans = np.concatenate(lengths)
    return np.concatenate(tokens), spans[spans > 0]
