"""The tokenizer interface, and the built-in byte tokenizer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from conf.errors import UserError
from conf.messages import shown
from data.tokenizing.classes import GENERIC
from data.tokenizing.fingerprints import PROBE, fingerprint
from data.tokenizing.tokenizer_files import DEFINITION, SETTINGS, Files, read_tokenizer_files

Ids = NDArray[np.int32]

END_OF_TEXT = "<|endoftext|>"


class Tokenizer(ABC):
    name: str
    vocabulary: dict[str, int]
    named_ids: dict[str, int]  # by role, such as eos_token
    vocab_size: int
    eod_id: int
    start_ids: tuple[int, ...] = ()  # put before each document
    fingerprint: str  # equal for tokenizers with the same vocabulary and the same ids for a probe
    identity: str  # differs whenever `encode` or `eod_id` could differ
    unknown_id: int | None = None  # what it gives for text that it has no token for

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, with no token added before or after."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's `encode`, on all cores."""

    @abstractmethod
    def files(self, keep_class: bool = False) -> Files:
        """The files of a folder that `load_tokenizer` and transformers' AutoTokenizer load.

        A class of transformers that may give other ids is replaced, unless `keep_class` is set.
        """

    def notices(self, keep_class: bool) -> list[str]:
        """Notices on how transformers may treat the tokenizer's files differently than we do."""
        return []

    def as_released(self) -> "Tokenizer":
        """As version 0.1.0 read it: only the tokens of tokenizer.json, and no start token."""
        return self

    def encode_joined(self, texts: Sequence[str]) -> tuple[Ids, list[int]]:
        """The ids of all texts in one array, and how many each text has."""
        encoded = self.encode_batch(texts)
        lengths = [len(ids) for ids in encoded]
        return np.fromiter(chain.from_iterable(encoded), np.int32, sum(lengths)), lengths

    def starting_with(self, ids: Sequence[int]) -> Self:
        changed = copy(self)
        changed.start_ids = tuple(ids)
        return changed

    def with_bos(self, choice: str, setting: str = "data.add_bos") -> Self:
        """`choice` is auto, true or false."""
        if choice == "false":
            return self.starting_with(())
        if choice == "auto" or self.start_ids:
            return self
        if "bos_token" not in self.named_ids:
            raise UserError(
                f"{setting}=true, but the tokenizer {shown(self.name)} has no start token\n"
                f'Remove {setting}, or name a "bos_token" in a {SETTINGS} beside the tokenizer.'
            )
        return self.starting_with([self.named_ids["bos_token"]])


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a Hugging Face name[@revision], a folder or a tokenizer.json."""
    if name.strip().lower() == "bytes":
        return _ByteTokenizer()
    return tokenizer_from(read_tokenizer_files(name), name)


def tokenizer_from(files: Files, name: str) -> Tokenizer:
    from data.tokenizing.huggingface import HuggingFaceTokenizer

    loaded, plain = HuggingFaceTokenizer(name, files), _ByteTokenizer()
    if loaded.fingerprint == plain.fingerprint and not loaded.start_ids:
        alike = HuggingFaceTokenizer(name, plain.files())
        if (loaded.identity, loaded.named_ids) == (alike.identity, alike.named_ids):
            return _ByteTokenizer(loaded)
    return loaded


class _ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def __init__(self, stored: Tokenizer | None = None) -> None:
        self._stored = stored  # its files may say more, such as a chat template
        self.name, self.vocab_size, self.eod_id = "bytes", 257, 256
        self.vocabulary, self.named_ids = _byte_vocabulary(), {"eos_token": self.eod_id}
        self.fingerprint = fingerprint(self.vocabulary, {}, self.eod_id, self.encode(PROBE))
        self.identity = self.fingerprint

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def encode_joined(self, texts: Sequence[str]) -> tuple[Ids, list[int]]:
        encoded = [text.encode() for text in texts]
        joined = np.frombuffer(b"".join(encoded), np.uint8)
        return joined.astype(np.int32), [len(part) for part in encoded]

    def files(self, keep_class: bool = False) -> Files:
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models, pre_tokenizers

        if self._stored:
            return self._stored.files(keep_class)
        backend = Backend(models.BPE(self.vocabulary, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([END_OF_TEXT])
        settings = {
            "clean_up_tokenization_spaces": False,
            "eos_token": END_OF_TEXT,
            "split_special_tokens": True,
            "tokenizer_class": GENERIC,
        }
        return {
            DEFINITION: backend.to_str().encode(),
            SETTINGS: json.dumps(settings, indent=2).encode(),
        }


def _byte_vocabulary() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as U+0100 onwards."""
    hidden = [*range(33), *range(127, 161), 173]
    spelling = {byte: chr(256 + index) for index, byte in enumerate(hidden)}
    return {spelling.get(byte, chr(byte)): byte for byte in range(256)} | {END_OF_TEXT: 256}
