"""Tokenizers: the built-in one for bytes, and Hugging Face's."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from itertools import chain, takewhile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from data.tokenizing.tokenizer_files import (
    DEFINITION,
    SETTINGS,
    SPECIAL_TOKENS,
    Files,
    add_tokens,
    as_json,
    json_in,
    read_tokenizer_files,
)
from support.errors import UserError
from support.text import shown

Ids = NDArray[np.int32]

END_OF_TEXT = "<|endoftext|>"
GENERIC = "PreTrainedTokenizerFast"  # transformers' class that takes tokenizer.json as it is
# Shows how a tokenizer normalises and splits. Stored fingerprints depend on it: never edit it.
PROBE = (
    "The quick brown Fox doesn't JUMP; I'LL pay $1234567.89 (or 3,000)!\n\n"
    "  def snake_case(camelCase):\r\n\t\treturn x[0]+=1 ...  \n"
    "caf\xe9 cafe\u0301 \ufb01n \uff21\xa0\xdf\u0130 \u4f60\u597d\u4e16\u754c "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627 \U0001f642\u200b\x07 end "
)
_DOCUMENT_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
# Chat models name these as their eos_token, though they were pretrained with one of the above.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_POINTERS = ("auto_map", "fast_tokenizer_files")  # keys that point to files that we don't keep
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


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
    def files(self) -> Files:
        """The files of a folder from which transformers' AutoTokenizer gives the same ids."""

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
    loaded, plain = HuggingFaceTokenizer(name, files), _ByteTokenizer()
    if loaded.fingerprint == plain.fingerprint and not loaded.start_ids:
        alike = HuggingFaceTokenizer(name, plain.files())
        if (loaded.identity, loaded.named_ids) == (alike.identity, alike.named_ids):
            return _ByteTokenizer(loaded)
    return loaded


class _ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def __init__(self, stored: Tokenizer | None = None) -> None:
        self._stored = stored  # the same tokenizer from files, which may add a chat template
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

    def files(self) -> Files:
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models, pre_tokenizers

        if self._stored:
            return self._stored.files()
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


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer.json, with the files that transformers keeps beside it."""

    def __init__(self, name: str, files: Files, released: bool = False) -> None:
        """`released` reads it as version 0.1.0 did: see `as_released`."""
        self.name, self._files = name, files
        self._backend = backend = _load_backend(name, files[DEFINITION])
        self._settings = json_in(files, SETTINGS, name)
        stated = _without_blanks(json_in(files, SPECIAL_TOKENS, name))
        stated |= _without_blanks(self._settings)
        named = {} if released else add_tokens(backend, files, name)
        self.vocabulary = vocabulary = backend.get_vocab()
        declared = named.get("eos_token") or stated.get("eos_token")
        added = [] if released else list(map(str, backend.get_added_tokens_decoder().values()))
        end = _document_end(name, declared, vocabulary, added)
        if not (released or "eos_token" in named):
            self._settings["eos_token"] = end
            named = add_tokens(backend, files | {SETTINGS: as_json(self._settings)}, name)
        backend.encode_special_tokens = splits = bool(stated.get("split_special_tokens"))
        self.named_ids = {role: vocabulary[text] for role, text in named.items() if text}
        self.vocab_size, self.eod_id = max(vocabulary.values()) + 1, vocabulary[end]
        definition = json.loads(backend.to_str())
        model = definition["model"]
        self.unknown_id = model.get("unk_id", vocabulary.get(model.get("unk_token")))
        self.fingerprint = fingerprint(vocabulary, model, self.eod_id, self.encode(PROBE))
        # Version 0.1.0 kept tokens under the fingerprint, and its runs find them there.
        self.identity = self.fingerprint if released else identity(definition, splits, self.eod_id)
        self.start_ids = () if released else self._start_of_a_text()

    def encode(self, text: str) -> list[int]:
        return list(self._call(self._backend.encode, text).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._call(self._backend.encode_batch_fast, list(texts))]

    def encode_with_offsets(
        self, texts: list[str]
    ) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's ids, and the characters that each of them stands for."""
        return [(each.ids, each.offsets) for each in self._call(self._backend.encode_batch, texts)]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def added_tokens(self) -> dict[str, bool]:
        """The added tokens that always encode to one id, and whether each is special."""
        tokens = self._backend.get_added_tokens_decoder().values()
        splits = self._backend.encode_special_tokens
        return {each.content: each.special for each in tokens if not (each.special and splits)}

    def as_released(self) -> Tokenizer:
        return HuggingFaceTokenizer(self.name, self._files, released=True)

    def files(self) -> Files:
        settings = {key: value for key, value in self._settings.items() if key not in _POINTERS}
        # Without any class, transformers would choose one by the model's type.
        if not (settings.get("tokenizer_class") and _class_agrees(settings, self._backend)):
            settings["tokenizer_class"] = GENERIC
            # In transformers 4, that class adds token_type_ids, which `generate` refuses.
            settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        unchanged = settings == json_in(self._files, SETTINGS, self.name)
        return self._files | ({} if unchanged else {SETTINGS: as_json(settings)})

    def _start_of_a_text(self) -> tuple[int, ...]:
        """The ids that the post-processor puts first. transformers 5 ignores add_bos_token."""
        whole = self._backend.post_process(self._call(self._backend.encode, PROBE))
        return tuple(whole.ids[: len(list(takewhile(bool, whole.special_tokens_mask)))])

    def _call(self, encode: Callable[..., Any], argument: str | list[str]) -> Any:
        try:
            return encode(argument, add_special_tokens=False)
        except Exception as error:  # the library raises no narrower type
            raise UserError(
                f"tokenizer {shown(self.name)} cannot encode some text: {shown(error)}\n"
                "Use a tokenizer that has byte fallback or an unknown token."
            ) from None


