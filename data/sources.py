"""Turns the entries of data.sources and data.validation into checked token files."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from conf.schema import DataConfig
from data.cache import Cache, Preparation, Readers
from data.chat.masks import ChatEncoder
from data.chat.records import ChatRecord, holds_conversations
from data.chat.template import SETTING, ChatTemplate
from data.indexed import Contents, Numbers, Stamp, TokenFile, pair
from data.migrations import Rules, is_from_first_release
from data.positions import DataState
from data.prepare import Record, read_record
from data.reading.files import RECORD_SUFFIX, text_files, token_prefixes
from data.reading.records import holds_text
from data.reference import REFERENCE_NAME, reference_paragraphs
from data.tokenizing.tokenizer import Tokenizer
from support.errors import UserError
from support.log import held_back, log
from support.progress import progress
from support.text import counted, shell_line, shown, some


@dataclass(frozen=True)
class Source:
    name: str  # as the user wrote it
    prefix: Path
    contents: Contents
    stamps: tuple[Stamp, ...] = field(default=(), compare=False)  # taken before the content check
    start_ids: tuple[int, ...] = ()  # before each document, as far as its record says
    chat: bool = False  # its documents are conversations
    files: int = 1  # how many its text came from
    template: str = ""  # the fingerprint of its chat template
    text_key: str = field(default="", compare=False)  # empty if it came as tokens
    pairs: bool = False  # each conversation is a chosen one and then a rejected one
    plain_pairs: bool = field(default=False, compare=False)  # none of them had the chat template

    def open(self) -> TokenFile:
        return TokenFile(self.prefix, self.contents, self.stamps)


def data_files(names: list[str], key: str, validating: bool = False) -> list[Path]:
    """The files of text or conversations that these paths stand for. `key` is data.text_key."""

    def holds_data(sheet: Path) -> bool:
        return holds_text(sheet, key) or holds_conversations([sheet], key)

    return text_files(names, validating, holds_data)


class SourceFinder:
    """Chooses, prepares and checks the files of each entry, for one run.

    An entry of text is one source, however many files it has; each .bin and .idx is one too.
    Call `validation` before `training`, so that its files can be left out of training.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        vocab_size: int,
        resumed: DataState,
        rules: Rules,
        pairs: bool = False,
    ) -> None:
        self._config, self._tokenizer, self._vocab_size = config, tokenizer, vocab_size
        self._resumed, self._rules, self._pairs = resumed, rules, pairs
        self._cache = Cache(config.cache_dir)
        self._validated: list[list[Path]] = []  # each entry's files, with links followed
        self._said_no_tokenizer = False
        self._otherwise: dict[str, list[str]] = {}  # shards that were prepared otherwise, by how

    def reference(self) -> Source:
        paragraphs = reference_paragraphs()
        documents = ([paragraph] for paragraph in paragraphs)
        work = self._cache.for_documents(REFERENCE_NAME, documents, paragraphs, self._tokenizer)
        return self._check(REFERENCE_NAME, self._cache.prepared(work))

    def validation(self, name: str) -> list[Source]:
        if bins := self._bins(name):
            files = self._rules.of_split(name, bins, True)
            sources = self._shards(name, [file.with_suffix("") for file in files])
        else:
            files, sources = self._validation_text(name)
        self._validated.append([file.resolve() for file in files])
        return sources

    def training(self, name: str) -> list[Source]:
        if not (bins := self._bins(name)):
            if source := self._text_as_begun(name):
                return [source]
            files = self._held_apart(name, self._files(name))
            return [self._text(name, files, Readers())]
        chosen = set(self._held_apart(name, self._rules.of_split(name, bins, False)))
        if others := [file for file in bins if file not in chosen and self._was_drawn_from(file)]:
            self._tell_of_kept(name, others)
        chosen.update(others)
        return self._shards(name, [file.with_suffix("") for file in bins if file in chosen])

    def conversation_hashes(self, source: Source) -> Numbers:
        return self._cache.document_hashes(source.prefix)

    # Choosing files

    def _bins(self, name: str) -> list[Path]:
        with progress(f"listing {shown(name)}"):
            return [pair(prefix)[0] for prefix in token_prefixes(name)]

    def _files(self, name: str, validating: bool = False) -> list[Path]:
        with progress(f"listing {shown(name)}"):
            return data_files([name], self._config.text_key, validating)

    def _not_validated(self, files: list[Path]) -> list[Path]:
        validated = {file for entry in self._validated for file in entry}
        return [file for file in files if not validated or file.resolve() not in validated]

    def _held_apart(self, name: str, files: list[Path]) -> list[Path]:
        """Those `files` that data.validation does not read."""
        kept = self._not_validated(files)
        listed = some([file.name for file in sorted(set(files) - set(kept))], 4)
        if kept:
            if left_out := len(files) - len(kept):
                count = counted(left_out, "file")
                log.info(f"{shown(name)}: held out {count} of data.validation: {listed}")
            return kept
        is_folder = Path(name).expanduser().is_dir()
        on_purpose = not is_folder and [file.resolve() for file in files] in self._validated
        if not (on_purpose or self._resumed.positions):
            raise UserError(
                f"data.validation reads all that {shown(name)} trains on: {listed}\n"
                "Give it other files, or remove it to hold out data.validation_fraction."
            )
        return files

    def _validation_text(self, name: str) -> tuple[list[Path], list[Source]]:
        for files in self._rules.earlier_files(name, True):
            with suppress(UserError):  # then the run did not begin with it
                return files, [self._text(name, files, self._rules.earlier_readers)]
        files = self._files(name, validating=True)
        return files, [self._text(name, files, Readers())]

    def _text_as_begun(self, name: str) -> Source | None:
        """The entry with the files and readers that the resumed run began with, if any match."""
        if not self._resumed.positions:
            return None
        listings, now = self._rules.earlier_files(name, False), []
        with suppress(UserError), held_back():
            listings.append(now := self._files(name))
        choices = [
            each for files in listings for each in (self._not_validated(files), files) if each
        ]
        all_readers = dict.fromkeys([self._rules.earlier_readers, Readers()])
        # First look through the cache, which costs no tokenizing.
        for cached, files, readers in product(
            (True, False), dict.fromkeys(map(tuple, choices)), all_readers
        ):
            with suppress(UserError):  # if it cannot be prepared, no run began on it
                work = self._preparation(name, list(files), readers)
                if cached and not self._cache.has(work):
                    continue
                contents = self._cache.contents(self._cache.prepared(work))
                if contents.fingerprint in self._resumed.positions:
                    if differing := set(files) ^ set(self._not_validated(now) or now):
                        self._tell_of_kept(name, sorted(differing))
                    return self._text(name, list(files), readers)
        return None

    def _was_drawn_from(self, file: Path) -> bool:
        with suppress(UserError):
            if drawn := self._resumed.weights:
                return self._cache.contents(file.with_suffix("").absolute()).fingerprint in drawn
        return False

    def _tell_of_kept(self, name: str, differing: list[Path]) -> None:
        listed = some([file.name for file in differing], 4)
        log.info(f"{shown(name)} keeps this run's files; a new run would differ in: {listed}")

    # Preparing and checking

    @cached_property
    def _encoder(self) -> ChatEncoder:
        """The chat template is loaded only if a source needs it."""
        return ChatEncoder(ChatTemplate(self._tokenizer, self._config.chat_template))

    def _preparation(self, name: str, files: list[Path], readers: Readers) -> Preparation:
        if self._pairs:
            return self._cache.for_pairs(name, files, self._encoder)
        if holds_conversations(files, key := self._config.text_key):
            return self._cache.for_conversations(name, files, key, readers, self._encoder)
        return self._cache.for_text(name, files, key, readers, self._tokenizer)

    def _text(self, name: str, files: list[Path], readers: Readers) -> Source:
        prefix = self._cache.prepared(self._preparation(name, files, readers))
        if (record := read_record(prefix)) and (record.empty_documents or record.unknown_tokens):
            log.info(f"{shown(name)}: {record.describe()}")
        source = self._check(os.path.normpath(name), prefix)
        return replace(source, files=len(files), text_key=self._config.text_key)

    def _shards(self, name: str, prefixes: list[Path]) -> list[Source]:
        shards = []
        with progress(f"checking the shards of {shown(name)}", len(prefixes)) as meter:
            for prefix in prefixes:
                shards.append(self._check(str(prefix), prefix.absolute()))
                meter.advance()
        empty = [shard.name for shard in shards if not shard.contents.tokens]
        if len(empty) == len(shards):
            raise UserError(f"{shown(name)} holds no tokens\nCopy or prepare it again.")
        first = next(shard for shard in shards if shard.contents.tokens)
        if not read_record(first.prefix):
            self._check_foreign_start(first)
        for way, names in self._otherwise.items():
            log.info(f"Used as it is, though prepared {way}: {some(names, 3)}")
        self._otherwise.clear()
        if empty:
            log.info(
                f"{shown(name)}: left out {counted(len(empty), 'empty shard')}: {some(empty, 4)}"
            )
        return [shard for shard in shards if shard.contents.tokens]

    def _check(self, name: str, prefix: Path) -> Source:
        stamps: tuple[Stamp, ...] = ()
        with suppress(OSError):  # the cache reports a missing file below
            stamps = tuple(map(Stamp.of, pair(prefix)))
        source = Source(name, prefix, self._cache.contents(prefix), stamps)
        if record := read_record(prefix):
            self._check_record(source, record)
            template = record.chat.template_fingerprint if record.chat else ""
            remarks = record.chat.remarks if record.chat else {}
            source = replace(
                source,
                start_ids=tuple(record.start_ids),
                chat=bool(record.chat),
                files=record.files or 1,
                template=template,
                pairs=bool(record.pairs),
                plain_pairs=remarks.get("plain_pair", -1) >= record.documents,
            )
        if source.pairs != self._pairs:
            raise UserError(
                f"{shown(name)} holds {'' if source.pairs else 'no '}preference pairs\n"
                "objective.kind=dpo and reward take only pairs, and lm and distill take none."
            )
        largest = source.contents.largest_id
        if largest >= self._vocab_size:
            raise UserError(
                f"{shown(name)} has token id {largest}, beyond the model's vocabulary of "
                f"{self._vocab_size}\nSet data.tokenizer to the tokenizer that made it, "
                f"or model.vocab_size to {largest + 1} or more."
            )
        if largest >= self._tokenizer.vocab_size:
            self._check_foreign_ids(source)
        return source

    def _check_record(self, source: Source, record: Record) -> None:
        if record.fingerprint != source.contents.fingerprint:
            raise UserError(
                f"{shown(source.prefix)}.bin or .idx has changed since it was prepared\n"
                "Delete both and prepare them anew. If another tool was meant to replace them, "
                f"delete only {shown(source.prefix.name)}{RECORD_SUFFIX}."
            )
        ours, made_by = self._tokenizer, record.tokenizer_fingerprint
        same = made_by == ours.fingerprint
        if not same and not is_from_first_release(record, ours):
            setting = shell_line([f"data.tokenizer={record.tokenizer}"])
            raise UserError(
                f"{shown(source.name)} was prepared with the tokenizer {shown(record.tokenizer)}, "
                f"which differs from this run's, {shown(ours.name)}\n"
                f"Prepare the data again, or set {setting}"
            )
        if not same:
            self._note("without the tokens that only the tokenizer's settings list", source)
        # A tokenizer that is known by its fingerprint alone has nothing finer to compare.
        elif record.tokenizer_identity not in ("", ours.identity) and ours.identity != made_by:
            self._note("with other settings of the tokenizer", source)
        if record.chat:
            self._check_template(source.name, record.chat)
            for notice in record.notices():
                log.info(f"{shown(source.name)} has {notice}")
        else:
            self._check_start(source, tuple(record.start_ids))

    def _check_template(self, name: str, record: ChatRecord) -> None:
        """Check that a source was prepared with this run's template, which an export will carry."""
        lacks_file = record.template and not self._config.chat_template
        try:
            if record.template_fingerprint == self._encoder.template.fingerprint:
                return
        except UserError:
            if not lacks_file:
                raise
        if record.template:
            way_out = f"set {shell_line([f'{SETTING}={record.template}'])}, as it was then"
        else:
            way_out = f"use the tokenizer that it was prepared with, and no {SETTING}"
        raise UserError(
            f"{shown(name)} was prepared with another chat template than this run's\n"
            f"Prepare it again, or {way_out}."
        )

    def _check_foreign_start(self, source: Source) -> None:
        """Other tools' files have no record, so infer the start token from their first token."""
        wanted, bos = self._tokenizer.start_ids, self._tokenizer.named_ids.get("bos_token")
        if wanted or bos not in (None, self._tokenizer.eod_id):
            first = int(source.open().read(np.array([0]), np.array([1]))[0])
            found = wanted if first in wanted[:1] else (first,) if first == bos else ()
            self._check_start(source, found)

    def _check_start(self, source: Source, found: tuple[int, ...]) -> None:
        if found != (wanted := self._tokenizer.start_ids):
            way = "without the" if not found else "with another" if wanted else "with a"
            self._note(f"{way} start token (see data.add_bos)", source)

    def _note(self, way: str, source: Source) -> None:
        self._otherwise.setdefault(way, []).append(source.name)

    def _check_foreign_ids(self, source: Source) -> None:
        """Other tools' files name no tokenizer, but ids that ours lacks show that it is another."""
        if self._config.tokenizer or self._tokenizer.name != "bytes":
            raise UserError(
                f"{shown(source.name)} has token id {source.contents.largest_id}, so the tokenizer "
                f"{shown(self._tokenizer.name)} ({self._tokenizer.vocab_size} ids) did not make it"
                "\nSet data.tokenizer to the one that did."
            )
        if not self._said_no_tokenizer:
            self._said_no_tokenizer = True
            log.info(
                f"{shown(source.name)} was made by an unknown tokenizer, so an export will have "
                "none. data.tokenizer names it."
            )
