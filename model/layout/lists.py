"""Read a layout written as a list into the names on each stage.

A list from a config file is first written out as text. So it takes the same way as one typed on a
command line, and errors have a place to point at.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from conf.errors import UserError
from conf.moves import released_names
from model.layout.strings import whole_number
from model.layout.text import MAX_BLOCKS, MAX_LEVELS, MAX_STAGES, QUOTES, SPACE, LayoutText, Token

__getattr__ = released_names(__name__)

_WORD = rf"[^\[\]{{}},:{SPACE}{QUOTES}\\]+"
_TOKEN = re.compile(rf"[\[\]{{}},:]|<[^<>]*>|{_WORD}")  # quotes mean nothing here
_CLOSING = {"[": "]", "{": "}"}
_FORMS = (
    "Write a list of stages, as in [[embedding, decoder], [decoder, loss]] or"
    " [{stage: 0, modules: [embedding, layers.0]}, ...]."
)


class ListedStage(NamedTuple):
    opening: Token
    names: list[Token]


class _Node(NamedTuple):
    token: Token  # a word or an opening bracket
    children: list["_Node"]  # of a mapping: key, value, key, value...


def is_list(text: str) -> bool:
    first = _TOKEN.search(text)
    return first is not None and first[0] in _CLOSING


def as_text(value: object) -> str:
    most = 3 * MAX_BLOCKS  # a YAML file can alias a small list into a vast one
    pieces = list(islice(_write(value, 1), most + 1))
    if len(pieces) > most:
        raise UserError(
            f"parallel.layout has more than {MAX_STAGES:,} stages or {MAX_BLOCKS:,} blocks\n"
            "Use fewer stages or layers."
        )
    return "".join(pieces)


def _write(value: object, level: int) -> Iterator[str]:
    if isinstance(value, str) or not isinstance(value, Mapping | Sequence):
        yield _write_word(value)
        return
    opening = "{" if isinstance(value, Mapping) else "["
    yield opening
    for index, item in enumerate(value if level <= MAX_LEVELS else ()):
        if index:
            yield ", "
        if isinstance(value, Mapping):
            yield f"{_write_word(item)}: "
            item = value[item]
        yield from _write(item, level + 1)
    yield _CLOSING[opening]


def _write_word(value: object) -> str:
    """Angle brackets keep an empty name, or one with punctuation, in one piece for its error."""
    word = str(value).strip()
    return word if re.fullmatch(_WORD, word) else f"<{re.sub('[<>]', '?', word)}>"


def read_list(source: LayoutText) -> list[ListedStage]:
    """The stages in pipeline order."""
    ahead = [Token(match[0], *match.span()) for match in _TOKEN.finditer(source.text)][::-1]
    root = _read_node(ahead, 1, source)
    if ahead:
        raise source.error("goes on after the end of its list", ahead[-1], _FORMS)
    if root.token.text != "[" or not root.children:
        raise source.error("is not a list of stages", root.token, _FORMS)
    entries = root.children
    source.check_size(0, len(entries), entries[min(MAX_STAGES, len(entries) - 1)].token)
    if entries[0].token.text == "{":
        entries = _in_stage_order(entries, source)
    return [_stage(entry, source) for entry in entries]


def _read_node(ahead: list[Token], level: int, source: LayoutText) -> _Node:
    node = _Node(ahead.pop(), [])
    if node.token.text in ("]", "}", ",", ":"):
        raise source.error(f"has an unexpected '{node.token.text}'", node.token, _FORMS)
    if closing := _CLOSING.get(node.token.text):
        source.check_depth(level, node.token)
        while ahead and ahead[-1].text != closing:
            node.children.append(_read_node(ahead, level + 1, source))
            separator = ":" if closing == "}" and len(node.children) % 2 else ","
            if ahead and ahead[-1].text == separator:
                ahead.pop()
            elif ahead and (separator == ":" or ahead[-1].text != closing):
                raise source.error(f"needs a '{separator}' here", ahead[-1], _FORMS)
        if not ahead:
            raise source.error(
                f"has a '{node.token.text}' that is never closed", node.token, f"Add a '{closing}'."
            )
        ahead.pop()
    return node


def _in_stage_order(entries: list[_Node], source: LayoutText) -> list[_Node]:
    """The `modules` of entries `{stage: n, modules: [...]}`, sorted by n."""
    stages: dict[int, tuple[Token, _Node]] = {}
    for entry in entries:
        at, modules = _fields(entry, source)
        number = whole_number(at.text)
        if number in stages:
            raise source.error(f"lists stage {number} twice", at, "Give each stage one entry.")
        stages[number] = at, modules
    for expected, number in enumerate(sorted(stages)):
        if number != expected:
            raise source.error(
                f"has no entry for stage {expected}",
                stages[number][0],
                f"Number the stages from 0. An empty one is {{stage: {expected}, modules: []}}.",
            )
    return [stages[number][1] for number in range(len(stages))]


def _fields(entry: _Node, source: LayoutText) -> tuple[Token, _Node]:
    keys = [key.token.text.lower() for key in entry.children[::2]]
    if entry.token.text != "{" or len(entry.children) != 4 or set(keys) != {"stage", "modules"}:
        raise source.error(
            "has an entry whose keys are not 'stage' and 'modules'",
            entry.token,
            "Write every entry as {stage: 0, modules: [embedding, layers.0]}.",
        )
    fields = dict(zip(keys, entry.children[1::2], strict=True))
    number = fields["stage"].token
    if not number.text.isdecimal():
        raise source.error(
            f"has {source.quote(number)} for a stage number", number, "Number the stages from 0."
        )
    return number, fields["modules"]


def _stage(entry: _Node, source: LayoutText) -> ListedStage:
    if entry.token.text != "[":
        raise source.error("has a stage that is not a list of names", entry.token, _FORMS)
    for child in entry.children:
        if child.token.text in _CLOSING:
            raise source.error("has a bracket where a name should be", child.token, _FORMS)
    return ListedStage(entry.token, [child.token for child in entry.children])
