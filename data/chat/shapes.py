"""From a record in any of the usual shapes to the messages that a chat template takes."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from conf.messages import shown, some
from data.reading.records import CHAT_SHAPES, ONE_KIND, BadRecord, chat_shape, plain_key

Message = dict[str, Any]

_ALPACAS, _NEVER_READ = ("input", "history"), ("context", "system_prompt")
_OPTIONAL = {"system", "tools", "functions", "chat_template_kwargs"}
KEYS = _OPTIONAL.union(_ALPACAS, _NEVER_READ, *CHAT_SHAPES)
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{role: role for role in ("developer", "environment", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_BARE_CALL = {"role", "content", "tool_calls"}
_PARTS = ("text", "input_text", "output_text", "image", "image_url")
_LIKE = 'Write each message like {"role": "user", "content": "..."}.'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # each has a role, and a string as its content
    trained: list[int]  # the numbers of the replies to train on
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools
    calls: tuple[int, ...] = ()  # the numbers of the messages that are only a tool call


class _Turn(NamedTuple):
    message: Message
    trains: bool
    is_call: bool = False  # it has a role for tool calls, and nothing but the call


def unread_keys(record: dict[str, Any], shape: tuple[str, ...]) -> list[str]:
    """The record's keys that look like a part of its prompt, but are none in this shape."""
    unread = _NEVER_READ + (() if shape[0] == "instruction" else _ALPACAS)
    return [key for key in record if plain_key(key) in unread]


