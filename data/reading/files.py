"""Turns the files, folders and globs that users name into the files that hold their data."""

import glob
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from support.errors import UserError
from support.log import log
from support.text import counted, shown, some

SHIPPED = "pipeloom:"  # the prefix for a file that comes with Pipeloom
RECORD_SUFFIX = ".pipeloom.json"  # beside a .bin and .idx: how they were made

_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".idx"), "tokens"),
    **dict.fromkeys((".xlsx", ".pdf", ".zip", ".tar"), "foreign"),
    **dict.fromkeys((".xz", ".bz2", ".lz4", ".7z", ".tgz"), "foreign"),
}
_CODE = (
    "asm bash c cc cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f f90 go h hh hpp hs "
    "html java jl js jsx kt lean lisp lua m mjs ml nim php pl proto ps1 py pyi pyx r rb rs s scala "
    "scm scss sh sol sql sv swift tex toml ts tsx v vhd vue yaml yml zig zsh"
)
_CODE_SUFFIXES = frozenset(f".{suffix}" for suffix in _CODE.split())
_READABLE = (
    "Pipeloom reads .txt, .md, .rst, .jsonl, .json, .csv and .tsv, also as .gz or .zst, .parquet "
    "and .arrow. Name a README by its path, and source code by a glob such as 'src/**/*.py'."
)


def parse_entries(entries: list[Any], key: str) -> list[tuple[str, float | None]]:
    """Each entry's path, and its weight if it has one."""
    parsed = []
    for index, entry in enumerate(entries):
        fields = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        path, weight = fields.pop("path", None), fields.pop("weight", None)
        if fields or not isinstance(path, str | Path) or not str(path).strip():
            raise UserError(
                f"{key}[{index}] is {shown(entry) or 'empty'}, which is no path or {{path, weight}}"
                f"\nWrite it like {key}='[a.txt, b.jsonl]', or each as {{path: a.txt, weight: 2}}."
            )
        if weight is not None and not (type(weight) in (int, float) and 0 <= weight < math.inf):
            raise UserError(
                f"{key}[{index}] has the weight {weight!r}\nGive a number that is 0 or more."
            )
        parsed.append((str(shipped_file(str(path)) or path), weight))
    return parsed


def shipped_file(name: str) -> Path | None:
    """The file that a name such as pipeloom:chatml.jinja stands for. None for other names."""
    folder = Path(__file__).parents[1] / "shipped"
    return folder / name.removeprefix(SHIPPED) if name.startswith(SHIPPED) else None


def plain_suffix(path: Path) -> str:
    """The suffix in lower case, ignoring a compression suffix such as .gz."""
    if path.suffix.lower() in (".gz", ".zst", ".zstd"):
        path = path.with_suffix("")
    return path.suffix.lower()


def file_format(path: Path) -> str | None:
    """text, jsonl, csv, parquet, arrow, tokens or foreign; None if the name doesn't tell.

    These words are part of the cache's keys, so changing one invalidates the cache.
    """
    return "tokens" if path.name.endswith(RECORD_SUFFIX) else _FORMATS.get(plain_suffix(path))


def is_code(path: Path) -> bool:
    return plain_suffix(path) in _CODE_SUFFIXES


def _is_prose(path: Path) -> bool:
    return file_format(path) in ("text", None) and not is_code(path)


def token_prefixes(name: str) -> list[Path]:
    """The .bin/.idx prefixes that `name` stands for; none if it stands for text."""
    path = Path(name).expanduser()
    may_be_prefix = not path.is_file() and not name.endswith("/")
    if may_be_prefix and any(Path(f"{path}{end}").is_file() for end in (".bin", ".idx")):
        if path.is_dir():
            log.info(f"Reading {shown(name)}.bin; for the folder, write {shown(name)}/")
        return [path]
    files = list(expand(name))
    halves = [file for file in files if file.suffix in (".bin", ".idx")]
    has_index = any(file.suffix == ".idx" for file in halves)
    if not has_index and any(is_readable(file, is_code(file)) for file in files):
        return []
    texts = [file for file in files if file_format(file) in ("text", "jsonl", "parquet")]
    # Tools leave their notes, statistics and tokenizers beside the shards.
    if raw := [f for f in texts if not _is_about(f) and f.suffix not in (".md", ".json")]:
        raise UserError(
            f"{shown(name)} has both tokens ({shown(halves[0].name)}) and text "
            f"({shown(raw[0].name)})\nChoose with a glob, such as *.idx or *{raw[0].suffix}."
        )
    return list(dict.fromkeys(file.with_suffix("") for file in halves))


