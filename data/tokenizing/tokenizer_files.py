"""Finds and reads a tokenizer's files, on disk or on the Hugging Face Hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import shown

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
    if name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise UserError(f"tokenizer {shown(name)} does not exist\n{_CHOICES}")
    return _download(name)


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, _DEFINITION))
        for file in (*_SETTINGS, _TEMPLATE):
            with suppress(EntryNotFoundError):  # the revision puts them all in one folder
                hf_hub_download(name, file, revision=path.parent.name)
    except Exception as error:  # its HTTP client's errors share no base with its own
        cause = shown(str(error).strip().partition("\n")[0])
        raise UserError(
            f"tokenizer {shown(name)} is no file or folder, and Hugging Face did not give its "
            f"{_DEFINITION}: {cause}\n{_CHOICES} A gated model needs `hf auth login`."
        ) from None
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
