"""Turns the files, folders and globs that users name into a list of files."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from conf.errors import UserError
from conf.messages import Notify, counted, shown, some

RECORD_SUFFIX = ".pipeloom.json"  # beside a .bin and .idx: how they were made
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".bin", ".idx"), "tokens"),
    **dict.fromkeys((".csv", ".tsv", ".arrow", ".xlsx", ".pdf", ".zip", ".tar"), "foreign"),
    **dict.fromkeys((".xz", ".bz2", ".lz4", ".7z", ".tgz"), "foreign"),
}
_COMPRESSED = (".gz", ".zst", ".zstd")
_READABLE = "Pipeloom reads .txt, .md, .rst, .jsonl and .json, also as .gz or .zst, and .parquet."


def file_format(path: Path) -> str | None:
    """text, jsonl, parquet, tokens or foreign, by the file's name; None if that doesn't tell."""
    if path.name.endswith(RECORD_SUFFIX):
        return "tokens"
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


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
    texts = [file for file in files if file_format(file) in ("text", "jsonl", "parquet")]
    if not texts:
        return list(dict.fromkeys(file.with_suffix("") for file in halves))
    if any(file.suffix == ".idx" for file in halves):
        raise UserError(
            f"{shown(name)} has both tokens ({shown(halves[0].name)}) and text "
            f"({shown(texts[0].name)})\nChoose with a glob, such as *.idx or *{texts[0].suffix}."
        )
    return []


def text_files(names: Iterable[str], notify: Notify) -> list[Path]:
    """The files to read documents from, each once, in an order that their names fix."""
    found: dict[Path, Path] = {}
    for name in names:
        taken, left_out = [], []
        for file, named in _expand(name):
            kind = file_format(file)
            if kind in ("tokens", "foreign") or not (kind or named):
                left_out.append(file.name)
            else:
                taken.append(file)
        if not taken:
            raise UserError(
                f"{shown(name)} has no text to read (files: {some(left_out)})\n{_READABLE}"
            )
        if left_out:
            notify(f"{shown(name)}: left out {counted(len(left_out), 'file')}: {some(left_out)}")
        for file in taken:
            if not file.is_file():
                raise UserError(
                    f"{shown(file)} is a pipe, a device or a broken link\nGive a regular file."
                )
            if found.setdefault(file.resolve(), file) is not file:
                notify(f"{shown(file)} is named twice, and read once")
    return list(found.values())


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
    if folder.resolve() in above:  # a link back up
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
