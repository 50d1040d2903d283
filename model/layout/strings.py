"""Read a layout string such as `Et*3|(tt|)*2,tL` into one token for each block and each `|`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from model.layout.text import MAX_BLOCKS, QUOTES, SPACE, LayoutText, Token

_LETTERS = {"e": "E", "t": "t", "m": "m", "l": "L"}
_TOKEN = re.compile(
    # Backslashes are cosmetic where a shell would have needed them.
    rf"(?P<cosmetic>[,{SPACE}{QUOTES}]+|\\+(?=[|()*,\s{QUOTES}]))|\d+|\\+|.",
    re.DOTALL,
)


@dataclass
class _Group:
    """Tokens and inner groups with their repeat counts. Its size is known without expanding it."""

    opening: Token
    parts: list[tuple["Token | _Group", int]] = field(default_factory=list)
    blocks: int = 0
    bars: int = 0

    def add(self, part: "Token | _Group", count: int) -> None:
        if isinstance(part, _Group):
            blocks, bars = part.blocks, part.bars
        else:
            blocks, bars = (0, 1) if part.text == "|" else (1, 0)
        self.blocks += blocks * count
        self.bars += bars * count
        if count:
            self.parts.append((part, count))

    def expand(self) -> list[Token]:
        tokens = []
        for part, count in self.parts:
            tokens += (part.expand() if isinstance(part, _Group) else [part]) * count
        return tokens


def read_string(source: LayoutText) -> list[Token]:
    ahead = list(_tokens(source))[::-1]  # the next token is the last
    groups = [_Group(Token("", 0, 0))]
    while ahead:
        token = ahead.pop()
        if token.text == "(":
            source.check_depth(len(groups), token)
            groups.append(_Group(token))
            continue
        part = _close(groups, token, source) if token.text == ")" else _symbol(token, source)
        count, count_token = _repeat_count(ahead, source)
        groups[-1].add(part, count)
        source.check_size(groups[-1].blocks, groups[-1].bars + 1, count_token or token)
    if len(groups) > 1:
        raise source.error(
            "has a '(' that is never closed", groups[-1].opening, "Add a ')', or remove the '('."
        )
    return groups[0].expand()


def _tokens(source: LayoutText) -> Iterator[Token]:
    for match in _TOKEN.finditer(source.text):
        if not match["cosmetic"]:
            yield Token(match[0], *match.span())


def _close(groups: list[_Group], token: Token, source: LayoutText) -> _Group:
    if len(groups) == 1:
        raise source.error("has a ')' that closes nothing", token, "Add a '(', or remove the ')'.")
    return groups.pop()


def _symbol(token: Token, source: LayoutText) -> Token:
    if token.text == "|":
        return token
    if letter := _LETTERS.get(token.text.lower()):
        return token._replace(text=letter)
    if token.text == "*":
        raise source.error(
            "has a '*' with nothing to repeat", token, "Put a block or a (group) before it: t*4."
        )
    if token.text.isdecimal():
        raise source.error(
            "has a number with no '*' before it", token, "Write a repeat as t*4 or (tt|)*4."
        )
    raise source.error(
        f"has an unknown character, {source.quote(token)}",
        token,
        "Use E (embedding), t (decoder layer), m (multi-token prediction), L (loss) and | between"
        " stages, as in 'Et*3|t*3L'; or 'even', or 'auto'.",
    )


def _repeat_count(ahead: list[Token], source: LayoutText) -> tuple[int, Token | None]:
    """Take `*n` if it comes next. Without one, the count is 1."""
    if not ahead or ahead[-1].text != "*":
        return 1, None
    star = ahead.pop()
    if not ahead or not ahead[-1].text.isdecimal():
        raise source.error("has a '*' with no count", star, "Put a whole number after it: t*4.")
    number = ahead.pop()
    if ahead and ahead[-1].text.isdecimal():
        raise source.error(
            "has an ambiguous count",
            number._replace(end=ahead[-1].end),
            "Write the count as one number, with no comma or space in it.",
        )
    if ahead and ahead[-1].text == "*":
        raise source.error(
            "has an ambiguous repeat: one '*' follows another",
            ahead[-1],
            "Multiply the counts, or add parentheses: (tt)*6 or ((tt)*2)*3.",
        )
    return whole_number(number.text), number


def whole_number(digits: str) -> int:
    """Parse a count. Very long numbers, which `int` refuses, become a value past every limit."""
    digits = digits.lstrip("0") or "0"
    return int(digits) if len(digits) < 10 else 10 * MAX_BLOCKS
