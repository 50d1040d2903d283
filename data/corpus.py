"""What a run trains and validates on: checked once, before any rank starts."""

import hashlib
import json
import resource
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import Notify, counted, shown, silent, to_stderr
from conf.moves import released_names
from conf.progress import progress
from conf.schema import DataConfig
from data.choice import Chooser
from data.indexed import TokenFile
from data.parts import (
    Portion,
    check_length,
    first_of,
    held_out_start,
    labels_of,
    refuse_doubles,
    weigh,
)
from data.progress import Progress
from data.reference import REFERENCE_NAME
from data.sources import SourceFinder, parse_entries
from data.tokenizing.tokenizer import Tokenizer

__getattr__ = released_names(__name__)

_MOST_HELD_SOURCES = 4096


@dataclass(frozen=True)
class Corpus:
    training: tuple[Portion, ...]
    validation: tuple[Portion, ...]
    end_id: int | None = None  # a document also ends after this token, wherever it stands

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
    def training_tokens(self) -> int:
        return sum(part.tokens for part in self.training)

    def epochs_in(self, tokens: float) -> dict[str, float]:
        """How often so many more tokens of the blend pass over each source, by its label."""
        weights, sizes = defaultdict[str, float](float), Counter[str]()
        for part in self.training:
            weights[part.label] += part.weight
            sizes[part.label] += part.tokens
        return {label: tokens * weights[label] / size for label, size in sizes.items()}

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
        tokens = counted(self.training_tokens, "training token")
        return f"{', '.join(names)}{more}: {tokens}, {self.validation_tokens:,} for validation"

    def check_resume(self, state: dict[str, Any] | None) -> list[str]:
        """Notices on how this corpus differs from the one that a stream's `state` comes from."""
        if not state:
            return []
        saved = Progress.from_json(state)
        names = {_place(position.name) for position in saved.positions.values()}
        held_out = {part.key for part in self.validation}
        notices, new, leaking = [], [], []
        for part in self.training:
            name, position = part.source.name, saved.positions.get(part.key)
            if position is None and _place(name) in names:
                notices.append(_changed(name))
            elif position is None:
                new.append(name)
            elif position.tokens and position.end > part.end and part.key in held_out:
                leaking.append(name)
        weights = {part.key: part.weight for part in self.training}
        gone = saved.weights.keys() - weights.keys()
        left = [position.name for key, position in saved.positions.items() if key in gone]
        for sources, news in (
            (new, "is a new source, and starts at its beginning"),
            (leaking, "now holds out text that may have been trained on"),
            (left, "has left the blend; its position is kept"),
        ):
            if sources:
                notices.append(f"{first_of(sources)} {news}")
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
    resumed: dict[str, Any] | None = None,
    was_masked: bool = False,
) -> Corpus:
    """Prepare and check the data. The result holds no open file yet, and can be pickled.

    `notify` gets lasting notices. `live` hears of waits as they go on: one rank should listen.
    `resumed` is the state of the stream that the run goes on from, and `was_masked` that run's
    data.mask_documents.
    """
    entries = parse_entries(config.sources, "data.sources")
    validation_entries = parse_entries(config.validation, "data.validation")
    tokenizer = tokenizer.with_bos(config.add_bos)
    finder = SourceFinder(config, tokenizer, vocab_size, notify, live)
    saved = Progress.from_json(resumed) if resumed else Progress()
    chooser = Chooser(finder, saved, notify, live)
    names = [name for name, _ in validation_entries]
    validation = [
        Portion(source, 0, source.contents.tokens, label=label)
        for name, label in zip(names, labels_of(names), strict=True)
        for source in chooser.validation(name)
    ]
    given = bool(validation)
    training: list[Portion] = []
    if need_training or not given:
        groups = [chooser.training(name) for name, _ in entries] or [[finder.reference()]]
        refuse_doubles([source for group in groups for source in group])
        labels = labels_of([name for name, _ in entries]) or ["reference"]
        fraction = 0.0 if given else config.validation_fraction
        with progress("choosing the text to hold out", notify=live):
            heads = [
                [
                    Portion(source, 0, held_out_start(source, fraction), label=label)
                    for source in group
                ]
                for group, label in zip(groups, labels, strict=True)
            ]
        for head in (head for group in heads for head in group):
            if head.end < head.source.contents.tokens:
                validation.append(replace(head, start=head.end, end=head.source.contents.tokens))
        if need_training:
            weights = [weight for _, weight in entries] or [None]
            training = weigh(heads, weights)
            for group, weight in zip(heads, weights, strict=True):
                if weight != 0:
                    check_length(group, seq_len, notify)
    end_id = None
    if config.mask_documents and was_masked and saved.positions and not saved.cut_at_ends:
        notify("data.mask_documents follows the index alone, as it did when this run began")
    elif config.mask_documents:
        end_id = _end_id([*training, *validation], tokenizer, notify)
    corpus = Corpus(tuple(training), tuple(validation), end_id)
    if need_validation:
        _check_validation(corpus, notify)
    return corpus


def _end_id(parts: list[Portion], tokenizer: Tokenizer, notify: Notify) -> int | None:
    if any(tokenizer.eod_id in part.source.start_ids for part in parts):
        # A cut after it would part each document from its own start.
        notify("data.mask_documents follows the index alone: the end token also starts documents")
        return None
    if all(part.source.contents.largest_id < tokenizer.vocab_size for part in parts):
        return tokenizer.eod_id
    notify("data.mask_documents follows the index alone: set data.tokenizer to cut at end tokens")
    return None


def _check_validation(corpus: Corpus, notify: Notify) -> None:
    if corpus.validation_tokens < 2:
        raise UserError(
            f"there is nothing to validate on ({counted(corpus.validation_tokens, 'token')})\n"
            "Raise data.validation_fraction, give data.validation, or set train.eval_every=0."
        )
    ends = {part.key: part.end for part in corpus.training}
    if seen := [p.source.name for p in corpus.validation if p.start < ends.get(p.key, 0)]:
        notify(f"{first_of(seen)} is also trained on, so it is not held out")
