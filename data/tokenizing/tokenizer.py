"""The byte tokenizer, and Hugging Face tokenizers behind the same interface."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conf.errors import UserError
from conf.messages import shown
from data.tokenizing.tokenizer_files import read_tokenizer_files

Ids = NDArray[np.int32]

_END_OF_TEXT = "<|endoftext|>"
_DOCUMENT_ENDS = (_END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
# Chat models name these as their eos_token, though they were pretrained with one of the above.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_KEPT_SETTINGS = ("chat_template", "model_max_length", "padding_side")
# Shows how a tokenizer normalises and splits. Stored fingerprints depend on it: never edit it.
_PROBE = (
    "The quick brown Fox doesn't JUMP; I'LL pay $1234567.89 (or 3,000)!\n\n"
    "  def snake_case(camelCase):\r\n\t\treturn x[0]+=1 ...  \n"
    "caf\xe9 cafe\u0301 \ufb01n \uff21\xa0\xdf\u0130 \u4f60\u597d\u4e16\u754c "
    "\u041f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627 \U0001f642\u200b\x07 end "
)


class Tokenizer(ABC):
    name: str
    vocab_size: int
    eod_id: int
    fingerprint: str  # equal for tokenizers that give the same ids
    unknown_id: int | None = None  # what it gives for text that it has no token for

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, with no token added before or after."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's `encode`, on all cores."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files of a folder that `load_tokenizer` and transformers' AutoTokenizer load."""

    def encode_joined(self, texts: Sequence[str]) -> tuple[Ids, list[int]]:
        """The ids of all texts in one array, and how many each text has."""
        encoded = self.encode_batch(texts)
        lengths = [len(ids) for ids in encoded]
        return np.fromiter(chain.from_iterable(encoded), np.int32, sum(lengths)), lengths


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is `bytes`, a Hugging Face name[@revision], a folder or a tokenizer.json."""
    plain = _ByteTokenizer()
    if name.strip().lower() == plain.name:
        return plain
    loaded = _HuggingFaceTokenizer(name, *read_tokenizer_files(name))
    return plain if loaded.fingerprint == plain.fingerprint else loaded


class _ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def __init__(self) -> None:
        self.name, self.vocab_size, self.eod_id = "bytes", 257, 256
        self.fingerprint = _fingerprint(self, _byte_vocabulary(), [])

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def encode_joined(self, texts: Sequence[str]) -> tuple[Ids, list[int]]:
        encoded = [text.encode() for text in texts]
        joined = np.frombuffer(b"".join(encoded), np.uint8)
        return joined.astype(np.int32), [len(part) for part in encoded]

    def files(self) -> dict[str, bytes]:
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models, pre_tokenizers

        backend = Backend(models.BPE(_byte_vocabulary(), []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([_END_OF_TEXT])
        return _files(backend, {"eos_token": _END_OF_TEXT, "split_special_tokens": True})


class _HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, definition: str, settings: dict[str, Any]) -> None:
        self.name = name
        self._backend = _load_backend(name, definition)
        vocabulary = self._backend.get_vocab()
        named = _named_tokens(settings, vocabulary)
        end = _document_end(name, named.get("eos_token"), vocabulary)
        self._settings = {key: settings[key] for key in _KEPT_SETTINGS if key in settings}
        self._settings |= {"eos_token": end, **named}
        if settings.get("split_special_tokens"):
            self._settings["split_special_tokens"] = self._backend.encode_special_tokens = True
        self.vocab_size, self.eod_id = max(vocabulary.values()) + 1, vocabulary[end]
        model = json.loads(self._backend.to_str())["model"]
        self.unknown_id = model.get("unk_id", vocabulary.get(model.get("unk_token")))
        self.fingerprint = _fingerprint(self, vocabulary, _merge_rules(model))

    def encode(self, text: str) -> list[int]:
        return list(self._call(self._backend.encode, text).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._call(self._backend.encode_batch_fast, list(texts))]

    def _call(self, encode: Callable[..., Any], argument: str | list[str]) -> Any:
        try:
            return encode(argument, add_special_tokens=False)
        except Exception as error:  # the library raises no narrower type
            raise UserError(
                f"tokenizer {shown(self.name)} cannot encode some text: {shown(error)}\n"
                "Use a tokenizer that has byte fallback or an unknown token."
            ) from None

    def files(self) -> dict[str, bytes]:
        return _files(self._backend, self._settings)


def _load_backend(name: str, definition: str) -> Any:
    from tokenizers import Tokenizer as Backend

    try:
        backend = Backend.from_str(definition)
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


def _named_tokens(settings: dict[str, Any], vocabulary: dict[str, int]) -> dict[str, str]:
    named = {}
    for key in _NAMED_TOKENS:
        token = settings.get(key)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str) and token in vocabulary:
            named[key] = token
    return named


def _document_end(name: str, declared: str | None, vocabulary: dict[str, int]) -> str:
    usual = next((token for token in _DOCUMENT_ENDS if token in vocabulary), None)
    end = (usual or declared) if declared in _TURN_ENDS else (declared or usual)
    if end is None:
        raise UserError(
            f"tokenizer {shown(name)} has no token to end a document with\n"
            'Name one of its tokens as "eos_token" in a tokenizer_config.json beside it.'
        )
    return end


def _merge_rules(model: dict[str, Any]) -> list[Any]:
    """BPE's merges in their order, or Unigram's scores."""
    if model["type"] == "Unigram":
        return [round(score, 4) for _, score in model["vocab"]]
    return list(model.get("merges", []))


def _fingerprint(tokenizer: Tokenizer, vocabulary: dict[str, int], rules: list[Any]) -> str:
    facts = [sorted(vocabulary.items()), rules, tokenizer.eod_id, [tokenizer.encode(_PROBE)]]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _byte_vocabulary() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as U+0100 onwards."""
    hidden = [*range(33), *range(127, 161), 173]
    spelling = {byte: chr(256 + index) for index, byte in enumerate(hidden)}
    return {spelling.get(byte, chr(byte)): byte for byte in range(256)} | {_END_OF_TEXT: 256}


def _files(backend: Any, settings: dict[str, Any]) -> dict[str, bytes]:
    # The generic class takes tokenizer.json as it is; a model's own class may rebuild parts of it.
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings | generic, indent=2, sort_keys=True).encode(),
    }