def text_files(
    names: Iterable[str],
    validating: bool = False,
    holds_data: Callable[[Path], bool] = lambda sheet: True,
) -> list[Path]:
    """The files to read, each once, in an order that their names fix.

    `holds_data` tells the CSV files with data from an index or statistics that lie beside it.
    """
    found: list[Path] = []
    for name in names:
        files = expand(name)
        taken = without_descriptions(name, files, readable(name, files))
        data = [f for f in taken if file_format(f) != "csv" or len(taken) == 1 or holds_data(f)]
        taken = data or taken
        if not taken:
            listed = some([file.name for file in files])
            raise UserError(f"{shown(name)} has no text to read (files: {listed})\n{_READABLE}")
        if left_out := [file.name for file in sorted(files.keys() - taken)]:
            log.info(f"{shown(name)}: left out {counted(len(left_out), 'file')}: {some(left_out)}")
        found += of_split(name, taken, validating)
    for file in found:
        if not file.is_file():
            raise UserError(
                f"{shown(file)} is a pipe, a device or a broken link\nGive a regular file."
            )
    return once_each(found)


def once_each(files: Iterable[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for file in files:
        found.setdefault(file.resolve(), file)
    return list(found.values())


def is_readable(file: Path, named: bool) -> bool:
    kind = file_format(file)
    return kind not in ("tokens", "foreign") and bool(kind or named)


def readable(name: str, files: dict[Path, bool]) -> list[Path]:
    is_glob = not os.path.lexists(Path(name).expanduser())
    return [f for f, named in files.items() if is_readable(f, named or (is_glob and is_code(f)))]


def expand(name: str) -> dict[Path, bool]:
    """Each file, and whether the user named it or it only lies in a folder that they named."""
    path = Path(name).expanduser()
    # Path.glob takes no absolute pattern, and matches hidden files.
    found = [path] if os.path.lexists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not name or not found:
        raise UserError(
            f"no file matches {shown(name) or 'an empty path'}\n"
            f"Check the path; a relative one starts at {shown(Path.cwd())}."
        )
    files: dict[Path, bool] = {}
    for match in sorted(map(Path, found)):
        for file in _walk(match, ()) if match.is_dir() else [match]:
            files.setdefault(file, file is match)  # `**` matches a folder and also its files
    return files


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:  # a symbolic link to a parent folder
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(
            f"cannot list {shown(folder)}: {error.strerror}\nCheck its permissions."
        ) from None
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry, (*above, folder.resolve()))
        else:
            yield entry


# What describes a data set, and is no part of it

_ABOUT = re.compile(  # perhaps with a language, as in README_zh-CN.md
    r"(readme|licen[cs]e|changelog|citation)([-_.][a-z]{2}){0,2}(\.(md|rst|txt|cff))?", re.I
)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "croissant.json")
_MANIFESTS = ("package.json", "package-lock.json", "tsconfig.json", "composer.json")  # of code


def without_descriptions(name: str, files: dict[Path, bool], taken: list[Path]) -> list[Path]:
    """Those `taken` of the `files` of `name` that are no README, metadata or stale Arrow."""
    path = Path(name).expanduser()
    if path in files:
        return taken
    found = {file for file in taken if file.name in _METADATA + _MANIFESTS}
    for folder in {file.parent for file in taken if file_format(file) == "arrow"}:
        found |= _not_saved(folder, [file for file in taken if file.parent == folder])
    about = {file for file in taken if _is_about(file)}
    others = [file for file in taken if file not in found and file not in about]
    # In a folder of documentation or code, a README is training text like the rest.
    project = any(is_code(file) or plain_suffix(file) in (".md", ".rst") for file in others)
    if not project or any(file_format(file) in ("jsonl", "parquet", "arrow") for file in others):
        found |= about
    asked_for = len(found) == len(files) and not os.path.lexists(path)  # as by */README.md
    return [file for file in taken if asked_for or file not in found]


def _is_about(file: Path) -> bool:
    return _is_prose(file) and bool(_ABOUT.fullmatch(file.name))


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


# Splits. The words and their separators are those by which the Hugging Face Hub finds them.

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_NUMBERED = re.compile(r"-\d{5}-of-\d{5}")
_FILLERS = {"set", "split", "data", "of", "part", "shard", "text", "document"}
_STAGES = {"sft", "gen", "prefs"}  # as in train_sft: the same prompts, for each stage of tuning


