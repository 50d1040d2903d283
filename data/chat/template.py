"""A model's chat template: where it is kept, the text that it makes, and how it ends a reply."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from data.chat.conversation import Message
from data.reading.fields import BadRecord
from data.reading.files import SHIPPED, shipped_file
from data.reading.text import read_text
from data.tokenizing.tokenizer import HuggingFaceTokenizer, Tokenizer
from data.tokenizing.tokenizer_files import (
    MORE_TEMPLATES,
    OLD_TEMPLATE,
    SETTINGS,
    TEMPLATE,
    Files,
    json_in,
)
from support.errors import UserError
from support.text import shown

SETTING = "data.chat_template"
CHATML = f"{SHIPPED}chatml.jinja"
# The same file must give the same tokens tomorrow. This is the date in Llama 3.1's template.
TODAY = datetime(2024, 7, 26)
TAGS = "pipeloom_tags"  # a variable: the two texts to write around each generation block
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MAX_STEPS, _MAX_BYTES = 1_000_000, 2**27  # a rendering's loop steps and calls; one value's size


class ChatTemplate:
    """The template in the file `path`, or else the tokenizer's, or else the one that ships.

    `setting` names `path` in errors.
    """

    def __init__(self, tokenizer: Tokenizer, path: str | None, setting: str = SETTING) -> None:
        stored = {} if path else _stored(tokenizer.files(), tokenizer.name)
        self.path = path = None if stored else path or CHATML
        self.tokenizer, self.setting = full_tokenizer(tokenizer), setting
        self.name = shown(path or tokenizer.name)
        found = _read(path, setting) if path else stored
        self.sources = {name: found[name] for name in ("default", "tool_use") if name in found}
        if "default" not in self.sources:
            raise UserError(
                f"{self.name} has no default chat template\n"
                f"Set {setting} to {CHATML}, which suits any model, or to a template's file."
            )
        self._sandbox = _Sandbox()
        try:
            self._compiled = {name: self._sandbox.load(text) for name, text in self.sources.items()}
        except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise UserError(
                f"the chat template of {self.name} is broken in line "
                f"{getattr(error, 'lineno', 1)}: {shown(error)}\n"
                f"Mend it, or set {setting} to another."
            ) from None
        self.has_tags = any(map(_GENERATION_TAG.search, self.sources.values()))
        texts = {number: text for text, number in tokenizer.vocabulary.items()}
        self.named_tokens = {role: texts[number] for role, number in tokenizer.named_ids.items()}
        facts = json.dumps([self.sources, self.named_tokens], sort_keys=True)
        self.fingerprint = hashlib.sha256(facts.encode()).hexdigest()[:32]

    def render(
        self, messages: list[Message], variables: dict[str, Any], prompt: bool = False
    ) -> str:
        """With `prompt`, the text ends in the header of the next reply."""
        for_tools = "tools" in variables and "tool_use" in self._compiled
        template = self._compiled["tool_use" if for_tools else "default"]
        given = {"tools": None, "documents": None, **self.named_tokens, **variables}
        given["add_generation_prompt"] = prompt
        # Some templates look through all the messages for each of them.
        self._sandbox.steps_left = _MAX_STEPS + 2 * len(messages) ** 2
        try:
            try:
                return template.render(given, messages=messages)
            except TypeError:  # a few templates join a call's arguments to their text
                return template.render(given, messages=list(map(_with_json_arguments, messages)))
        except _Runaway as error:
            raise UserError(
                f"the chat template of {self.name} {error}\n"
                f"Mend it, or set {self.setting} to another, such as {CHATML}."
            ) from None
        except Exception as error:  # a template can raise anything
            raise self.refusal(f"fails on it: {shown(error)[:300]}") from None

    def refusal(self, problem: str) -> BadRecord:
        return BadRecord(
            f"the chat template of {self.name} {problem}\n"
            f"Mend or remove the conversation, or set {self.setting} to a template that fits it. "
            f"{CHATML} has system messages, tools and reasoning."
        )


def full_tokenizer(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """The tokenizer in a form that can also decode, and report its tokens' character offsets."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    return HuggingFaceTokenizer(tokenizer.name, tokenizer.files())


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls} if calls else message


