"""Gives a job its tokenizer, its data, and the files that its checkpoints carry for an export."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from checkpoint.huggingface.carried import (
    DATA_RULES,
    FOREIGN_IDS,
    GENERATION,
    MODEL_FILES,
    for_tokenizer,
    read_model_files,
    with_stops,
)
from checkpoint.huggingface.repository import Repository
from checkpoint.manifest import read_manifest_only
from conf.schema import Config, DataConfig, SetBy
from conf.values import with_keys
from data.hub import HubError
from data.tokenizing.tokenizer import Tokenizer, load_tokenizer, tokenizer_from
from data.tokenizing.tokenizer_files import (
    DEFINITION,
    MORE_TEMPLATES,
    OLD_TEMPLATE,
    SETTINGS,
    TEMPLATE,
    Files,
    as_json,
)
from support.errors import UserError
from support.log import held_back, log
from support.progress import progress
from support.text import shown
from training.job.defaults import row_lengths, text_length
from training.job.origin import Origin

if TYPE_CHECKING:
    from data.chat.template import ChatTemplate
    from data.corpus import Corpus

Purpose = Literal["plan", "preview", "train", "eval", "load", "generate"]
WITHOUT_DATA = ("load", "generate")  # their rows come from the caller


class Tokens(NamedTuple):
    tokenizer: Tokenizer
    files: Files
    anew: bool = False  # the tokens differ from before, so the saved data positions are void


@dataclass(frozen=True)
class JobData:
    corpus: "Corpus"
    files: Files  # a checkpoint's tokenizer folder, with the pretrained model's settings
    tokenizer_fingerprint: str


def has_conversations(data: DataConfig) -> bool:
    """Whether any source begins with a conversation. Nothing is prepared."""
    return _any_source(data, pairs=False)


def has_pairs(data: DataConfig) -> bool:
    return _any_source(data, pairs=True)


def _any_source(data: DataConfig, pairs: bool) -> bool:
    if not (data.sources or data.validation):
        return False
    from data.chat.pairs import holds_pairs
    from data.chat.records import holds_conversations
    from data.prepare import read_record
    from data.reading.files import parse_entries, token_prefixes
    from data.sources import data_files

    def holds_them(name: str, validating: bool) -> bool:
        # A plan may need no data, and a run reports the error when it opens the source.
        with suppress(UserError), held_back(), progress(f"listing {shown(name)}"):
            if prefixes := token_prefixes(name):
                records = filter(None, map(read_record, prefixes))
                return any(record.pairs if pairs else record.chat for record in records)
            files = data_files([name], data.text_key, validating)
            return (holds_pairs if pairs else holds_conversations)(files, data.text_key)
        return False

    return any(
        holds_them(name, key == "validation")
        for key in ("sources", "validation")
        for name, _ in parse_entries(getattr(data, key), f"data.{key}")
    )


def with_own_tokenizer(config: Config, origin: Origin) -> Config:
    """Prefer a checkpoint's copy of its run's tokenizer, as the original may be gone."""
    is_copied = origin.state and origin.state.config["data"]["tokenizer"] == config.data.tokenizer
    is_left_out = config.source("data.tokenizer") == SetBy.RUN
    return with_keys(config, {"data.tokenizer": None}) if is_copied and is_left_out else config


def open_data(
    config: Config, origin: Origin, tokens: Tokens, purpose: Purpose, pairs: bool = False
) -> JobData:
    """Unless train.seq_len is given, the data chooses it."""
    from data.corpus import Corpus, open_corpus

    tokenizer, files, _ = tokens
    if purpose in WITHOUT_DATA:
        if template := config.data.chat_template:
            files = _for_chat(files, tokenizer, template, must_stop=False)
        return JobData(Corpus((), ()), files, tokenizer.fingerprint)
    train, rows, trains = config.train, config.model.vocab_size or 0, purpose != "eval"
    resumed = origin.data_state(config)
    corpus = open_corpus(
        config.data,
        tokenizer,
        rows,
        train.seq_len,
        need_validation=train.eval_every > 0 or not trains,
        need_training=trains,
        resumed=resumed,
        was_masked=bool(origin.state and origin.state.config["data"]["mask_documents"]),
        chat_lengths=row_lengths(config, origin, chat=True),
        text_length=partial(text_length, config, origin),
        pairs=pairs,
    )
    for notice in corpus.check_resume(resumed) if trains else ():
        log.info(notice)
    if trains and config.data.tokenizer and tokenizer.vocab_size > rows:
        log.info(
            f"The model has {rows:,} rows for the tokenizer's {tokenizer.vocab_size:,} ids, and "
            f"fails on the others. To add them, set model.vocab_size={tokenizer.vocab_size}."
        )
    if 0 < train.eval_tokens < corpus.validation_tokens - 1 and (train.eval_every or not trains):
        log.info(
            f"A validation reads {train.eval_tokens:,.0f} of the {corpus.validation_tokens:,} "
            "held-out tokens, always the same ones; train.eval_tokens=0 reads all."
        )
    largest_id = max(s.source.contents.largest_id for s in corpus.training or corpus.validation)
    if largest_id >= tokenizer.vocab_size and DATA_RULES in files:
        files = files | {DATA_RULES: as_json(json.loads(files[DATA_RULES]) | {FOREIGN_IDS: True})}
    template = config.data.chat_template
    if template and not corpus.has_conversations:
        log.info("The data has no conversations, so only an export has data.chat_template.")
    is_templated = any(part.packing and not part.source.plain_pairs for part in corpus.training)
    if purpose in ("train", "preview") and (template or is_templated):
        is_new = corpus.has_conversations and not (origin.goes_on_from(config) or pairs)
        files = _for_chat(files, tokenizer, template, must_stop=is_new)
    return JobData(corpus, files, tokenizer.fingerprint)


def _for_chat(files: Files, tokenizer: Tokenizer, path: str | None, must_stop: bool) -> Files:
    """Amend a checkpoint's `files`, so that an export has the chat template and its stop tokens."""
    from data.chat.template import ChatTemplate, Endings

    template = ChatTemplate(tokenizer, path)
    if template.path and not path:
        log.info(f"The tokenizer has no chat template, so it gets {template.path}.")
    if template.path:
        files = _with_template(files, template)
    if not (ends := Endings(template).stop_ids()):
        problem = f"chat template of {template.name} ends a reply with no token of its own"
        if must_stop and template.tokenizer.added_tokens():
            raise UserError(
                f"the {problem}, so the model would not learn to stop\nSet data.chat_template to "
                "a template that writes {{ eos_token }} after each reply, or to "
                "pipeloom:chatml.jinja."
            )
        log.info(f"The {problem}, so an export will not stop there by itself.")
    return with_stops(files, tokenizer, ends)


