"""Reads `parallel.layout`: a string such as `Et*3|(tt|)*2,tL`, or a list of stages.

Both become one token for each block and each `|`, which the same rules then check.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from model.layout.stages import MAX_BLOCKS, MAX_STAGES, Layout
from support.errors import UserError
from support.text import counted, shown

_MAX_CHARACTERS = 65_536
_MAX_LEVELS = 16
_EXCERPT = 44  # characters shown on each side of a fault
# Spaces, the invisible marks that editors add, and quotes that a shell left over.
_IGNORED = r"\s\u200b\ufeff'\"`\u2018\u2019\u201c\u201d"


class _Token(NamedTuple):
    text: str
    match: re.Match[str] | None = None  # where it stands in a string


def parse_layout(
    value: str | Sequence[object],
    pp: int,
    num_layers: int | None = None,
    mtp_layers: int | None = None,
) -> Layout:
    """Read a string, a list or a list's text. The layer counts, where given, must agree with it."""
    if not isinstance(value, str):
        tokens = _read_list(value)
    elif len(value) > _MAX_CHARACTERS:
        raise _error(
            f"is longer than {_MAX_CHARACTERS:,} characters",
            "Shorten it with repeats, as in 'Et*3|(tt|)*29L'.",
        )
    elif re.match(rf"[{_IGNORED}\\]*[\[{{]", value):
        tokens = _read_list(_list_from_text(value))
    else:
        tokens = _read_string(value)
    _check_order(tokens)
    _check_halves(tokens)
    _check_count(tokens, "tf", "decoder layer", "model.num_layers", num_layers)
    _check_count(tokens, "m", "multi-token-prediction layer", "model.mtp_layers", mtp_layers)
    _check_divisible(tokens, pp)
    return Layout.of("".join(token.text for token in tokens))


def _error(problem: str, way_out: str, at: _Token | None = None) -> UserError:
    """For a token of a string, the message shows its line with carets under it."""
    if not (at and at.match):
        return UserError(f"parallel.layout {problem}\n{way_out}")
    text, (start, end) = at.match.string, at.match.span()
    if "\n" in text.strip():
        line = 1 + text.count("\n", 0, start)
        problem += f" (line {line})"
    before, after = text[:start].rpartition("\n")[2], re.split(r"\r?\n", text[end:])[0]
    before = before if len(before) <= _EXCERPT else f"...{before[-_EXCERPT:]}"
    before, fault, after = (
        shown(part.replace("\t", " ")) for part in (before, _cut(at.match[0]), _cut(after))
    )
    carets = " " * len(before) + "^" * len(fault)
    return UserError(f"parallel.layout {problem}\n  {before}{fault}{after}\n  {carets}\n{way_out}")


def _cut(text: str) -> str:
    return text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}..."


def _check_size(blocks: int, stages: int, at: _Token | None = None) -> None:
    if stages > MAX_STAGES:
        raise _error(f"has more than {MAX_STAGES:,} stages", "Use fewer stages.", at)
    if blocks > MAX_BLOCKS:
        raise _error(f"has more than {MAX_BLOCKS:,} blocks", "Use fewer layers.", at)


# Strings

_LETTERS = {letter.lower(): letter for letter in "EtafmL|"}
_TOKEN = re.compile(
    # Backslashes are ignored where a shell would have needed them.
    rf"(?P<ignored>[,{_IGNORED}]+|\\+(?=[|()*,{_IGNORED}]))|\d+(?:[,{_IGNORED}]+\d+)*|\\+|.",
    re.DOTALL,
)


@dataclass
class _Group:
    """Tokens and inner groups with their repeat counts. Its size is known without expanding it."""

    opening: _Token | None = None
    parts: list[tuple["_Token | _Group", int]] = field(default_factory=list)
    blocks: int = 0
    bars: int = 0

    def add(self, part: "_Token | _Group", count: int) -> None:
        if isinstance(part, _Group):
            blocks, bars = part.blocks, part.bars
        else:
            blocks, bars = (0, 1) if part.text == "|" else (1, 0)
        self.blocks += blocks * count
        self.bars += bars * count
        if count:
            self.parts.append((part, count))

    def expand(self) -> list[_Token]:
        tokens = []
        for part, count in self.parts:
            tokens += (part.expand() if isinstance(part, _Group) else [part]) * count
        return tokens


def _read_string(text: str) -> list[_Token]:
    ahead = [_Token(match[0], match) for match in _TOKEN.finditer(text) if not match["ignored"]]
    ahead.reverse()  # so that pop() gives the next token
    groups = [_Group()]
    while ahead:
        token = ahead.pop()
        if token.text == "(":
            if len(groups) > _MAX_LEVELS:
                problem = f"is nested more than {_MAX_LEVELS} levels deep"
                raise _error(problem, "Use fewer brackets.", token)
            groups.append(_Group(token))
            continue
        if token.text == ")" and len(groups) == 1:
            raise _error("has a ')' that closes nothing", "Add a '(', or remove the ')'.", token)
        part = groups.pop() if token.text == ")" else _symbol(token)
        count, count_token = _repeat_count(ahead)
        groups[-1].add(part, count)
        _check_size(groups[-1].blocks, groups[-1].bars + 1, count_token or token)
    if unclosed := groups[-1].opening:
        raise _error("has a '(' that is never closed", "Add a ')', or remove the '('.", unclosed)
    return groups[0].expand()


