"""A tokenizer.json, with the files that transformers keeps beside it."""

import json
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from conf.errors import UserError
from conf.messages import shown
from data.tokenizing.added_tokens import add_tokens
from data.tokenizing.classes import GENERIC, class_agrees
from data.tokenizing.fingerprints import PROBE, fingerprint, identity
from data.tokenizing.tokenizer import END_OF_TEXT, Tokenizer
from data.tokenizing.tokenizer_files import (
    DEFINITION,
    SETTINGS,
    SPECIAL_TOKENS,
    Files,
    as_json,
    json_in,
)

_DOCUMENT_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "[SEP]")
# Chat models name these as their eos_token, though they were pretrained with one of the above.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_POINTERS = ("auto_map", "fast_tokenizer_files")  # keys that point to files that we don't keep


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, files: Files, released: bool = False) -> None:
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
        self.start_ids = self._own_start = () if released else self._start_of_a_text()

    def encode(self, text: str) -> list[int]:
        return list(self._call(self._backend.encode, text).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._call(self._backend.encode_batch_fast, list(texts))]

    def encode_with_places(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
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

    def files(self, keep_class: bool = False) -> Files:
        settings = {key: value for key, value in self._settings.items() if key not in _POINTERS}
        keep_class = keep_class and not self._has_code
        # Without any class, transformers would choose one by the model's type.
        if not (settings.get("tokenizer_class") and (keep_class or self._class_agrees)):
            settings["tokenizer_class"] = GENERIC
        unchanged = settings == json_in(self._files, SETTINGS, self.name)
        return self._files | ({} if unchanged else {SETTINGS: as_json(settings)})

    def notices(self, keep_class: bool) -> list[str]:
        name, notices = shown(self.name), []
        if self._has_code:
            notices.append(f"The tokenizer {name} names code of its own, which is left out.")
        elif keep_class and not self._class_agrees:
            notices.append(
                f"Training follows the {DEFINITION} of {name}. Its class "
                f"{shown(self._settings['tokenizer_class'])} may split some text otherwise in "
                f"transformers 5; {GENERIC} gives the ids of training."
            )
        if self._settings.get("add_bos_token") and not (self._own_start or self.start_ids):
            notices.append(
                f"The tokenizer {name} says add_bos_token, but its {DEFINITION} adds none, and "
                "transformers 5 follows that. data.add_bos=true adds one in training."
            )
        return notices

    @property
    def _class_agrees(self) -> bool:
        return class_agrees(self._settings, self._backend)

    @property
    def _has_code(self) -> bool:
        code = self._settings.get("auto_map")
        return bool(code.get("AutoTokenizer") if isinstance(code, dict) else code)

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
