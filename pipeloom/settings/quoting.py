"""Users' text in Hydra's override grammar, in both directions.

Users type layouts and paths as they are, where Hydra would want quotes. The commands that we print
give the same values back.
"""

import re
import sys
from pathlib import Path
from typing import Any, get_origin

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

from conf.schema import OPTIONS, Config
from conf.values import walk
from support.text import shell_line
from training.saved_config import escaped

KEY_TYPES: dict[str, object] = {key: field.type for key, _, field in walk(Config())}


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in KEY_TYPES)


def is_option(key: str) -> bool:
    """Whether a key is under `options`, whose names a family, a part or an objective defines."""
    return f"{key}.".startswith(OPTIONS)


def is_text(key: str) -> bool:
    return KEY_TYPES.get(key) in (str, str | None)


def holds_text(key: str) -> bool:
    """Text, a list of texts, or the path of a source with a weight."""
    sources = key in ("data.sources", "data.sources.path")
    return sources or is_text(key) or KEY_TYPES.get(key) == list[str]


# In a layout a comma is cosmetic, but after its end it can only start the next one of a sweep.
# That starts with E, with the e of `even`, with the a of `auto`, or as a list.
_NEXT_LAYOUT = re.compile(r"(?:(?<=[Ll])|(?<=even)|(?<=auto)|(?<=\]\]))['\"]?,\s*(?=['\"]?[Eea[])")
_IN_QUOTES = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A bracket, or all up to the next one or a comma. Quotes, ${...}, \, and range(1,3) stay whole.
_TOKEN = re.compile(
    r"(?P<opens>[\[{]|\s*choice\s*\()|(?P<closes>[\]})])"
    rf"|(?:{_IN_QUOTES}|\$\{{[^}}]*\}}|\\.|\w+\s*\([^)]*\)|[^\[\]{{}}),])+",
    re.DOTALL,
)
# Finds words that start with *, & or !, which YAML would read as an alias, anchor or tag.
_YAML_MARK = re.compile(rf"([\[,:]\s*)(?:{_IN_QUOTES}|(?P<word>[*&!][^,\]}}]*))")
# Hydra needs no space in {path:x}.
_SOURCE_FIELD = re.compile(rf"(?<=[\[,:\s])(?:{_IN_QUOTES})|([{{,]\s*(?:path|weight):)")
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
# Text that needs no quotes: a name, a schedule such as 1f1b, or a path.
_PLAIN = re.compile(r"(?!(null|true|false|inf|nan)$)([a-z]|\df|\.{0,2}/)[\w/.-]*", re.ASCII | re.I)
# Every key in these sections has a type, so OmegaConf converts a quoted value back.
_TYPED_SECTIONS = ("data", "checkpoint", "wandb", "run")


def quote_value(key: str, value: str, kind: Any, multirun: bool) -> str:
    """`value` as Hydra must see it, for a key of this type."""
    if value == "null" or (value.startswith("${") and _parses(value)):
        return _words_as_text(key, value)
    if key == "parallel.layout":
        listed = value.lstrip("'\"").startswith("[") and not re.search(r"\]\]['\"]?,", value)
        layouts = _NEXT_LAYOUT.split(value) if multirun and not listed else [value]
        return ",".join(map(_quoted, layouts))
    if value.startswith(("'", '"')):
        return _words_as_text(key, value)
    if kind == list[int] | None:
        kind = list[int]
    if kind in (str, str | None) and not (multirun and "," in value and _parses(value)):
        return _quoted(value)
    if get_origin(kind) is list and not value.startswith("["):
        if value.startswith("{") or "," in value:  # a forgotten bracket, or a sweep of single items
            items = _from_yaml(f"[{value}]")
            return ",".join(spelled([item]) for item in items) if multirun else spelled(items)
        return spelled([value])
    if get_origin(kind) is list and not _parses(value):
        return spelled(_from_yaml(value))
    return _words_as_text(key, value)


def as_typed(key: str, value: Any) -> str:
    """What to type after `key=` for this value. Interpolations in it stay interpolations."""
    if key == "parallel.layout" and isinstance(value, str | QuotedString):
        return value if isinstance(value, str) else value.text  # quotes would become part of it
    return spelled(value)


def spelled(value: Any) -> str:
    """Spell a value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spelled(item)}" for name, item in value.items()) + "}"
    if value is None or isinstance(value, int | float):
        return "null" if value is None else str(value).lower()
    text = value.text if isinstance(value, QuotedString) else str(value)
    return text if _PLAIN.fullmatch(text) else _quoted(text)


def _words_as_text(key: str, value: str) -> str:
    """Quote the words in a list or a sweep, or Hydra would turn the text 1.10 into 1.1."""
    if not (holds_text(key) or key in _TYPED_SECTIONS):
        return value
    brackets: list[str] = []

    def quote(token: re.Match[str]) -> str:
        if token["opens"]:
            brackets.append(token[0])
        elif token["closes"]:
            del brackets[-1:]
        start = token[0].find(":") + 1 if brackets[-1:] == ["{"] else 0
        field, word = token[0][:start], token[0][start:].strip()
        kept = field.strip(" :") == "weight" or (word == "null" and brackets[-1:] != ["["])
        return token[0] if kept or not _WORD.fullmatch(word) else field + _quoted(word)

    return _TOKEN.sub(quote, value)


def _parses(value: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([f"key={value}"])
    except OverrideParseException:
        return False
    return True


def _from_yaml(text: str) -> list[Any]:
    """Parse a YAML list, keeping every item as text except the weights."""

    def quote(match: re.Match[str]) -> str:
        word = (match["word"] or "").rstrip().replace("'", "''")
        return f"{match[1]}'{word}'" if word else match[0]

    text = _SOURCE_FIELD.sub(lambda match: f"{match[0]} " if match[1] else match[0], text)
    try:
        items: list[Any] = yaml.load(_YAML_MARK.sub(quote, text), yaml.BaseLoader)
        for item in items:
            if isinstance(item, dict) and isinstance(weight := item.get("weight"), str):
                item["weight"] = yaml.safe_load(weight)
    except yaml.YAMLError as error:
        raise ValueError("it is not a list; write [a, 'b c', {path: d, weight: 2}]") from error
    return items


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()


def override(key: str, value: Any) -> str:
    """The word that sets `key` to exactly this text, path, number or list."""
    return f"{key}={as_typed(key, escaped(value))}"


def resume_command(arguments: list[str], run_dir: Path) -> str:
    """`arguments` are those of a Request."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["pipeloom", "train"]
    keys = [argument.lstrip("+").partition("=")[0] for argument in arguments]
    replaced = ("run.dir", "train.exit_at_step")
    kept = [word for word, key in zip(arguments, keys, strict=True) if key not in replaced]
    if "train.exit_at_step" in keys and ("--config-dir" in keys or "train" in keys):
        kept.append("train.exit_at_step=null")  # the user's files may set it too
    return shell_line([*program, *kept, override("run.dir", run_dir)])