def _symbol(token: _Token) -> _Token:
    if letter := _LETTERS.get(token.text.lower()):
        return token._replace(text=letter)
    if token.text == "*":
        way_out = "Put a block or a (group) before it: t*4."
        raise _error("has a '*' with nothing to repeat", way_out, token)
    if token.text[0].isdecimal():
        way_out = "Write a repeat as t*4 or (tt|)*4."
        raise _error("has a number with no '*' before it", way_out, token)
    raise _error(
        f"has an unknown character, '{shown(token.text[0])}'",
        "Use E (embedding), t (decoder layer), a and f (its halves), m (multi-token prediction), L"
        " (loss) and | between stages, as in 'Et*3|t*3L'; or 'even', or 'auto'.",
        token,
    )


def _repeat_count(ahead: list[_Token]) -> tuple[int, _Token | None]:
    """Take `*n` if it comes next. Without one, the count is 1."""
    if not ahead or ahead[-1].text != "*":
        return 1, None
    star = ahead.pop()
    if not ahead or not ahead[-1].text[0].isdecimal():
        raise _error("has a '*' with no count", "Put a whole number after it: t*4.", star)
    number = ahead.pop()
    if not number.text.isdecimal():
        way_out = "Write the count as one number, with no comma or space in it."
        raise _error("has an ambiguous count", way_out, number)
    if ahead and ahead[-1].text == "*":
        way_out = "Multiply the counts, or add parentheses: (tt)*6 or ((tt)*2)*3."
        raise _error("has an ambiguous repeat: one '*' follows another", way_out, ahead[-1])
    # `int` refuses very long numbers, and ten digits are already past every limit.
    return int(number.text.lstrip("0")[:10] or "0"), number


# Lists

_FORMS = (
    "Write a list of stages, as in [[embedding, decoder], [decoder, loss]] or"
    " [{stage: 0, modules: [embedding, layers.0]}, ...]."
)
_ALIASES = {
    "tok_embeddings": ["embedding"],
    "embed_tokens": ["embedding"],
    "output": ["lm_head"],
    "loss": ["norm", "lm_head"],
    "decoder": ["layers"],
}
# In the model's order. `L` is the norm and the head together, so the norm adds no block.
_KINDS = {"embedding": "E", "layers": "t", "mtp": "m", "norm": "", "lm_head": "L"}
_NUMBERED = ("layers", "mtp")


def _list_from_text(text: str) -> object:
    """A list as it is typed on a command line: JSON with optional quotes and trailing commas."""
    bare = re.sub(r", ?(?=[\]}])", "", re.sub(rf"[{_IGNORED}\\]+", " ", text))
    try:
        return json.loads(re.sub(r"[^\[\]{},: ]+", lambda word: json.dumps(word[0]), bare))
    except json.JSONDecodeError as error:
        rest = _cut(error.doc[error.pos :].replace('"', ""))
        place = f"'{rest}'" if rest else "its end"
        raise _error(f"is not a well-formed list at {place}", _FORMS) from None
    except RecursionError:
        raise _error(f"is nested more than {_MAX_LEVELS} levels deep", _FORMS) from None


def _read_list(value: object) -> list[_Token]:
    stages = _stages_in_order(value)
    _check_size(sum(map(len, stages)) - 1, len(stages))  # `norm` is no block
    counts = dict.fromkeys(_KINDS, 0)
    listed, tokens = [], []
    for number, stage in enumerate(stages):
        tokens.append(_Token("|"))
        for name in stage:
            for kind, module in _modules(name, counts):
                if kind == "norm" and number < len(stages) - 1:
                    raise _error(
                        f"has '{shown(name)}' before the last stage",
                        "The norm, the head and the loss run together: put them on the last stage.",
                    )
                counts[kind] += 1
                listed.append((module, f"has '{shown(_cut(name))}' on stage {number}"))
                if letter := _KINDS[kind]:
                    tokens.append(_Token(letter))
    _check_size(len(tokens) - len(stages), len(stages))

    layers = [f"{kind}.{index}" for kind in _NUMBERED for index in range(counts[kind])]
    for found, expected in zip_longest(listed, ["embedding", *layers, "norm", "lm_head"]):
        given, place = found or ("", "ends")
        if given != expected:
            raise _error(
                f"{place} where '{expected}' belongs" if expected else f"{place} after 'lm_head'",
                "Name each module once, in the model's order: embedding, layers.0 and up, mtp.0 "
                "and up, norm, lm_head.",
            )
    return tokens[1:]