def as_conversation(record: dict[str, Any]) -> Conversation:
    fields = _fields(record)
    shape = chat_shape(fields) or chat_shape(record)  # a table has nulls for other rows' shapes
    if not shape:
        raise BadRecord(f"this is no conversation (it has: {some(list(record))})\n{ONE_KIND}")
    turns = list(map(_message, _turns(fields, shape)))
    if system := _text(fields.get("system")):
        if not turns or turns[0].message["role"] != "system":
            turns.insert(0, _Turn({"role": "system", "content": system}, trains=False))
        elif turns[0].message["content"] != system:
            raise BadRecord("its key system differs from its system message\nKeep one of them.")
    trained = [number for number, turn in enumerate(turns) if turn.trains]
    if not trained:
        raise BadRecord(
            "the conversation has no reply to train on\n"
            "Remove it, or give it a message with the role assistant."
        )
    calls = tuple(number for number, turn in enumerate(turns) if turn.is_call)
    return Conversation([turn.message for turn in turns], trained, _variables(fields), calls)


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = dict(
        _parsed(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    )
    among_variables = variables.pop("tools", None)
    tools = _list(fields.get("tools") or among_variables or [], "tools")
    tools = [_parsed(tool, dict, "a tool") for tool in tools] or _as_tools(fields.get("functions"))
    return variables | {"tools": tools} if tools else variables


def _as_tools(functions: Any) -> list[dict[str, Any]]:
    """OpenAI's older key. A column of that name that holds no schemas means something else."""
    with suppress(BadRecord):
        schemas = [_parsed(each, dict, "a function") for each in _list(functions, "functions")]
        return [s if "function" in s else {"type": "function", "function": s} for s in schemas]
    return []


def with_joined_calls(conversation: Conversation) -> Conversation:
    """Each message that is only a call joins the reply right before it: calls can be parallel."""
    messages: list[Message] = []
    trained: list[int] = []
    for number, message in enumerate(conversation.messages):
        trains = number in conversation.trained
        follows = messages and messages[-1]["role"] == "assistant"
        if number in conversation.calls and follows and trains == (len(messages) - 1 in trained):
            calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
            messages[-1] = messages[-1] | {"tool_calls": calls}
        else:
            trained += [len(messages)] * trains
            messages.append(message)
    return Conversation(messages, trained, conversation.variables)


def _turns(fields: dict[str, Any], shape: tuple[str, ...]) -> Iterator[Message]:
    if shape[0] == "instruction":
        for pair in _list(fields.get("history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise BadRecord('history is no list of pairs\nWrite it like [["Hi", "Hello"]].')
            yield from _exchange(*pair)
        asked = [_text(fields.get(key)) for key in ("instruction", "input")]
        yield from _exchange("\n".join(filter(None, asked)), fields.get("output"))
    elif shape[0] == "prompt":
        yield from (turn | {"loss": False} for turn in _side(fields.get("prompt", ""), "user"))
        yield from _side(fields.get("completion", []), "assistant")
    else:
        yield from _listed(_list(fields.get(shape[0], []), shape[0]))


def _side(value: Any, role: str) -> Iterator[Message]:
    if isinstance(value, list | dict):
        yield from _listed(value if isinstance(value, list) else [value])
    else:
        yield {"role": role, "content": value}


def _listed(items: list[Any]) -> Iterator[Message]:
    for item in items:
        turn = _fields(_parsed(item, dict, "a message"))
        if "human" in turn:
            yield from _exchange(turn["human"], turn.get("assistant"))
        else:
            yield turn


def _exchange(question: Any, reply: Any) -> Iterator[Message]:
    yield {"role": "user", "content": question}
    if reply is not None:
        yield {"role": "assistant", "content": reply}


def _message(turn: Message) -> _Turn:
    """Unknown keys are passed to the template."""
    said, content = turn.pop("role", turn.pop("from", None)), turn.pop("value", None)
    if not isinstance(said, str):
        raise BadRecord(f"a message has no role (it has: {some(list(turn))})\n{_LIKE}")
    if not (role := _ROLES.get(said := plain_key(said))):
        raise BadRecord(f"unknown role {said[:80]!r}\nUse system, user, assistant or tool.")
    content = turn.get("content", content)
    if is_call := said in ("function_call", "tool_call"):
        turn["tool_calls"], content = content, ""
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None) or []
    if calls := _parsed(calls, (list, dict), "a tool call"):
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if reasoning := _text(next((turn[key] for key in _REASONING if turn.get(key)), None)):
        turn |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read either
    if content is None and not (calls or reasoning):
        raise BadRecord(f"a message of the {role} has no content\n{_LIKE}")
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    weights = [turn.pop(key, 1) for key in ("loss", "weight", "train")]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecord("a message's loss, weight or train is not 0 or 1\nGive true or false.")
    message = turn | {"role": role, "content": _text(content)}
    return _Turn(
        message, role == "assistant" and all(weights), is_call and set(message) == _BARE_CALL
    )


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is a message's parts, as opposed to data that the tool returned."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    return bool(kinds) and all(kind in _PARTS for kind in kinds)


def _call(value: Any) -> dict[str, Any]:
    call = _parsed(value, dict, "a tool call")
    if "function" not in call:
        call = {key: call[key] for key in ("id",) if key in call} | {"function": call}
    function = _parsed(call["function"], dict, "a tool call")
    if not isinstance(function.get("name"), str):
        raise BadRecord('a tool call has no name\nWrite it like {"name": "add", "arguments": {}}.')
    # OpenAI's files have the arguments as a string, which a template would encode a second time.
    given: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
    function = function | {"arguments": _parsed(given, dict, "a tool call's arguments")}
    return {"type": "function", **call, "function": function}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    # A spreadsheet's answer may be a number.
    if type(content) in (int, float) and not _is_absent(content):
        return str(content)
    if not isinstance(content, list):
        raise BadRecord(f"a message's content is not text\n{_LIKE}")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("a message has a part that is not text\nRemove images and the like.")
    return "".join(map(str, texts))


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in record.items() if not _is_absent(value)}
    fields = {plain_key(key): value for key, value in present.items()}
    if len(fields) < len(present):
        raise BadRecord(f"two keys differ only in case: {some(list(record))}\nKeep one of them.")
    return fields


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell


def _list(value: Any, what: str) -> list[Any]:
    return list(_parsed(value, list, what))


def _parsed(value: Any, kind: type | tuple[type, ...], what: str) -> Any:
    """Tables often hold nested values as strings of JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        wanted = "list" if kind is list else "object"
        raise BadRecord(f"{what} must be a JSON {wanted}, not {shown(repr(value)[:60])}\nMend it.")
    return found