def _load_backend(name: str, definition: bytes) -> Any:
    from tokenizers import Tokenizer as Backend

    try:
        backend = Backend.from_str(definition.decode())
    except Exception as error:  # the library raises no narrower type
        raise UserError(
            f"{shown(name)} is not a tokenizer: {shown(error)}\n"
            "Give a tokenizer.json as the tokenizers library writes it."
        ) from None
    # These would cut or pad documents, or encode them differently each time.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _without_blanks(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value}


def _document_end(name: str, declared: Any, vocabulary: dict[str, int], added: list[str]) -> str:
    if isinstance(declared, dict):
        declared = declared.get("content")
    known = declared if isinstance(declared, str) and declared in vocabulary else None
    # Added tokens come first: RoBERTa ends with </s>, and has <|endoftext|> as an ordinary word.
    ends = sorted(_DOCUMENT_ENDS, key=lambda token: token not in added)
    usual = next((token for token in ends if token in vocabulary), None)
    end = (usual or known) if known in _TURN_ENDS else (known or usual)
    if end is None:
        raise UserError(
            f"tokenizer {shown(name)} has no token to end a document with\n"
            'Name one of its tokens as "eos_token" in a tokenizer_config.json beside it.'
        )
    return end


def _class_agrees(settings: dict[str, Any], backend: Any) -> bool:
    """Whether the settings' class is known to split text into the same words as `backend`.

    In transformers 5, a model's own class keeps the vocabulary, but splits text by its own rules.
    """
    name = str(settings.get("tokenizer_class") or GENERIC).removesuffix("Fast")
    if name in ("PreTrainedTokenizer", "TokenizersBackend"):
        return True
    theirs = _class_rules(settings.get("add_prefix_space")).get(name)
    return theirs is not None and all(
        _words(text, *theirs) == _words(text, backend.normalizer, backend.pre_tokenizer)
        for text in (PROBE, " a  1")
    )


def _class_rules(prefix_space: bool | None) -> dict[str, tuple[Any, Any]]:
    from tokenizers import Regex, normalizers
    from tokenizers import pre_tokenizers as splitters

    qwen = [
        splitters.Split(Regex(_QWEN_WORDS), "isolated"),
        splitters.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False),
    ]
    scheme = "never" if prefix_space is False else "first"
    return {
        "GPT2Tokenizer": (None, splitters.ByteLevel(add_prefix_space=bool(prefix_space))),
        "LlamaTokenizer": (None, splitters.Metaspace(prepend_scheme=scheme, split=False)),
        "Qwen2Tokenizer": (normalizers.NFC(), splitters.Sequence(qwen)),
        "GemmaTokenizer": (normalizers.Replace(" ", "▁"), None),
    }


def _words(text: str, normalizer: Any, splitter: Any) -> list[str]:
    text = normalizer.normalize_str(text) if normalizer else text
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def fingerprint(
    vocabulary: dict[str, int], model: dict[str, Any], eod_id: int, probe_ids: list[int]
) -> str:
    """A hash that is the same however tokenizer.json is spelled, and in every release."""
    rules = model.get("merges", [])
    if model.get("type") == "Unigram":
        rules = [round(score, 4) for _, score in model["vocab"]]
    return _digest([sorted(vocabulary.items()), rules, eod_id, [probe_ids]])


def identity(definition: dict[str, Any], splits_special_tokens: bool, eod_id: int) -> str:
    """A hash of all that can change an id. `definition` is as the tokenizers library writes it."""
    parts = ("added_tokens", "normalizer", "pre_tokenizer", "model")
    return _digest([[definition[part] for part in parts], splits_special_tokens, eod_id])


def _digest(facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
