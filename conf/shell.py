"""Commands that we print for the user to paste."""

import os
import shlex
import sys
from collections.abc import Iterable


def shell_line(words: Iterable[str]) -> str:
    """A line that bash splits into these words. It has only printable characters."""
    return " ".join(shlex.quote(word) if _prints(word) else _in_bytes(word) for word in words)


def _prints(word: str) -> bool:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return word.isprintable() and word.encode(encoding, "replace").decode(encoding) == word


def _in_bytes(word: str) -> str:
    """Quote a word with byte escapes, because bash's Unicode escapes depend on the locale."""

    def spell(character: str) -> str:
        if _prints(character) and character not in "'\\":
            return character
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))

    return f"$'{''.join(map(spell, word))}'"
