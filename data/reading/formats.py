"""What a file's name says about its content."""

from pathlib import Path

RECORD_SUFFIX = ".pipeloom.json"  # beside a .bin and .idx: how they were made
RECORD_FORMATS = ("jsonl", "parquet", "arrow")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".idx"), "tokens"),
    **dict.fromkeys((".csv", ".tsv", ".xlsx", ".pdf", ".zip", ".tar"), "foreign"),
    **dict.fromkeys((".xz", ".bz2", ".lz4", ".7z", ".tgz"), "foreign"),
}
_COMPRESSED = (".gz", ".zst", ".zstd")
_CODE = (
    "asm bash c cc cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f f90 go h hh hpp hs "
    "html java jl js jsx kt lean lisp lua m mjs ml nim php pl proto ps1 py pyi pyx r rb rs s scala "
    "scm scss sh sol sql sv swift tex toml ts tsx v vhd vue yaml yml zig zsh"
)
_CODE_SUFFIXES = frozenset(f".{suffix}" for suffix in _CODE.split())


def plain_suffix(path: Path) -> str:
    """The suffix in lower case, ignoring a compression suffix such as .gz."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.lower()


def file_format(path: Path) -> str | None:
    """text, jsonl, parquet, arrow, tokens or foreign; None if the name doesn't tell.

    These words are part of the cache's keys, so changing one invalidates the cache.
    """
    return "tokens" if path.name.endswith(RECORD_SUFFIX) else _FORMATS.get(plain_suffix(path))


def is_code(path: Path) -> bool:
    return plain_suffix(path) in _CODE_SUFFIXES