def _read(name: str, setting: str) -> dict[str, str]:
    path = shipped_file(name) or Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"the chat template {shown(name)[:200]} is not a file\n"
            f"Set {setting} to the path of a file that holds the template, or to {CHATML}."
        )
    try:
        with path.open("rb") as file:
            text = "".join(read_text(file, path))
    except OSError as error:
        raise UserError(
            f"cannot read {shown(name)}: {error.strerror}\nCheck its permissions."
        ) from None
    if path.suffix.lower() == ".json":
        return _in_settings({path.name: text.encode()}, path.name, name)
    return {"default": text} if text.strip() else {}


def _stored(files: Files, name: str) -> dict[str, str]:
    """The tokenizer's templates by name. As in transformers, .jinja files win over the settings."""
    own = {PurePath(file).stem: file for file in files if file.startswith(f"{MORE_TEMPLATES}/")}
    own |= {"default": TEMPLATE} if TEMPLATE in files else {}
    sources = {key: files[file].decode() for key, file in own.items()}
    return sources or _in_settings(files, SETTINGS, name) or _in_settings(files, OLD_TEMPLATE, name)


def _in_settings(files: Files, file: str, name: str) -> dict[str, str]:
    found = json_in(files, file, name).get("chat_template")
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {str(key): text for key, text in named.items() if text and isinstance(text, str)}


# How a template ends a reply

_QUESTION, _ANSWER, _THOUGHT = "pipeloomasked", "pipeloomsaid", "pipeloomthought"
_USER = {"role": "user", "content": _QUESTION}
_REPLY = {"role": "assistant", "content": _ANSWER}
_ID = "call00000"  # Mistral's templates want nine characters
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {"x": _ANSWER}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": _ID, "content": _QUESTION}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of `texts`, longest first like a tokenizer. With none, it never matches."""
    ordered = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


