"""Runs a caller's rows through the engine: packed into samples, and back in the caller's order."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data.chat.packing import best_fit
from data.indexed import Numbers
from data.samples import Samples
from model.objectives.objective import Objective
from model.objectives.rollouts import Sampling
from parallel.engine import Engine
from parallel.setup import Setup

Values = NDArray[np.float32]  # one for each target, with the rows laid end to end
_SHORTEST = 32  # tokens of a sample; below that, a pass gets no quicker


class Rows(NamedTuple):
    tokens: Numbers  # laid end to end
    lengths: Numbers
    fields: dict[str, Values]


def run_rows(
    engine: Engine, rows: Rows, objective: Objective, trains: bool = False, last_only: bool = False
) -> Values:
    """What the objective reports, for each target or for each row's last. All ranks have all."""
    setup, ends = engine.setup, np.cumsum(rows.lengths)
    # The experts' balance loss is one for each sample, so there the layout must not shape them.
    seq_len = setup.seq_len if trains and setup.experts else _sample_length(setup, rows.lengths)
    packed, multiple = best_fit(rows.lengths, seq_len + 1), setup.dp * setup.micro_batch_size
    padding = Samples.padding(math.ceil(len(packed) / multiple) * multiple, seq_len)
    tokens, documents, scored = padding.tokens, padding.documents, padding.documents >= 0
    firsts = np.zeros_like(ends)  # of each row's targets, among those of all samples
    for sample, members in enumerate(packed):
        stop = 0
        for document, row in enumerate(members):
            start, stop = stop, stop + rows.lengths[row]
            tokens[sample, start:stop] = rows.tokens[ends[row] - rows.lengths[row] : ends[row]]
            documents[sample, start:stop] = document
            scored[sample, stop - 1 if last_only else start : stop] = True
            firsts[row] = sample * seq_len + (stop - 2 if last_only else start)
    counts = np.ones_like(ends) if last_only else rows.lengths - 1
    places = np.arange(counts.sum()) + (firsts - (np.cumsum(counts) - counts)).repeat(counts)
    fields = {name: np.zeros((len(tokens), seq_len), np.float32) for name in rows.fields}
    for name, values in fields.items():
        values.flat[places] = rows.fields[name]
    own = Samples(tokens, documents, scored, fields).share(engine.mesh["dp"].rank(), setup.dp)
    engine.activity.restart("compute", "the caller's rows")
    batches = (engine.forward_backward if trains else engine.predict)(own, objective)
    reported: Values = engine.reported(batches).numpy().ravel()[places]
    return reported


def _sample_length(setup: Setup, lengths: Numbers) -> int:
    """Halve seq_len while the rows still fit one micro-batch on each rank."""
    seq_len, samples = setup.seq_len, setup.dp * setup.pp * setup.micro_batch_size
    least = max(lengths.max() - 1, lengths.sum() / samples, _SHORTEST, setup.cp * setup.tp)
    while seq_len % (2 * setup.token_shares) == 0 and seq_len // 2 >= least:
        seq_len //= 2
    return seq_len


def generate(
    engine: Engine,
    prompts: list[list[int]],
    stop_ids: Collection[int],
    max_tokens: int,
    temperature: float,
    seed: int,
) -> list[list[int]]:
    """The replies, each with its stop token. There is no cache: a token takes a whole pass."""
    replies: list[list[int]] = [[] for _ in prompts]
    # Each prompt has its own random numbers, so that no packing changes its reply.
    randoms = [np.random.default_rng([seed, number]) for number in range(len(prompts))]
    unfinished = list(range(len(prompts)))
    while unfinished:
        texts = [[*prompts[number], *replies[number], 0] for number in unfinished]
        draws = np.array([randoms[n].random(dtype=np.float32) for n in unfinished], np.float32)
        rows = Rows(np.concatenate(texts), np.array(list(map(len, texts))), {"draws": draws})
        chosen = run_rows(engine, rows, Sampling(temperature=temperature), last_only=True)
        for number, token in zip(unfinished, chosen.tolist(), strict=True):
            replies[number].append(int(token))
        unfinished = [
            n for n in unfinished if len(replies[n]) < max_tokens and replies[n][-1] not in stop_ids
        ]
    return replies
