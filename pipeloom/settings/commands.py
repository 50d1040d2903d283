"""Commands that we print for the user to paste."""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeloom.settings.quoting import as_typed
from training.saved_config import escaped


def override(key: str, value: Any) -> str:
    """The word that sets `key` to exactly this text, path, number or list."""
    return f"{key}={as_typed(key, escaped(value))}"


def shell_line(words: Iterable[str]) -> str:
    """A line that bash splits into these words. It has only printable characters."""
    return " ".join(shlex.quote(word) if _prints(word) else _in_bytes(word) for word in words)


def resume_command(arguments: list[str], run_dir: Path) -> str:
    """`arguments` are those of a Request."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["pipeloom", "train"]
    keys = [argument.lstrip("+").partition("=")[0] for argument in arguments]
    replaced = ("run.dir", "train.exit_at_step")
    kept = [word for word, key in zip(arguments, keys, strict=True) if key not in replaced]
    if "train.exit_at_step" in keys and ("--config-dir" in keys or "train" in keys):
        kept.append("train.exit_at_step=null")  # the user's files may set it too
    return shell_line([*program, *kept, override("run.dir", run_dir)])


def _prints(word: str) -> bool:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return word.isprintable() and word.encode(encoding, "replace").decode(encoding) == word


def _in_bytes(word: str) -> str:
    """Bytes, because what bash makes of \\u depends on the locale."""

    def spell(character: str) -> str:
        if _prints(character) and character not in "'\\":
            return character
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))

    return f"$'{''.join(map(spell, word))}'"
