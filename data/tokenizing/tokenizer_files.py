"""Finds and reads a tokenizer's files, on disk or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import shown, to_stderr
from data.hub import HubError, NotCached, open_snapshot

_DEFINITION = "tokenizer.json"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
_TEMPLATE = "chat_template.jinja"
_CHOICES = "Give bytes, a Hugging Face name, a folder or a tokenizer.json."


def read_tokenizer_files(name: str) -> tuple[str, dict[str, Any]]:
    """The text of tokenizer.json, and the settings that transformers keeps beside it."""
    path = _locate(name)
    settings: dict[str, Any] = {}
    for file in _SETTINGS:
        if path.with_name(file).is_file():
            settings |= _read_settings(path.with_name(file))
    if path.with_name(_TEMPLATE).is_file():
        settings["chat_template"] = _read_text(path.with_name(_TEMPLATE))
    return _read_text(path), settings


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / _DEFINITION).is_file():
            raise UserError(
                f"{shown(name)} holds no {_DEFINITION}\n"
                "Write one with transformers: AutoTokenizer.from_pretrained(F).save_pretrained(F)."
            )
        return path / _DEFINITION
    repository = name.partition("@")[0]  # a revision may have slashes, as refs/pr/1 does
    if name.startswith((".", "/", "~")) or name.endswith(".json") or repository.count("/") > 1:
        raise UserError(f"tokenizer {shown(name)} does not exist\n{_CHOICES}")
    try:
        return _download(name)
    except HubError as error:
        problem = f"cannot load the tokenizer {shown(name)}: {error.problem}"
        raise UserError(f"{problem}\n{error.advice}") from error


def _download(name: str) -> Path:
    """The files of one commit lie in one folder."""
    snapshot = open_snapshot(name, _DEFINITION)
    if not (snapshot and (path := snapshot.file(_DEFINITION))):
        raise HubError(
            f"it is no file or folder, and the Hub has no {_DEFINITION} for it", _CHOICES
        )
    unknown = []
    for file in (*_SETTINGS, _TEMPLATE):
        try:
            snapshot.file(file)
        except NotCached:  # also where an older client has downloaded all that there is
            unknown.append(file)
    if unknown:
        to_stderr(
            f"Offline, so the tokenizer {shown(name)} is read without {', '.join(unknown)}. "
            "If it has such files, run once without HF_HUB_OFFLINE."
        )
    return path


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {shown(path)}: {error}\n{_CHOICES}") from None


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return {key: value for key, value in json.loads(_read_text(path)).items() if value}
    except (ValueError, AttributeError) as error:
        raise UserError(
            f"{shown(path)} is not a JSON object: {error}\nMend it, or download it again."
        ) from None