def _with_template(files: Files, template: "ChatTemplate") -> Files:
    """Replace all of the tokenizer's own chat templates with this one."""
    kept = {
        name: content
        for name, content in files.items()
        if name != OLD_TEMPLATE and not name.startswith(f"{MORE_TEMPLATES}/")
    }
    settings = json.loads(kept.get(SETTINGS, b"{}"))
    if settings.pop("chat_template", None):
        kept[SETTINGS] = as_json(settings)
    for name, source in template.sources.items():
        kept[TEMPLATE if name == "default" else f"{MORE_TEMPLATES}/{name}.jinja"] = source.encode()
    return kept


def job_tokenizer(config: Config, origin: Origin) -> Tokenizer:
    return load_tokenizer(_other_name(config, origin) or origin.tokenizer)


def choose_tokens(config: Config, origin: Origin, saves: bool) -> Tokens:
    """`config` is complete. A job that `saves` nothing needs no files."""
    if origin.state:
        return _after_checkpoint(config, origin)
    tokenizer = job_tokenizer(config, origin).with_bos(config.data.add_bos)
    own = origin.tokenizer == origin.source and not _other_name(config, origin)
    model_files = {}
    if saves and origin.kind == "pretrained" and (model := origin.architecture):
        model_files = read_model_files(origin.source, model.catalog.family(model))
        if not own:
            old, rows = published_tokenizer(origin.source), config.model.vocab_size or 0
            model_files = for_tokenizer(model_files, old, tokenizer, rows)
        if origin.adapter and not _other_name(config, origin):  # it may have its own stop tokens
            stops = (repository := Repository(origin.tokenizer)).has(GENERATION)
            model_files |= {GENERATION: as_json(repository.json(GENERATION) or {})} if stops else {}
    return Tokens(tokenizer, _to_store(tokenizer) | model_files)


