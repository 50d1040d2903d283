"""Jinja as transformers sets it up for chat templates, which are other people's code."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# The same file must give the same tokens tomorrow. This is the date in Llama 3.1's template.
TODAY = datetime(2024, 7, 26)
TAGS = "pipeloom_tags"  # a variable: the two texts to write around each generation block


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [nodes.Name(TAGS, "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _enclose(self, tags: tuple[str, str], caller: Callable[[], str]) -> str:
        return tags[0] + caller() + tags[1]


def compile_template(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _date, TAGS: ("", "")}
    return sandbox.from_string(source)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's tojson, which sorts the keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _date(pattern: str) -> str:
    return TODAY.strftime(pattern)
