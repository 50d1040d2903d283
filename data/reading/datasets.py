"""Tells a downloaded data set's training text from its descriptions and its other splits."""

import json
import re
from pathlib import Path

from conf.errors import UserError
from conf.messages import shown
from data.reading.formats import RECORD_FORMATS, file_format, is_code, plain_suffix

_ABOUT = re.compile(  # perhaps with a language, as in README_zh-CN.md
    r"(readme|licen[cs]e|changelog|citation)([-_.][a-z]{2}){0,2}(\.(md|rst|txt|cff))?", re.I
)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "croissant.json")
_MANIFESTS = ("package.json", "package-lock.json", "tsconfig.json", "composer.json")  # of code
# The words and their separators are those by which the Hugging Face Hub finds splits.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_NUMBERED = re.compile(r"-\d{5}-of-\d{5}")


def descriptions(files: list[Path]) -> set[Path]:
    """The files that describe the data set, and the leftovers of the `datasets` library."""
    found = {file for file in files if file.name in _METADATA + _MANIFESTS}
    for folder in {file.parent for file in files if file_format(file) == "arrow"}:
        found |= _not_saved(folder, [file for file in files if file.parent == folder])
    about = {file for file in files if is_about(file)}
    others = [file for file in files if file not in found and file not in about]
    # In a folder of documentation or code, a README is training text like the rest.
    project = any(is_code(file) or plain_suffix(file) in (".md", ".rst") for file in others)
    if not project or any(file_format(file) in RECORD_FORMATS for file in others):
        found |= about
    return found


def is_about(file: Path) -> bool:
    known = file_format(file) in ("text", None) and not is_code(file)
    return known and bool(_ABOUT.fullmatch(file.name))


def _not_saved(folder: Path, files: list[Path]) -> set[Path]:
    """The files that are not the saved data set: `map`'s caches, and an earlier save's shards."""
    state = folder / "state.json"
    if not (folder / "dataset_info.json").exists():
        return set()
    arrows = {file for file in files if file_format(file) == "arrow"}
    if not state.exists():
        return {file for file in arrows if file.name.startswith("cache-")}
    try:
        listed = json.loads(state.read_bytes())["_data_files"]
        saved = {folder / entry["filename"] for entry in listed}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"cannot read the list of files in {shown(state)} ({shown(repr(error))})\n"
            "Save or copy the data set again."
        ) from None
    if missing := sorted(file for file in saved if not file.exists()):
        raise UserError(
            f"{shown(missing[0])} is missing, though {state.name} lists it\n"
            "Save or copy the data set again."
        )
    return ({state} & set(files)) | (arrows - saved)


def splits(files: list[Path], root: Path) -> dict[Path, str]:
    """train, validation or test, for the files whose path below `root` says so."""
    named = {file: _split(file.relative_to(root)) for file in files if not is_code(file)}
    prose = [file for file in named if file_format(file) in ("text", None)]
    # A title may contain a word such as "test", so prose counts as split only if every file names a
    # split and one of them is train.
    if not all(named[file] for file in prose) or "train" not in map(named.get, prose):
        named |= dict.fromkeys(prose)
    return {file: split for file, split in named.items() if split}


def _split(path: Path) -> str | None:
    for part in (path.name, *path.parts) if _NUMBERED.search(path.name) else path.parts:
        found = {_SPLITS[word] for word in _SEPARATORS.split(part.lower()) if word in _SPLITS}
        if found:
            return next(split for split in ("train", "validation", "test") if split in found)
    return None


def other_splits(found: dict[Path, str], validating: bool) -> set[Path]:
    """The files that are not meant for this use."""
    if not validating:
        wanted = {"train"}
    elif "train" in found.values():
        wanted = {"validation" if "validation" in found.values() else "test"}
    else:
        wanted = {"validation", "test"}
    return {file for file, split in found.items() if split not in wanted}