def _other_name(config: Config, origin: Origin) -> str | None:
    """data.tokenizer, or None if it names the pretrained model, whose commit is pinned."""
    name = config.data.tokenizer
    if name and origin.kind == "pretrained":
        given, own = (Path(each).expanduser().absolute() for each in (name, origin.name))
        return None if given == own else name
    return name


def published_tokenizer(source: str) -> Tokenizer | None:
    """The model's own tokenizer, or None if it has none that works."""
    try:
        return load_tokenizer(source)
    except UserError as error:
        # A failure to reach the Hub does not mean that the model has no tokenizer.
        failure = error.__cause__
        if type(failure) is HubError and Repository(source).file(DEFINITION):
            raise
    return None


def _to_store(tokenizer: Tokenizer) -> Files:
    return tokenizer.files() | {DATA_RULES: as_json({"start_ids": tokenizer.start_ids})}


def _after_checkpoint(config: Config, origin: Origin) -> Tokens:
    assert origin.folder and origin.state
    stored = read_manifest_only(origin.folder).tokenizer_files()
    own_files = {name: stored[name] for name in stored if name not in (*MODEL_FILES, DATA_RULES)}
    old = tokenizer_from(own_files, origin.tokenizer)
    new = job_tokenizer(config, origin) if config.data.tokenizer else old
    is_old = DATA_RULES not in stored  # the run began under version 0.1.0, see `as_released`
    same = origin.state.tokenizer_fingerprint == new.fingerprint or (
        is_old and origin.state.tokenizer_fingerprint == new.as_released().fingerprint
    )
    anew = not same
    if not same:
        _check_extends(new, old, origin)
        log.info(f"The tokenizer adds tokens to that of {origin.name}, so the data starts anew.")
    elif origin.goes_on_from(config):
        began = () if is_old else tuple(json.loads(stored[DATA_RULES])["start_ids"])
        anew = _start_changes(config.data.add_bos, began, origin)
        if not anew and began != new.start_ids and config.data.add_bos == "auto":
            gets = "get a" if began else "get no"
            log.info(f"Documents {gets} start token, as when the run of {origin.name} began.")
        if not anew and is_old:  # later checkpoints then store no rules either
            if new.fingerprint != origin.state.tokenizer_fingerprint:
                log.info(f"Only the tokens of {DEFINITION} count, as when that run began.")
            return Tokens(old.as_released(), stored)
        if new.identity != old.identity and not is_old:
            log.info(f"{shown(new.name)} has other settings than the tokenizer of {origin.name}.")
        new = new if anew else new.starting_with(began)
    new = new.with_bos(config.data.add_bos)
    model_files = {name: stored[name] for name in MODEL_FILES if name in stored}
    model_files = for_tokenizer(model_files, old, new, config.model.vocab_size or 0)
    return Tokens(new, _to_store(new) | model_files, anew)


def _start_changes(choice: str, began: tuple[int, ...], origin: Origin) -> bool:
    if choice == "auto" or (choice == "true") == bool(began):
        return False
    had = f"the documents of {origin.name} had {'a' if began else 'no'} start token"
    if origin.kind == "resume":
        raise UserError(
            f"data.add_bos={choice}, but {had}\n"
            "Set data.add_bos=auto, or give that folder as checkpoint.load to a new run.dir."
        )
    log.info(f"data.add_bos={choice}, but {had}, so the data starts anew.")
    return True


def _check_extends(new: Tokenizer, old: Tokenizer, origin: Origin) -> None:
    """A new run from a checkpoint may have more tokens, if the old ones keep their ids."""
    if origin.kind == "resume" or not old.vocabulary.items() < new.vocabulary.items():
        raise UserError(
            f"data.tokenizer={shown(new.name)} is not the tokenizer of {origin.name}\n"
            "Leave data.tokenizer unset to use the checkpoint's own. One that only adds tokens "
            "works with checkpoint.load and a new run.dir."
        )