def _stages_in_order(value: Any) -> list[Sequence[Any]]:
    if not _is_list(value) or not value:
        raise _error("is not a list of stages", _FORMS)
    if isinstance(value[0], Mapping):
        by_number = dict(map(_number_and_modules, value))
        for number in range(len(value)):
            if str(number) not in by_number:
                raise _error(
                    f"has no entry for stage {number}",
                    "Give each stage one entry, numbered from 0. An empty one is "
                    f"{{stage: {number}, modules: []}}.",
                )
        value = [by_number[str(number)] for number in range(len(value))]
    if not all(map(_is_list, value)):
        raise _error("has a stage that is not a list of names", _FORMS)
    return list(value)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _number_and_modules(entry: object) -> tuple[str, object]:
    fields = {str(key).lower(): entry[key] for key in entry} if isinstance(entry, Mapping) else {}
    if fields.keys() != {"stage", "modules"} or not isinstance(fields["stage"], int | str):
        raise _error(
            "has an entry that is not a 'stage' number and its 'modules'",
            "Write every entry as {stage: 0, modules: [embedding, layers.0]}.",
        )
    return str(fields["stage"]), fields["modules"]


def _modules(name: object, counts: dict[str, int]) -> list[tuple[str, str]]:
    """The kind and full name of each module that a name stands for."""
    if not isinstance(name, str):
        raise _error("has a stage that is not a list of names", _FORMS)
    word = name.strip().lower()
    if numbered := re.fullmatch(r"(layers|mtp)\.\d+", word):
        return [(numbered[1], word)]
    if word in (*_ALIASES, "embedding", "mtp", "norm", "lm_head"):
        # Megatron's `decoder` and `mtp` mean the next layer of their kind.
        kinds = _ALIASES.get(word, [word])
        return [(kind, f"{kind}.{counts[kind]}" if kind in _NUMBERED else kind) for kind in kinds]
    if "*" in word or "?" in word:
        raise _error(
            f"has a wildcard, '{shown(_cut(name))}'",
            "Name each module (layers.0, layers.1), or repeat blocks in a string: 'Et*4|t*4L'.",
        )
    raise _error(
        f"has an unknown name, '{shown(_cut(name))}'",
        "Use embedding, layers.N, mtp.N, norm and lm_head; or embedding, decoder, mtp and loss.",
    )


# Rules for both


def _check_order(tokens: list[_Token]) -> None:
    """Without its bars, a layout is `E`, any decoder layers, any number of `m`, and `L`."""
    if not tokens:
        raise _error("is empty", "Give a layout such as 'Et*3|t*3L', or 'even', or 'auto'.")
    if tokens[0].text != "E":
        raise _error(
            "does not start with the embedding",
            "Put E, the embedding, first on the first stage.",
            next((token for token in tokens if token.text == "E"), tokens[0]),
        )
    if tokens[-1].text != "L":
        raise _error(
            "does not end with the loss",
            "Put L, the loss, last on the last stage, with no '|' after it.",
            next((token for token in tokens if token.text == "L"), tokens[-1]),
        )
    after_mtp = False
    for token in tokens[1:-1]:
        if token.text == "E":
            raise _error("has a second embedding", "Keep only the first E.", token)
        if token.text == "L":
            raise _error("has a loss before its end", "Keep only the last L.", token)
        if token.text in "taf" and after_mtp:
            problem = "has a decoder layer after a multi-token-prediction layer"
            raise _error(problem, "Put every t before the first m.", token)
        after_mtp |= token.text == "m"


def _check_halves(tokens: list[_Token]) -> None:
    for before, after in pairwise(token for token in tokens if token.text != "|"):
        if (before.text == "a") != (after.text == "f"):
            raise _error(
                "has half a decoder layer without its other half",
                "Cut a t into a (attention) and f (feed-forward), as in 'Eta|ftL'.",
                before if before.text == "a" else after,
            )


def _check_count(
    tokens: list[_Token], letters: str, name: str, key: str, wanted: int | None
) -> None:
    found = [token for token in tokens if token.text in letters]
    if wanted is None or len(found) == wanted:
        return
    too_many = len(found) > wanted
    raise _error(
        f"has {counted(len(found), name)}, but the model has {wanted} ({key})",
        f"{'Remove' if too_many else 'Add'} {counted(abs(len(found) - wanted), name)}"
        f" ('{letters[0]}'), or set parallel.layout=even.",
        found[wanted] if too_many else (found or tokens)[-1],
    )


def _check_divisible(tokens: list[_Token], pp: int) -> None:
    bars = [token for token in tokens if token.text == "|"]
    stages = len(bars) + 1
    if not (left_over := stages % pp):
        return
    divisors = [n for n in range(2, stages + 1) if stages % n == 0] or [1]
    nearest = sorted(sorted(divisors, key=lambda n: abs(n - pp))[:2])
    remove = f" or remove {left_over}" if stages > pp else ""
    raise _error(
        f"has {counted(stages, 'stage')}, which parallel.pp={pp} does not divide",
        f"Add {counted(pp - left_over, 'stage')}{remove} (a stage may be empty),"
        f" or set parallel.pp to {' or '.join(map(str, nearest))}.",
        bars[-left_over] if stages > pp else tokens[-1],
    )
