"""What conversations change in a job: its attention masks, and the files for its export."""

import json
from dataclasses import replace

from checkpoint.huggingface.carried import GENERATION, SOURCE_CONFIG, one_or_all, stop_ids
from conf.errors import UserError
from conf.messages import Notify
from conf.values import with_keys
from data.chat.endings import Endings
from data.chat.template import ChatTemplate
from data.tokenizing.tokenizer import Tokenizer
from data.tokenizing.tokenizer_files import (
    MORE_TEMPLATES,
    OLD_TEMPLATE,
    SETTINGS,
    TEMPLATE,
    Files,
    as_json,
)
from parallel.planner import make_plan
from training.job.devices import memory_limit_bytes
from training.job.job import DataJob


def with_masks(job: DataJob) -> DataJob:
    """No conversation may see another. The layout stays, and its memory is worked out again."""
    if job.setup.mask_documents or not job.corpus.has_conversations:
        return job
    if "data.mask_documents" in job.config.typed:
        raise UserError(
            "data.mask_documents=false would let the conversations of a row see each other\n"
            "Remove it."
        )
    config = with_keys(job.config, {"data.mask_documents": True})
    setup, plan = replace(job.setup, mask_documents=True), job.plan
    limit = memory_limit_bytes(config, setup, job.outer)
    plan = make_plan(setup, plan.layout, plan.schedule, None, limit, job.plugins.schedules)
    if not all(part.packing for part in (*job.corpus.training, *job.corpus.validation)):
        job = job.noting("Beside conversations, data.mask_documents holds for plain text too.")
    return replace(job, config=config, setup=setup, plan=plan)


def for_chat(files: Files, tokenizer: Tokenizer, path: str | None, notify: Notify) -> Files:
    """A checkpoint's `files`, so that its export has the template, and stops where replies end."""
    template = ChatTemplate(tokenizer, path)
    if path:
        files = _with_template(files, template)
    if not (ends := Endings(template).stop_ids()):
        notify(
            f"The chat template of {template.name} ends a reply with no token of its own, so an "
            "export will not stop there by itself."
        )
    documents = {
        name: json.loads(files[name]) for name in (SOURCE_CONFIG, GENERATION) if name in files
    }
    source = documents.get(SOURCE_CONFIG) or {
        "bos_token_id": tokenizer.named_ids.get("bos_token"),
        "eos_token_id": stop_ids(tokenizer),
    }
    documents.setdefault(GENERATION, {k: v for k, v in source.items() if k.endswith("_token_id")})
    for name, document in documents.items():
        stated = document.get("eos_token_id")
        stops = stated if isinstance(stated, list) else [] if stated is None else [stated]
        if not set(ends) <= set(stops):
            ids = one_or_all(list(dict.fromkeys([*ends, *stops])))
            files = files | {name: as_json(document | {"eos_token_id": ids})}
    return files


def _with_template(files: Files, template: ChatTemplate) -> Files:
    """In the place of all that the tokenizer came with."""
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
