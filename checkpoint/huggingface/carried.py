"""The settings of the model that a run began from. Its checkpoints keep them with the tokenizer."""

import json
from typing import Any

from checkpoint.huggingface.repository import CONFIG, Repository
from checkpoint.huggingface.wrapper import is_wrapped, text_config
from data.hub import NotCached
from data.tokenizing.tokenizer import Tokenizer
from data.tokenizing.tokenizer_files import SETTINGS, Files, as_json
from model.families.family import Family
from support.errors import UserError
from support.log import log
from support.text import shown

SOURCE_CONFIG = "source_config.json"  # as config.json, it would pass the folder off as a model
SOURCE_WRAPPER = "source_wrapper.json"  # a multimodal config; SOURCE_CONFIG then has its text part
GENERATION = "generation_config.json"
_PROCESSORS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
MODEL_FILES = (SOURCE_CONFIG, SOURCE_WRAPPER, GENERATION, *_PROCESSORS)
DATA_RULES = "pipeloom.json"  # how the run made its tokens; no part of an export
FOREIGN_IDS = "foreign_ids"  # in that file: another tool made the tokens, with an unknown tokenizer

# Config keys that point to files that an export lacks.
_POINTERS = ("auto_map", "custom_pipelines", "transformers_weights")
_ID_LISTS = (
    "bad_words_ids", "begin_suppress_tokens", "force_words_ids", "forced_decoder_ids",
    "sequence_bias", "suppress_tokens",
)  # fmt: skip
_CONTEXTS = {
    CONFIG: ("max_length", "max_seq_len", "max_sequence_length", "n_positions", "seq_length"),
    GENERATION: ("max_length",),
    SETTINGS: ("max_len", "model_max_length"),
}


def read_model_files(source: str, family: Family) -> Files:
    repository = Repository(source)
    config = _without_pointers(repository.json(CONFIG) or {})
    files = {SOURCE_CONFIG: as_json(text_config(config, family))}
    if is_wrapped(config, family):
        files[SOURCE_WRAPPER] = as_json(config)
        for name in filter(repository.has, _PROCESSORS):
            files[name] = as_json(_without_pointers(repository.json(name) or {}))
    try:
        if (generation := repository.json(GENERATION)) is not None:
            files[GENERATION] = as_json(generation)
    except UserError as error:
        if not isinstance(error.__cause__, NotCached):
            raise
        log.info(
            f"Offline, so an export will have no {GENERATION}. If {shown(source)} has one, "
            "begin the run without HF_HUB_OFFLINE."
        )
    return files


def _without_pointers(document: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_pointers(value) if isinstance(value, dict) else value
        for key, value in document.items()
        if key not in _POINTERS
    }


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """A chat model ends a turn with its eos_token, and a document with the one that we train on."""
    end = tokenizer.eod_id
    return list(dict.fromkeys([tokenizer.named_ids.get("eos_token", end), end]))


def padding_id(tokenizer: Tokenizer) -> int:
    """A reward model scores a text's last token that is not this one."""
    return tokenizer.named_ids.get("pad_token", stop_ids(tokenizer)[0])


def generation_stops(files: Files, tokenizer: Tokenizer) -> list[int]:
    """The ids at which transformers' `generate` stops an export with these files."""
    stated = (_stops_in(json.loads(files.get(name, b"{}"))) for name in (GENERATION, SOURCE_CONFIG))
    return next(filter(None, stated), stop_ids(tokenizer))


def one_or_all(ids: list[int]) -> int | list[int]:
    return ids if len(ids) > 1 else ids[0]


def for_tokenizer(files: Files, old: Tokenizer | None, new: Tokenizer, rows: int) -> Files:
    """Update the token ids in the model's files, for a run that replaces `old` with `new`."""
    documents = {n: json.loads(files[n]) for n in (SOURCE_CONFIG, GENERATION) if n in files}
    if old is None:  # the model had no tokenizer, so `new` may well be its own
        stops = {number for document in documents.values() for number in _stops_in(document)}
        if stops.intersection(stop_ids(new)):
            return files
    extends = old is not None and old.vocabulary.items() <= new.vocabulary.items()
    before = old.named_ids if old and extends else {}
    changed = dict(files)
    for name, document in documents.items():
        if not extends:
            document = {key: value for key, value in document.items() if not _holds_ids(key)}
        for role in ("bos_token", "pad_token"):
            number = new.named_ids.get(role)
            # Write null too: transformers' default would be wrong.
            if not extends or number != before.get(role):
                document[f"{role}_id"] = number if number is None or number < rows else None
        if new.named_ids.get("eos_token", new.eod_id) != before.get("eos_token"):
            ids = [*stop_ids(new), *_stops_in(document)]
            document["eos_token_id"] = one_or_all(list(dict.fromkeys(ids)))
        changed[name] = as_json(document)
    return changed


def with_stops(files: Files, tokenizer: Tokenizer, ends: list[int]) -> Files:
    """Make an export with these files stop at `ends` too."""
    documents = {
        name: json.loads(files[name]) for name in (SOURCE_CONFIG, GENERATION) if name in files
    }
    source = documents.get(SOURCE_CONFIG) or {
        "bos_token_id": tokenizer.named_ids.get("bos_token"),
        "eos_token_id": stop_ids(tokenizer),
    }
    documents.setdefault(GENERATION, {k: v for k, v in source.items() if k.endswith("_token_id")})
    for name, document in documents.items():
        stops = _stops_in(document)
        if not set(ends) <= set(stops):
            ids = one_or_all(list(dict.fromkeys([*ends, *stops])))
            files = files | {name: as_json(document | {"eos_token_id": ids})}
    return files


def with_context(files: Files, old: int, new: int) -> Files:
    """Update the length limits in an export's files from the `old` context length to the `new`."""
    files = dict(files)
    for name in _CONTEXTS.keys() & files.keys():
        document = json.loads(files[name])
        limits = {key: document[key] for key in _CONTEXTS[name] if type(document.get(key)) is int}
        stale = [key for key, limit in limits.items() if limit == old or old < limit < new]
        if stale and old != new:
            files[name] = as_json(document | dict.fromkeys(stale, new))
    return files


def _holds_ids(key: str) -> bool:
    return key.endswith(("_token_id", "_token_ids")) or key in _ID_LISTS


def _stops_in(document: dict[str, Any]) -> list[int]:
    ids = document.get("eos_token_id")
    return [number for number in (ids if isinstance(ids, list) else [ids]) if type(number) is int]
