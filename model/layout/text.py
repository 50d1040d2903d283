"""A layout as it was typed: places in it, errors that point at them, and the limits on its size."""

from dataclasses import dataclass
from typing import NamedTuple

from conf.errors import UserError
from conf.messages import shown

MAX_CHARACTERS = 65_536
MAX_LEVELS = 16
MAX_STAGES = 4_096
MAX_BLOCKS = 100_000

QUOTES = "'\"`\u2018\u2019\u201c\u201d"
SPACE = r"\s\u200b\ufeff"  # for a regular expression; with the invisible marks that editors add

_CONTEXT = 44  # characters shown on each side of a fault


class Token(NamedTuple):
    text: str  # what it means, which may differ from how it was typed
    start: int
    end: int


@dataclass(frozen=True)
class LayoutText:
    text: str

    def error(self, problem: str, at: Token, way_out: str) -> UserError:
        """The problem, the line that holds `at` with carets under it, and the way out."""
        line_start = self.text.rfind("\n", 0, at.start) + 1
        line_end = self.text.find("\n", at.start)
        line = self.text[line_start : line_end if line_end >= 0 else None].rstrip("\r")
        start = at.start - line_start
        end = min(at.end - line_start, start + _CONTEXT)
        before = printable(line[max(0, start - _CONTEXT) : start])
        before = f"...{before}" if start > _CONTEXT else before
        fault = printable(line[start:end])
        after = printable(line[end : end + _CONTEXT]) + "..." * (len(line) > end + _CONTEXT)
        carets = " " * len(before) + "^" * max(1, len(fault))
        if "\n" in self.text.strip():
            problem += f" (line {len(self.text[: at.start].split(chr(10)))})"
        return UserError(
            f"parallel.layout {problem}\n  {before}{fault}{after}\n  {carets}\n{way_out}"
        )

    def quote(self, at: Token) -> str:
        """The token as typed, cut short and safe to print."""
        typed = self.text[at.start : at.end].strip(QUOTES)
        return f"'{printable(typed[:_CONTEXT])}{'...' * (len(typed) > _CONTEXT)}'"

    def check_size(self, blocks: int, stages: int, at: Token) -> None:
        if stages > MAX_STAGES:
            raise self.error(f"has more than {MAX_STAGES:,} stages", at, "Use fewer stages.")
        if blocks > MAX_BLOCKS:
            raise self.error(f"has more than {MAX_BLOCKS:,} blocks", at, "Use fewer layers.")

    def check_depth(self, levels: int, at: Token) -> None:
        if levels > MAX_LEVELS:
            raise self.error(
                f"is nested more than {MAX_LEVELS} levels deep", at, "Use fewer brackets."
            )


def printable(text: str) -> str:
    """Spell out control characters, so that they can be seen and cannot steer a terminal."""
    return shown(text.replace("\t", " "))
