"""Turns the files, folders and globs that users name into a list of files."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from conf.errors import UserError
from conf.messages import Notify, counted, shown, some
from data.reading.datasets import descriptions, is_about, other_splits, splits
from data.reading.formats import RECORD_SUFFIX, file_format, is_code

__all__ = [
    "RECORD_SUFFIX",
    "file_format",
    "first_release_files",
    "of_split",
    "text_files",
    "token_prefixes",
]

_READABLE = (
    "Pipeloom reads .txt, .md, .rst, .jsonl and .json, also as .gz or .zst, .parquet and .arrow. "
    "Name a README by its path, and source code by a glob such as 'src/**/*.py'."
)


def token_prefixes(name: str, notify: Notify) -> list[Path]:
    """The .bin/.idx prefixes that `name` stands for; none if it stands for text."""
    path = Path(name).expanduser()
    may_be_prefix = not path.is_file() and not name.endswith("/")
    if may_be_prefix and any(Path(f"{path}{end}").is_file() for end in (".bin", ".idx")):
        if path.is_dir():
            notify(f"Reading {shown(name)}.bin; for the folder, write {shown(name)}/")
        return [path]
    files = [file for file, _ in _expand(name)]
    halves = [file for file in files if file.suffix in (".bin", ".idx")]
    if not any(file.suffix == ".idx" for file in halves):
        if any(
            file_format(file) not in ("tokens", "foreign", None) or is_code(file) for file in files
        ):
            return []
    elif texts := [file for file in files if file_format(file) in ("text", "jsonl", "parquet")]:
        # Tools leave their notes, statistics and tokenizers beside the shards.
        if raw := [f for f in texts if not is_about(f) and f.suffix not in (".md", ".json")]:
            raise UserError(
                f"{shown(name)} has both tokens ({shown(halves[0].name)}) and text "
                f"({shown(raw[0].name)})\nChoose with a glob, such as *.idx or *{raw[0].suffix}."
            )
        _left_out(name, texts, notify)
    return list(dict.fromkeys(file.with_suffix("") for file in halves))


def text_files(names: Iterable[str], notify: Notify, validating: bool = False) -> list[Path]:
    """The files to read documents from, each once, in an order that their names fix."""
    found: dict[Path, Path] = {}
    for name in names:
        files, path = dict(_expand(name)), Path(name).expanduser()
        is_glob = not os.path.lexists(path)
        taken = [f for f, named in files.items() if _is_text(f, named or (is_glob and is_code(f)))]
        if path not in files:
            unwanted = descriptions(taken)
            if not is_glob or len(unwanted) < len(files):  # a glob like */README.md asks for them
                taken = [file for file in taken if file not in unwanted]
        kept = set(taken)
        left_out = [file for file in files if file not in kept]
        if not taken:
            listed = some([file.name for file in left_out])
            raise UserError(f"{shown(name)} has no text to read (files: {listed})\n{_READABLE}")
        _left_out(name, left_out, notify)
        for file in of_split(name, taken, notify, validating):
            if not file.is_file():
                raise UserError(
                    f"{shown(file)} is a pipe, a device or a broken link\nGive a regular file."
                )
            if found.setdefault(file.resolve(), file) is not file:
                notify(f"{shown(file)} is named twice, and read once")
    return list(found.values())


def first_release_files(name: str) -> list[Path]:
    """What version 0.1.0 read of `name`. Its runs resume on these, so this must never change."""
    found: dict[Path, Path] = {}
    for file, named in _expand(name):
        if _is_text(file, named) and file_format(file) != "arrow":
            found.setdefault(file.resolve(), file)
    return list(found.values())


def of_split(name: str, files: list[Path], notify: Notify, validating: bool) -> list[Path]:
    """Those `files` of a folder or glob that are meant for training, or for validation."""
    path = Path(name).expanduser()
    if len(files) == 1 and not path.is_dir():
        return files
    root = next(up for up in (path, *path.parents) if all(f.is_relative_to(up) for f in files))
    unwanted = other_splits(splits(files, root), validating)
    listed = some([str(file.relative_to(root)) for file in files if file in unwanted], 4)
    if len(unwanted) == len(files):
        notify(
            f"{shown(name)} has no {'validation' if validating else 'training'} split, so its "
            f"other splits are read: {listed}"
        )
        return files
    if unwanted:
        notify(
            f"{shown(name)}: left out {counted(len(unwanted), 'file')} of other splits: {listed}. "
            "To read one, name it on its own."
        )
    return [file for file in files if file not in unwanted]


def _is_text(file: Path, named: bool) -> bool:
    kind = file_format(file)
    return kind not in ("tokens", "foreign") and bool(kind or named)


def _left_out(name: str, files: list[Path], notify: Notify) -> None:
    if files:
        listed = some([file.name for file in files])
        notify(f"{shown(name)}: left out {counted(len(files), 'file')}: {listed}")


def _expand(name: str) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether the user named it or it only lies in a folder that they named."""
    path = Path(name).expanduser()
    matches = [path] if os.path.lexists(path) else _glob(str(path))
    if not name or not matches:
        raise UserError(
            f"no file matches {shown(name) or 'an empty path'}\n"
            f"Check the path; a relative one starts at {shown(Path.cwd())}."
        )
    seen = set()
    for match in matches:
        for file in _walk(match, ()) if match.is_dir() else [match]:
            if file not in seen:  # `**` matches a folder and also its files
                seen.add(file)
                yield file, file is match


def _glob(pattern: str) -> list[Path]:
    # Path.glob takes no absolute pattern, and matches hidden files.
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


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