class Endings:
    """The texts that end a reply: a control token, or plain text if the template has none.

    They are found by rendering a few conversations that are made for the purpose.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._controls = {text for text in template.tokenizer.added_tokens() if text.strip()}
        self._pieces = re.compile(f"{any_of(self._controls).pattern}|.", re.DOTALL)
        try:
            gap, tail, shared = self._around(_REPLY, _USER)
            self.has_prompt = self._render([_USER], prompt=True) != self._render([_USER])
        except BadRecord as error:
            raise self._unusable(str(error).splitlines()[0]) from None
        # `middle` ends a reply inside a conversation, and `last` at its end. GLM writes nothing at
        # the end, because the next role's token ends a turn.
        self.middle = self._ending(gap, shared)
        own = self._ending(tail, shared)
        self.last = own or self.middle
        if not self.last:
            raise self._unusable(f"the chat template of {template.name} has no end to a reply")
        self.call = self.last
        with suppress(BadRecord):  # the template does not support tool calls
            self.call = self._call_ending(by_next_role=not own) or self.last
        self.of_replies = any_of([self.middle, self.last])
        self.of_calls = any_of([self.middle, self.last, self.call])

    def stop_ids(self) -> list[int]:
        """The ids at which generation should stop.

        `middle` is left out if it also ends the reasoning, as in gpt-oss.
        """
        inner = ""
        with suppress(BadRecord):
            text = self._render(
                [_USER, _REPLY | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}]
            )
            inner = text.partition(_THOUGHT)[2].partition(_ANSWER)[0]
        ends = [self.last, self.call, *([] if self.middle in inner else [self.middle])]
        vocabulary = self._template.tokenizer.vocabulary
        return [vocabulary[end] for end in dict.fromkeys(ends) if end in self._controls]

    def turn_tokens(self) -> set[str]:
        """The added tokens that the template writes around turns. Replies may hold `<think>`."""
        pieces = self._pieces.findall(self._render([_USER, _REPLY, _USER]))
        return {piece for piece in self._controls.intersection(pieces) if "think" not in piece}

    def _around(self, reply: Message, answer: Message) -> tuple[list[str], list[str], list[str]]:
        """What follows a reply before another message, what follows the last, and their prefix."""
        followed, last = self._render([_USER, reply, answer]), self._render([_USER, reply])
        if _ANSWER not in last:
            raise self._template.refusal("leaves out the replies")
        gap = self._pieces.findall(followed.partition(_ANSWER)[2].partition(_QUESTION)[0])
        tail = self._pieces.findall(last.rpartition(_ANSWER)[2])
        same = takewhile(lambda pair: pair[0] == pair[1], zip(gap, tail, strict=False))
        return gap, tail, [piece for piece, _ in same]

    def _ending(self, pieces: list[str], shared: list[str]) -> str:
        if run := list(takewhile(self._controls.__contains__, self._from_control(shared))):
            eos = self._template.named_tokens.get("eos_token")
            return eos if eos in run else run[-1]  # Cohere closes a response, and then the turn
        words = "".join(shared)
        rest = [piece for piece in pieces[len(shared) :] if piece.strip()]
        return rest[0] if rest and rest[0] in self._controls else words.strip() or words

    def _call_ending(self, by_next_role: bool) -> str:
        gap, tail, shared = self._around(_CALLING, _RESULT)
        if self.last in "".join(tail):
            return self.last
        pieces = self._from_control(gap[len(shared) :] if by_next_role else tail[::-1])
        return pieces[0] if pieces else ""

    def _from_control(self, pieces: list[str]) -> list[str]:
        first = next((at for at, piece in enumerate(pieces) if piece in self._controls), None)
        return [] if first is None else pieces[first:]

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._template.render(messages, {}, prompt)
        except BadRecord:  # the template may require a system message
            return self._template.render(
                [{"role": "system", "content": "."}, *messages], {}, prompt
            )

    def _unusable(self, problem: str) -> UserError:
        return UserError(
            f"even for one question and reply, {problem}\nSet {self._template.setting} to a "
            "template that writes each message's content, and a token that ends it."
        )


# Jinja


class _Runaway(Exception):
    """A template has passed a limit of time or memory."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja as transformers sets it up, with limits, since templates are other people's code."""

    intercepted_binops = frozenset("*")

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        self.filters |= {"tojson": _to_json, "_counted": self._counted, "_bounded": _bounded}
        self.globals |= {"raise_exception": _refuse, "strftime_now": _date, TAGS: ("", "")}
        self.steps_left = _MAX_STEPS

    def load(self, source: str) -> Template:
        return self.from_string(_AddLimits().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in (left, right), (right, left):
            if isinstance(value, str | list) and isinstance(times, int):
                _check_size(len(value) * times)
        return _bounded(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins the output of a template, a macro or a block with this."""
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > _MAX_BYTES:
                _check_size(size)
        return "".join(kept)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise _Runaway(f"does not finish within the limit of {_MAX_STEPS:,} steps")


class _AddLimits(NodeTransformer):
    """Counts the steps of each loop, and checks the size of each value that can grow."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.Filter):
            return nodes.Filter(node, "_bounded", [], [], None, None, lineno=node.lineno)
        return node


def _bounded(value: Any) -> Any:
    _check_size(sys.getsizeof(value))
    return value


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise _Runaway(f"builds a value beyond the limit of {_MAX_BYTES >> 20} MiB")


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [nodes.Name(TAGS, "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _enclose(self, tags: tuple[str, str], caller: Callable[[], str]) -> str:
        return tags[0] + caller() + tags[1]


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
