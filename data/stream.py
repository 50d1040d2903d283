"""The batches that a rank trains and validates on."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from data.corpus import Corpus
from data.indexed import Numbers, TokenFile
from data.order import advance, blend
from data.progress import Position, Progress
from data.samples import Samples
from data.sources import Source

_PREFETCHED_STEPS = 2
_OPEN_SOURCES = 128  # each takes three file descriptors, of which a process often has 1,024


class TrainingStream:
    """One dp rank's rows of each step's global batch. Use either `next` or `skip` throughout."""

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        global_batch_size: int,
        seed: int,
        dp_rank: int,
        dp: int,
        state: dict[str, Any] | None = None,
    ) -> None:
        self._sources = {part.key: part.source for part in corpus.training}
        self._seq_len, self._batch_size, self._seed = seq_len, global_batch_size, seed
        share = global_batch_size // dp
        self._rows = range(dp_rank * share, (dp_rank + 1) * share)
        self._open = lru_cache(_OPEN_SOURCES)(Source.open)
        self._handed_out = self._read_ahead = _starting_point(corpus, seed, state)
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._prefetched: deque[Future[tuple[Samples, Progress]]] = deque()

    def next(self) -> Samples:
        while len(self._prefetched) <= _PREFETCHED_STEPS:
            self._prefetched.append(self._thread.submit(self._read_step, self._rows))
        samples, self._handed_out = self._prefetched[0].result()
        self._prefetched.popleft()  # only now, so that a failed step is never passed over
        return samples

    def skip(self) -> None:
        """Move on by one step, reading the index but no tokens."""
        _, self._handed_out = self._read_step(range(0))

    def state(self) -> dict[str, Any]:
        """The position after the steps handed out, as JSON. It is the same on all ranks."""
        return self._handed_out.to_json()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._open.cache_clear()

    def _read_step(self, ours: range) -> tuple[Samples, Progress]:
        before, seq_len = self._read_ahead, self._seq_len
        positions, drawn = dict(before.positions), dict(before.drawn)
        samples = Samples.padding(len(ours), seq_len)
        for key, rows in blend(before.weights, before.drawn, self._batch_size).items():
            file = self._open(self._sources[key])
            starts, lengths, positions[key] = advance(
                file, positions[key], len(rows) * seq_len, self._seed
            )
            drawn[key] += len(rows)
            first, last = bisect_left(rows, ours.start), bisect_left(rows, ours.stop)
            if first < last:
                run = _read(file, starts, lengths, first * seq_len, last * seq_len + 1)
                _fill(samples, [row - ours.start for row in rows[first:last]], *run)
        self._read_ahead = Progress(positions, before.weights, drawn)
        return samples, self._read_ahead


def _starting_point(corpus: Corpus, seed: int, state: dict[str, Any] | None) -> Progress:
    saved = Progress.from_json(state) if state else Progress()
    positions = dict(saved.positions)
    for part in corpus.training:
        position = positions.get(part.key) or Position(part.source.name, part.end, seed)
        positions[part.key] = replace(position, name=part.source.name, end=part.end)
    weights = {part.key: part.weight for part in corpus.training}
    # A new blend holds from now on: it does not make up for the past.
    drawn = saved.drawn if weights == saved.weights else dict.fromkeys(weights, 0)
    return Progress(positions, weights, drawn)


def validation_batches(
    corpus: Corpus, seq_len: int, batch_size: int, dp_rank: int, dp: int
) -> Iterator[Samples]:
    """Equally many padded batches for each dp rank: every token but the first is a target once."""
    open_source = lru_cache(2)(Source.open)
    span = batch_size * seq_len
    for step_start in range(0, corpus.validation_tokens - 1, span * dp):
        start = step_start + dp_rank * span
        samples = Samples.padding(batch_size, seq_len)
        tokens: list[Numbers] = []
        documents: list[Numbers] = []
        passed = 0
        for part in corpus.validation:
            first, stop = max(start - passed, 0), min(start + span + 1 - passed, part.tokens)
            passed += part.tokens
            if first < stop:
                run = _read_range(open_source(part.source), part.start + first, part.start + stop)
                tokens.append(run[0])
                documents.append(run[1] + (documents[-1][-1] + 1 if documents else 0))
        if tokens:
            _fill(samples, range(batch_size), np.concatenate(tokens), np.concatenate(documents))
        yield samples


def _read_range(file: TokenFile, start: int, stop: int) -> tuple[Numbers, Numbers]:
    edges = file.starts(np.arange(file.document_at(start), file.document_at(stop - 1) + 2))
    return _read(file, edges[:-1], np.diff(edges), start - edges[0], stop - edges[0])


def _read(
    file: TokenFile, starts: Numbers, lengths: Numbers, first: int, stop: int
) -> tuple[Numbers, Numbers]:
    """Tokens `first` up to `stop` of these spans laid end to end, and each token's span number."""
    ends = np.cumsum(lengths)
    begins = ends - lengths
    low, high = np.maximum(begins, first), np.minimum(ends, stop)
    used = low < high
    counts = (high - low)[used]
    tokens = file.read((starts + low - begins)[used], counts)
    return tokens, np.repeat(np.arange(len(counts)), counts)


def _fill(samples: Samples, rows: Sequence[int], tokens: Numbers, documents: Numbers) -> None:
    """Cut a run of tokens into rows, each of which starts on the last token of the one before."""
    seq_len = samples.tokens.shape[1] - 1
    for row, start in zip(rows, range(0, len(tokens) - 1, seq_len), strict=False):
        size = min(seq_len + 1, len(tokens) - start)
        samples.tokens[row, :size] = tokens[start : start + size]
        samples.documents[row, :size] = documents[start : start + size] - documents[start]