def of_split(name: str, files: list[Path], validating: bool) -> list[Path]:
    """Those `files` of a folder or glob that are meant for training, or for validation."""
    path = Path(name).expanduser()
    if len(files) == 1 and not path.is_dir():
        return files
    root = common_root(name, files)
    naming = split_names(files, root)
    titles = _titles(naming, files, root)
    splits = {file: split_of(part) for file, part in naming.items() if file not in titles}
    unwanted = other_splits(splits, validating)
    listed = some([str(file.relative_to(root)) for file in files if file in unwanted], 4)
    if len(unwanted) == len(files):
        log.info(
            f"{shown(name)} has no {'validation' if validating else 'training'} split, so its "
            f"other splits are read: {listed}"
        )
        return files
    if unwanted:
        log.info(
            f"{shown(name)}: left out {counted(len(unwanted), 'file')} of other splits: {listed}. "
            "To read one, name it on its own."
        )
    if not any(word in _SPLITS for word in _words(str(path.relative_to(root)))):
        _refuse_rival_splits(name, {f: naming[f] for f in splits if f not in unwanted})
    return [file for file in files if file not in unwanted]


def common_root(name: str, files: list[Path]) -> Path:
    path = Path(name).expanduser()
    return next(up for up in (path, *path.parents) if all(f.is_relative_to(up) for f in files))


def split_names(files: list[Path], root: Path) -> dict[Path, str]:
    """For each file that has a split's word in its path below `root`, the name that has it."""
    found = {}
    for file in files:
        parts = () if is_code(file) else file.relative_to(root).parts
        parts = (*parts[-1:], *parts) if _NUMBERED.search(file.name) else parts
        if part := next(filter(split_of, parts), None):
            found[file] = part
    prose = list(filter(_is_prose, files))
    # A title may contain a word such as "test", so prose counts as split only if every file names a
    # split and one of them is train.
    if set(prose) <= found.keys() and any(split_of(found[file]) == "train" for file in prose):
        return found
    return {file: found[file] for file in found.keys() - prose}


def split_of(name: str) -> str:
    """train, validation or test; empty if the name has no word for them."""
    found = {_SPLITS.get(word) for word in _SEPARATORS.split(name.lower())}
    return next((split for split in ("train", "validation", "test") if split in found), "")


def other_splits(splits: dict[Path, str], validating: bool) -> set[Path]:
    """The files that are not meant for this use."""
    if not validating:
        wanted = {"train"}
    elif "train" in splits.values():
        wanted = {"validation" if "validation" in splits.values() else "test"}
    else:
        wanted = {"validation", "test"}
    return {file for file, split in splits.items() if split not in wanted}


def _words(name: str) -> tuple[str, ...]:
    """The words of a file's or folder's name, without its suffixes and numbering."""
    stem = _NUMBERED.split(name.lower())[0]
    stem = stem.rpartition(plain_suffix(Path(stem)))[0] if file_format(Path(stem)) else stem
    return tuple(w for w in _SEPARATORS.split(stem) if len(w) > 1 and w not in _FILLERS)


def _ends_as_a_topic(part: str) -> bool:
    """Such as web_dev or strength_training, whose last word is everyday English too."""
    words = _words(part)
    return len(words) > 1 and words[-1] in ("training", "dev", "testing", "evaluation")


def _titles(naming: dict[Path, str], files: list[Path], root: Path) -> set[Path]:
    """The files whose word for a split is only part of a title, as in unit_test_writing.jsonl."""
    training = {part for part in naming.values() if split_of(part) == "train"}
    if training >= set(naming.values()):
        return set()
    unsplit = {
        part for file in files if file not in naming for part in file.relative_to(root).parts
    }
    subjects = {tuple(w for w in _words(part) if w not in _SPLITS) for part in training | unsplit}
    has_training = any(not _ends_as_a_topic(part) for part in training)

    def is_split(part: str) -> bool:
        words = _words(part) or ("",)
        has_twin = tuple(word for word in words if word not in _SPLITS) in subjects - {()}
        is_likely = has_training or bool(_NUMBERED.search(part))
        leads = words[0] in _SPLITS and is_likely
        ends = words[-1] in _SPLITS and (is_likely or not _ends_as_a_topic(part))
        return part in training or leads or ends or has_twin

    titles = {part for part in set(naming.values()) if not is_split(part)}
    return {file for file, part in naming.items() if part in titles}


def _refuse_rival_splits(name: str, naming: dict[Path, str]) -> None:
    """Splits such as train_sft and train_gen serve different purposes, and often overlap."""
    globs = {}
    for file, part in naming.items():
        words = _words(part)
        is_published = _NUMBERED.search(file.name) or _STAGES.intersection(words)
        if is_published and words and words[0] in _SPLITS:
            folder = next(up for up in (file, *file.parents) if up.name == part)
            shards = folder.with_name(re.sub(r"([-_.])\d.*", r"\1*", part))
            globs[words] = f"{shards}" if folder == file else f"{folder}/"
    if len(globs) > 1:
        choices = ", ".join(f"'{shown(each)}'" for each in sorted(globs.values()))
        raise UserError(
            f"{shown(name)} has several splits for this use: {some(sorted(map('_'.join, globs)))}\n"
            f"Choose by listing one or more of them: {choices}"
        )
