"""What a run trains and validates on: checked once, before any rank starts."""

import hashlib
import json
import math
import resource
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import Notify, counted, shown, silent, to_stderr
from conf.schema import DataConfig
from data.indexed import TokenFile
from data.progress import Progress
from data.reference import REFERENCE_NAME
from data.sources import Source, SourceFinder, parse_entries
from data.tokenizing.tokenizer import Tokenizer

_LONG_VALIDATION_TOKENS = 10**8
_MOST_HELD_SOURCES = 4096


@dataclass(frozen=True)
class Part:
    """The tokens of a source from `start` up to `end`."""

    source: Source
    start: int
    end: int
    weight: float = 0.0  # its share of the training samples

    @property
    def tokens(self) -> int:
        return self.end - self.start

    @property
    def key(self) -> str:
        """Content and not path tells sources apart, so they may move."""
        return self.source.contents.fingerprint


@dataclass(frozen=True)
class Corpus:
    training: tuple[Part, ...]
    validation: tuple[Part, ...]

    @cached_property
    def files(self) -> dict[str, TokenFile]:
        """This process's readers, by key. Validation shares them, so both outlive a replacement."""
        files = {part.key: part.source.open() for part in (*self.validation, *self.training)}
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        for file in list(files.values())[: min(descriptors // 8, _MOST_HELD_SOURCES)]:
            file.hold()
        return files

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "files"}

    @property
    def validation_tokens(self) -> int:
        return sum(part.tokens for part in self.validation)

    @property
    def fingerprint(self) -> str:
        facts = [
            [(part.key, part.start, part.end, part.weight) for part in parts]
            for parts in (self.training, self.validation)
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def describe(self) -> str:
        parts = self.training or self.validation
        names = [
            shown(part.source.name) + (f" ({part.weight:.0%})" if 0 < part.weight < 1 else "")
            for part in parts[:3]
        ]
        more = f" and {len(parts) - 3} more" if len(parts) > 3 else ""
        if not self.training:
            return f"{', '.join(names)}{more}: {counted(self.validation_tokens, 'token')}"
        tokens = counted(sum(part.tokens for part in self.training), "training token")
        return f"{', '.join(names)}{more}: {tokens}, {self.validation_tokens:,} for validation"

    def check_resume(self, state: dict[str, Any] | None) -> list[str]:
        """Notices on how this corpus differs from the one that a stream's `state` comes from."""
        if not state:
            return []
        saved = Progress.from_json(state)
        names = {_place(position.name) for position in saved.positions.values()}
        held_out = {part.key for part in self.validation}
        notices = []
        for part in self.training:
            name, position = shown(part.source.name), saved.positions.get(part.key)
            if position is None and _place(part.source.name) in names:
                notices.append(_changed(part.source.name))
            elif position is None:
                notices.append(f"{name} is a new source, and starts at its beginning")
            elif position.tokens and position.end > part.end and part.key in held_out:
                notices.append(f"{name} now holds out text that may have been trained on")
        weights = {part.key: part.weight for part in self.training}
        for key, position in saved.positions.items():
            if key in saved.weights and key not in weights:
                notices.append(f"{shown(position.name)} has left the blend; its position is kept")
        if weights.keys() == saved.weights.keys() and weights != saved.weights:
            notices.append("The blend's weights changed; each source goes on from its position")
        return notices


def _place(name: str) -> str:
    return name if name == REFERENCE_NAME else str(Path(name).expanduser().absolute())


def _changed(name: str) -> str:
    if name == REFERENCE_NAME:  # it comes with the interpreter, so users cannot put it back
        return f"{name} has changed since the checkpoint, and starts at its beginning"
    raise UserError(
        f"the content of {shown(name)} has changed since the checkpoint, so its position is void\n"
        "Restore it, or rename it (a link will do) to train on it as a new source."
    )


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    seq_len: int,
    need_validation: bool,
    need_training: bool = True,
    notify: Notify = silent,
    live: Notify = to_stderr,
) -> Corpus:
    """Prepare and check the data. The result holds no open file yet, and can be pickled.

    `notify` gets lasting notices. `live` hears of waits as they go on: one rank should listen.
    """
    entries = parse_entries(config.sources, "data.sources")
    validation_entries = parse_entries(config.validation, "data.validation")
    finder = SourceFinder(config, tokenizer, vocab_size, notify, live)
    given = [source for name, _ in validation_entries for source in finder.find(name)]
    validation = [Part(source, 0, source.contents.tokens) for source in given]
    training: list[Part] = []
    if need_training or not given:
        groups = [finder.find(name) for name, _ in entries] or [[finder.reference()]]
        _refuse_doubles([source for group in groups for source in group])
        fraction = 0.0 if given else config.validation_fraction
        heads = [[Part(s, 0, _held_out_start(s, fraction)) for s in group] for group in groups]
        for head in (head for group in heads for head in group):
            if head.end < head.source.contents.tokens:
                validation.append(Part(head.source, head.end, head.source.contents.tokens))
        if need_training:
            training = _weigh(heads, [weight for _, weight in entries] or [None])
    corpus = Corpus(tuple(training), tuple(validation))
    _check_training(corpus, seq_len)
    if need_validation:
        _check_validation(corpus, notify)
    return corpus


def _refuse_doubles(sources: list[Source]) -> None:
    seen: dict[str, Source] = {}
    for source in sources:
        first = seen.setdefault(source.contents.fingerprint, source)
        if first is not source:
            raise UserError(
                f"data.sources has the same content twice: {shown(first.name)} and "
                f"{shown(source.name)}\nList it once, with a larger weight if you want more of it."
            )


def _held_out_start(source: Source, fraction: float) -> int:
    """The source's end is held out: whole documents, unless that would miss the share by half."""
    total = source.contents.tokens
    wanted = round(total * fraction)
    if not wanted:
        return total
    cut = total - wanted
    around = source.open().edges(cut, cut + 1).tolist()
    nearest: int = min(around, key=lambda start: abs(start - cut))
    return nearest if abs(nearest - cut) <= min(wanted, cut) / 2 else cut


def _weigh(groups: list[list[Part]], given: list[float | None]) -> list[Part]:
    """With no weight given, sources count by size; beside weighted ones, a bare path counts 1."""
    by_size = all(weight is None for weight in given)
    sizes = [max(1, sum(part.tokens for part in group)) for group in groups]
    weights = sizes if by_size else [1 if weight is None else weight for weight in given]
    total = math.fsum(weights)
    if not total:
        raise UserError("every weight in data.sources is 0\nGive a source a weight above 0.")
    return [
        Part(part.source, 0, part.end, weight / total * (part.tokens / size))
        for group, weight, size in zip(groups, weights, sizes, strict=True)
        for part in group
        if weight
    ]


def _check_training(corpus: Corpus, seq_len: int) -> None:
    for part in corpus.training:
        if part.tokens <= seq_len:
            raise UserError(
                f"train.seq_len={seq_len} is longer than the data: a sample needs {seq_len + 1:,} "
                f"tokens, and {shown(part.source.name)} has {part.tokens:,} to train on\n"
                "Lower train.seq_len, or give more text (a folder or glob is one source)."
            )


def _check_validation(corpus: Corpus, notify: Notify) -> None:
    if corpus.validation_tokens < 2:
        raise UserError(
            f"there is nothing to validate on ({counted(corpus.validation_tokens, 'token')})\n"
            "Raise data.validation_fraction, give data.validation, or set train.eval_every=0."
        )
    if corpus.validation_tokens > _LONG_VALIDATION_TOKENS:
        notify(
            f"Each validation reads {corpus.validation_tokens:,} tokens. "
            "Lower data.validation_fraction or give a smaller data.validation to make it quicker."
        )
    ends = {part.key: part.end for part in corpus.training}
    for part in corpus.validation:
        if part.start < ends.get(part.key, 0):
            notify(f"{shown(part.source.name)} is also trained on, so it is not held out")
