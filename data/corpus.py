"""What a run trains and validates on: checked once, before any rank starts."""

import hashlib
import json
import math
import resource
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from conf.schema import DataConfig
from data.chat.packing import fitting_length, plan_packing, report_packing
from data.indexed import TokenFile
from data.migrations import rules_of_run
from data.positions import DataState, Position
from data.reading.files import parse_entries
from data.reference import REFERENCE_NAME
from data.sources import Source, SourceFinder
from data.splits import NOTHING, Split, held_out_end, held_out_evenly
from data.tokenizing.tokenizer import Tokenizer
from support.errors import UserError
from support.log import log
from support.progress import progress
from support.text import counted, shown

_MOST_HELD_SOURCES = 4096  # that are kept open; see `TokenFile.hold`


@dataclass(frozen=True)
class Corpus:
    training: tuple[Split, ...]
    validation: tuple[Split, ...]
    end_id: int | None = None  # a document also ends after this token, wherever it stands
    seq_len: int = field(default=0, compare=False)  # that it was packed and checked for

    @cached_property
    def files(self) -> dict[str, TokenFile]:
        """This process's open token files, by key.

        Training and validation share them, so both keep reading a file that is replaced.
        """
        files = {split.key: split.source.open() for split in (*self.validation, *self.training)}
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        for file in list(files.values())[: min(descriptors // 8, _MOST_HELD_SOURCES)]:
            file.hold()
        return files

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "files"}

    @property
    def has_conversations(self) -> bool:
        return any(split.packing for split in (*self.training, *self.validation))

    @property
    def validation_tokens(self) -> int:
        return sum(split.tokens for split in self.validation)

    @property
    def training_tokens(self) -> int:
        return sum(split.tokens for split in self.training)

    @property
    def scored_share(self) -> float:
        """The share of the training rows' tokens that carry a loss."""
        return 1 - sum(
            split.weight * (1 - split.packing.trained_tokens / split.tokens)
            for split in self.training
            if split.packing and split.tokens
        )

    def tokens_read(self, state: dict[str, Any] | None) -> int:
        """What a stream's `state` has read of these sources, as opposed to earlier ones."""
        positions = DataState.from_json(state).positions
        return sum(positions[split.key].tokens for split in self.training if split.key in positions)

    def epochs_in(self, tokens: float) -> dict[str, float]:
        """How many epochs of each source, by label, this many tokens of the blend amount to."""
        weights, sizes = defaultdict[str, float](float), Counter[str]()
        for split in self.training:
            weights[split.label] += split.weight
            sizes[split.label] += split.tokens
        return {label: tokens * weights[label] / size for label, size in sizes.items()}

    @property
    def fingerprint(self) -> str:
        facts = [
            [(split.key, split.ranges.digest(), split.weight) for split in splits]
            for splits in (self.training, self.validation)
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

    def describe(self) -> str:
        splits = self.training or self.validation
        names = [
            shown(split.source.name) + (f" ({split.weight:.0%})" if 0 < split.weight < 1 else "")
            for split in splits[:3]
        ]
        more = f" and {len(splits) - 3} more" if len(splits) > 3 else ""
        held_out = sum(split.own_tokens for split in self.validation)
        if not self.training:
            return f"{', '.join(names)}{more}: {counted(held_out, 'token')}"
        tokens = counted(sum(split.own_tokens for split in self.training), "training token")
        return f"{', '.join(names)}{more}: {tokens}, {held_out:,} for validation"

    def check_resume(self, state: dict[str, Any] | None) -> list[str]:
        """Notices on how this corpus differs from the one that a stream's `state` comes from."""
        return _resume_notices(self, DataState.from_json(state)) if state else []


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    seq_len: int,
    need_validation: bool,
    need_training: bool = True,
    resumed: dict[str, Any] | None = None,
    was_masked: bool = False,
    chat_lengths: tuple[int, int] | None = None,
    text_length: Callable[[int], int] | None = None,
    pairs: bool = False,
) -> Corpus:
    """Prepare and check the data. The result holds no open file yet, and can be pickled.

    `resumed` is the state of the stream that the run goes on from, and `was_masked` that run's
    data.mask_documents. With `chat_lengths`, conversations choose the seq_len, within these bounds.
    If only plain text is trained on, `text_length` gives it from the number of training tokens.
    """
    entries = parse_entries(config.sources, "data.sources")
    validation_names = [name for name, _ in parse_entries(config.validation, "data.validation")]
    tokenizer = tokenizer.with_bos(config.add_bos)
    saved = DataState.from_json(resumed)
    rules = rules_of_run(saved, was_masked)
    finder = SourceFinder(config, tokenizer, vocab_size, saved, rules, pairs)
    validation = [
        Split.without(source, label, NOTHING)
        for name, label in zip(validation_names, _labels(validation_names), strict=True)
        for source in finder.validation(name)
    ]
    labels = _labels([name for name, _ in entries]) or ["reference"]
    weights = [weight for _, weight in entries] or [None]
    groups: list[list[Split]] = []  # the training splits of each entry
    if need_training or not validation:
        found = [finder.training(name) for name, _ in entries] or [[finder.reference()]]
        sources = [source for shards in found for source in shards]
        _refuse_doubles(sources)
        fraction = 0.0 if validation else config.validation_fraction
        with progress("choosing what to hold out"):
            if not fraction:
                held_out = [NOTHING] * len(sources)
            elif rules.holds_out_evenly:
                held_out = held_out_evenly(sources, fraction, finder.conversation_hashes)
            else:
                held_out = [held_out_end(source, fraction) for source in sources]
        held = dict(zip(sources, held_out, strict=True))
        for shards, label in zip(found, labels, strict=True):
            groups.append([Split.without(source, label, held[source]) for source in shards])
            validation += [Split.of(s, label, held[s]) for s in shards if held[s]]
    used = [split for group in groups for split in group] or validation
    if chat_lengths and any(split.source.chat for split in used):
        # A resumed run must see the same rows.
        before = [
            saved.positions[split.key].seq_len for split in used if split.key in saved.positions
        ]
        chats = {
            split.key: split.source.open() for split in (*used, *validation) if split.source.chat
        }
        seq_len = max(before, default=0) or fitting_length(
            list(chats.values()), *chat_lengths, pairs
        )
    elif text_length:
        parts = zip(groups, weights, strict=False) if entries else ()
        seq_len = text_length(sum(s.tokens for group, share in parts if share != 0 for s in group))
    training: list[Split] = []
    if need_training:
        groups = [[_packed(split, seq_len) for split in group] for group in groups]
        trained = [group for group, weight in zip(groups, weights, strict=True) if weight != 0]
        _report_packing([split for group in trained for split in group], True)
        training = _weighted(groups, weights)
        for group in trained:
            _check_length(group, seq_len)
    validation = [_packed(split, seq_len) for split in validation]
    corpus = Corpus(tuple(training), tuple(validation), seq_len=seq_len)
    is_new = bool(training) and not saved.positions
    if (
        is_new
        and config.add_bos != "auto"
        and not pairs
        and all(s.packing for s in (*training, *validation))
    ):
        raise UserError(
            "data.add_bos has no effect: conversations start as their template says\n"
            "Set data.add_bos=auto, its default."
        )
    cuts_at_ends = rules.masks_at_end_tokens if config.mask_documents else corpus.has_conversations
    if cuts_at_ends:
        corpus = replace(corpus, end_id=_end_id([*training, *validation], tokenizer))
    if need_validation:
        _report_packing(validation, False)
        _check_validation(corpus, config)
    return corpus


def _labels(entries: list[str]) -> list[str]:
    """Each entry's last path component, or the whole paths if those are not unique."""
    names = [PurePath(entry).name or entry for entry in entries]
    return names if len(set(names)) == len(names) else entries


def _refuse_doubles(sources: list[Source]) -> None:
    seen: dict[str, Source] = {}
    for source in sources:
        first = seen.setdefault(source.contents.fingerprint, source)
        if first is not source:
            raise UserError(
                f"data.sources has the same content twice: {shown(first.name)} and "
                f"{shown(source.name)}\nList it once, with a larger weight if you want more of it."
            )


def _packed(split: Split, seq_len: int) -> Split:
    if not split.source.chat:
        return split
    with progress(f"packing {shown(split.source.name)}", len(split.ranges)) as meter:
        packing = plan_packing(
            split.source.open(), split.ranges, seq_len, meter.advance, split.source.pairs
        )
    return replace(split, packing=packing)


def _report_packing(splits: list[Split], training: bool) -> None:
    for label in dict.fromkeys(split.label for split in splits if split.packing):
        packings = [split.packing for split in splits if split.packing and split.label == label]
        report_packing(label, packings, training)


def _weighted(groups: list[list[Split]], given: list[float | None]) -> list[Split]:
    """With no weight given, sources count by size; beside weighted ones, a bare path counts 1."""
    by_size = all(weight is None for weight in given)
    sizes = [max(1, sum(split.tokens for split in group)) for group in groups]
    weights = sizes if by_size else [1 if weight is None else weight for weight in given]
    total = math.fsum(weights)
    if not total:
        raise UserError("every weight in data.sources is 0\nGive a source a weight above 0.")
    return [
        replace(split, weight=weight / total * (split.tokens / size))
        for group, weight, size in zip(groups, weights, sizes, strict=True)
        for split in group
        if weight and split.tokens
    ]


def _check_length(group: list[Split], seq_len: int) -> None:
    if all(split.packing for split in group):  # a row may be partly empty
        return
    tokens, names = sum(split.tokens for split in group), [split.source.name for split in group]
    if tokens <= seq_len:
        raise UserError(
            f"train.seq_len={seq_len} is longer than the data: a sample needs {seq_len + 1:,} "
            f"tokens, and {_first_of(names)} has {tokens:,} to train on\n"
            "Lower train.seq_len, or give more text (a folder or glob is one source)."
        )
    if short := [
        split.source.name for split in group if split.tokens <= seq_len and not split.packing
    ]:
        log.info(f"{_first_of(short)} is shorter than a sample, so it repeats within one")


def _end_id(splits: list[Split], tokenizer: Tokenizer) -> int | None:
    if any(tokenizer.eod_id in split.source.start_ids for split in splits):
        return None  # cutting after the end token would part each document from its start token
    if all(split.source.contents.largest_id < tokenizer.vocab_size for split in splits):
        return tokenizer.eod_id
    log.info("data.mask_documents follows the index alone: set data.tokenizer to cut at end tokens")
    return None


def _check_validation(corpus: Corpus, config: DataConfig) -> None:
    if corpus.validation_tokens < 2:
        more = "Raise data.validation_fraction"
        if longest := max((p.packing.enough for p in corpus.validation if p.packing), default=0):
            more = f"Set train.seq_len={longest}, which fits the conversations"
        elif config.validation_fraction and corpus.has_conversations:
            more = "Add a second conversation"
        raise UserError(
            f"there is nothing to validate on ({counted(corpus.validation_tokens, 'token')})\n"
            f"{more}, give data.validation, or set train.eval_every=0."
        )
    trained = {split.key for split in corpus.training} if config.validation else set()
    if seen := [split.source.name for split in corpus.validation if split.key in trained]:
        log.info(f"{_first_of(seen)} is also trained on, so it is not held out")


def _resume_notices(corpus: Corpus, saved: DataState) -> list[str]:
    by_path = {_absolute(position.name): position for position in saved.positions.values()}
    validated = {split.key for split in corpus.validation}
    notices, new, leaking, repacked = [], [], [], []
    for split in corpus.training:
        name, position = split.source.name, saved.positions.get(split.key)
        if position is None:
            if _absolute(name) not in by_path:
                new.append(name)
            elif name == REFERENCE_NAME:  # it comes with Python, so users cannot put it back
                notices.append(
                    f"{name} has changed since the checkpoint, and starts at its beginning"
                )
            else:
                raise _changed(split.source, by_path[_absolute(name)])
            continue
        # Only a shorter held-out end is sure to lie within the old one.
        is_end = split.ranges.stops[0] == len(split.ranges)
        moved = position.end > split.length if is_end else position.end != split.length
        if moved and position.tokens and split.key in validated:
            leaking.append(name)
        packed_as = (split.packing.seq_len, split.length) if split.packing else None
        if position.slot and packed_as not in (None, (position.seq_len, position.end)):
            repacked.append(name)
    weights = {split.key: split.weight for split in corpus.training}
    gone = saved.weights.keys() - weights.keys()
    left = [position.name for key, position in saved.positions.items() if key in gone]
    for sources, news in (
        (new, "is a new source, and starts at its beginning"),
        (leaking, "now holds out text that may have been trained on"),
        (repacked, "is packed anew, so this epoch may repeat or miss some of its conversations"),
        (left, "has left the blend; its position is kept"),
    ):
        if sources:
            notices.append(f"{_first_of(sources)} {news}")
    if weights.keys() == saved.weights.keys() and weights != saved.weights:
        notices.append("The blend's weights changed; each source goes on from its position")
    return notices


def _absolute(name: str) -> str:
    return name if name == REFERENCE_NAME else str(Path(name).expanduser().absolute())


def _changed(source: Source, position: Position) -> UserError:
    """Why the same path gives other tokens than when the checkpoint was saved."""
    name = shown(source.name)
    anew = "To train on it from its beginning, give it another name (a link will do)."
    if position.template and source.template and position.template != source.template:
        return UserError(
            f"the chat template has changed since the checkpoint, so {name} gives other tokens\n"
            f"Set data.chat_template, and restore its file, as they were. {anew}"
        )
    if position.text_key and source.text_key and position.text_key != source.text_key:
        return UserError(
            f"data.text_key has changed since the checkpoint, so {name} gives other tokens\n"
            f"Set data.text_key={shown(position.text_key)}. {anew}"
        )
    or_template = ", or the chat template," if source.template and not position.template else ""
    return UserError(
        f"the content of {name}{or_template} has changed since the checkpoint, so its position is "
        f"void\nRestore it. {anew}"
    )


def _first_of(names: list[str]) -> str:
    """The first name and a count of the others, so that one notice covers all shards."""
    return shown(names[0]) + (f" (and {len(names) - 1:,} more)" if len(names) > 1 else "")
