"""A conversation as a chat template takes it, built from a record in the standard form.

Stored runs depend on these rules (see data/migrations.py), so new ones go into dialects.py.
"""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from data.reading.fields import BadRecord, Record, plain_key
from support.text import shown, some

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{role: role for role in ("developer", "environment", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
LIST_KEYS = ("messages", "conversations", "conversation")  # each holds a list of messages
# The keys of the standard form. Of several shapes, the first that matches wins.
SHAPES = (*((key,) for key in LIST_KEYS), ("prompt", "completion"), ("instruction", "output"))
CALL_ROLES = ("function_call", "tool_call")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
TEXT_PARTS = ("text", "input_text", "output_text")
_MESSAGE_EXAMPLE = 'Write each message like {"role": "user", "content": "..."}.'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # each has a role, and a string as its content
    trained: list[int]  # the indexes of the replies to train on; none if the record is left out
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools
    calls: tuple[int, ...] = ()  # the indexes of the messages that are only a tool call

    def as_json(self) -> str:
        return json.dumps([self.messages, self.variables], ensure_ascii=False, default=str)


class _Turn(NamedTuple):
    message: Message
    trains: bool
    is_call: bool = False  # it has a role for tool calls, and nothing but the call


def shape_of(names: Iterable[str]) -> tuple[str, ...] | None:
    keys = set(map(plain_key, names))
    return next((shape for shape in SHAPES if keys.issuperset(shape)), None)


def present_fields(record: Record) -> Record:
    present = {key: value for key, value in record.items() if not is_absent(value)}
    fields = {plain_key(key): value for key, value in present.items()}
    if len(fields) < len(present):
        raise BadRecord(f"two keys differ only in case: {some(list(record))}\nKeep one of them.")
    return fields


def messages_in(fields: Record) -> Iterator[Message]:
    key = (shape_of(fields) or ("instruction" if "output" in fields else "prompt",))[0]
    if key == "instruction":
        yield from history_in(fields)
        asked = [as_text(fields.get(key)) for key in ("instruction", "input")]
        yield from _exchange("\n".join(filter(None, asked)), fields.get("output"))
    elif key == "prompt":
        yield from (each | {"loss": False} for each in _side(fields.get("prompt", ""), "user"))
        yield from _side(fields.get("completion", []), "assistant")
    else:
        yield from _listed(parse_json(fields[key], list, key))


def assemble(fields: Record, messages: Iterable[Message]) -> Conversation:
    turns = list(map(_as_turn, messages))
    if system := as_text(fields.get("system")):
        if not turns or turns[0].message["role"] != "system":
            turns.insert(0, _Turn({"role": "system", "content": system}, trains=False))
        elif turns[0].message["content"] != system:
            raise BadRecord("its key system differs from its system message\nKeep one of them.")
    trained = [index for index, turn in enumerate(turns) if turn.trains]
    if not trained:
        raise BadRecord(
            "the conversation has no reply to train on\n"
            "Remove it, or give it a message with the role assistant and no weight of 0."
        )
    calls = tuple(index for index, turn in enumerate(turns) if turn.is_call)
    return Conversation(
        [turn.message for turn in turns], trained, template_variables(fields), calls
    )


def history_in(fields: Record) -> Iterator[Message]:
    for pair in parse_json(fields.get("history") or [], list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord('history is no list of pairs\nWrite it like [["Hi", "Hello"]].')
        yield from _exchange(*pair)


def _side(value: Any, role: str) -> Iterator[Message]:
    if isinstance(value, list | dict):
        yield from _listed(value if isinstance(value, list) else [value])
    else:
        yield {"role": role, "content": value}


def _listed(items: list[Any]) -> Iterator[Message]:
    for item in items:
        message = present_fields(parse_json(item, dict, "a message"))
        if "human" in message:
            yield from _exchange(message["human"], message.get("assistant"))
        else:
            yield message


def _exchange(question: Any, reply: Any) -> Iterator[Message]:
    yield {"role": "user", "content": question}
    if reply is not None:
        yield {"role": "assistant", "content": reply}


def spelled_role(message: Message) -> str:
    if not isinstance(role := message.get("role", message.get("from")), str):
        raise BadRecord(
            f"a message has no role (it has: {some(list(message))})\n{_MESSAGE_EXAMPLE}"
        )
    return plain_key(role)


def role_of(message: Message) -> str:
    if (spelled := spelled_role(message)) not in _ROLES:
        raise BadRecord(f"unknown role {spelled[:80]!r}\nUse system, user, assistant or tool.")
    return _ROLES[spelled]


def _as_turn(given: Message) -> _Turn:
    """Unknown keys are passed to the template."""
    role, is_call = role_of(given), spelled_role(given) in CALL_ROLES
    content = given.get("content", given.get("value"))
    if is_call:
        given, content = given | {"tool_calls": content}, ""
    marks = ("loss", "weight", "train")
    read = ("role", "from", "value", "tool_calls", "function_call", *marks)
    message = {key: value for key, value in given.items() if key not in read}
    if calls := calls_in(given):
        message["tool_calls"] = list(map(_call, calls))
    if reasoning := as_text(next((given[key] for key in _REASONING if given.get(key)), None)):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read either
    if content is None and not (calls or reasoning):
        raise BadRecord(f"a message of the {role} has no content\n{_MESSAGE_EXAMPLE}")
    if role == "tool" and isinstance(content, dict | list) and not are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message |= {"role": role, "content": as_text(content)}
    trains = role == "assistant" and all(given.get(key, True) for key in marks)
    return _Turn(message, trains, is_call and set(message) == {"role", "content", "tool_calls"})


def are_parts(content: Any) -> bool:
    """Whether this is a message's parts, as opposed to data that a tool returned."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    return bool(kinds) and all(kind in (*TEXT_PARTS, "image", "image_url") for kind in kinds)


def calls_in(message: Message) -> list[Any]:
    given = message.get("tool_calls") or message.get("function_call") or []
    calls = parse_json(given, (list, dict), "a tool call")
    return calls if isinstance(calls, list) else [calls] if calls else []


def _call(value: Any) -> Record:
    call = parse_json(value, dict, "a tool call")
    if "function" not in call:
        call = {key: call[key] for key in ("id",) if key in call} | {"function": call}
    function = parse_json(call["function"], dict, "a tool call")
    if not isinstance(function.get("name"), str):
        raise BadRecord('a tool call has no name\nWrite it like {"name": "add", "arguments": {}}.')
    # OpenAI's files have the arguments as a string, which a template would encode a second time.
    given: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
    function = function | {"arguments": parse_json(given, dict, "a tool call's arguments")}
    return {"type": "function", **call, "function": function}


def template_variables(fields: Record) -> dict[str, Any]:
    variables = dict(
        parse_json(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    )
    among_variables = variables.pop("tools", None)
    listed = parse_json(fields.get("tools") or among_variables or [], list, "tools")
    tools = [parse_json(tool, dict, "a tool") for tool in listed] or _functions(fields)
    return variables | {"tools": tools} if tools else variables


def _functions(fields: Record) -> list[Record]:
    """OpenAI's older key. A column of that name that holds no schemas means something else."""
    with suppress(BadRecord):
        listed = parse_json(fields.get("functions"), list, "functions")
        schemas = [parse_json(each, dict, "a function") for each in listed]
        return [s if "function" in s else {"type": "function", "function": s} for s in schemas]
    return []


def as_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float) and not is_absent(content):  # as in a spreadsheet
        return str(content)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise BadRecord(f"a message's content is not text\n{_MESSAGE_EXAMPLE}")


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell


def parse_json(value: Any, kind: type | tuple[type, ...], what: str) -> Any:
    """Tables often hold nested values as strings of JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        wanted = "list" if kind is list else "object"
        raise BadRecord(f"{what} must be a JSON {wanted}, not {shown(repr(value)[:60])}\nMend it.")
    return found
