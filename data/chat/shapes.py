"""From a record in any of the usual shapes to the messages that a chat template takes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from conf.messages import some
from data.chat.messages import Message, Turn, as_list, as_text, as_turn, parsed, present_fields
from data.reading.records import CHAT_SHAPES, ONE_KIND, BadRecord, chat_shape, plain_key

_ALPACAS, _NEVER_READ = ("input", "history"), ("context", "system_prompt")
_OPTIONAL = {"system", "tools", "functions", "chat_template_kwargs"}
KEYS = _OPTIONAL.union(_ALPACAS, _NEVER_READ, *CHAT_SHAPES)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # each has a role, and a string as its content
    trained: list[int]  # the numbers of the replies to train on
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools
    calls: tuple[int, ...] = ()  # the numbers of the messages that are only a tool call


def unread_keys(record: dict[str, Any], shape: tuple[str, ...]) -> list[str]:
    """The record's keys that look like a part of its prompt, but are none in this shape."""
    unread = _NEVER_READ + (() if shape[0] == "instruction" else _ALPACAS)
    return [key for key in record if plain_key(key) in unread]


def as_conversation(record: dict[str, Any]) -> Conversation:
    fields = present_fields(record)
    shape = chat_shape(fields) or chat_shape(record)  # a table has nulls for other rows' shapes
    if not shape:
        raise BadRecord(f"this is no conversation (it has: {some(list(record))})\n{ONE_KIND}")
    turns = list(map(as_turn, _turns(fields, shape)))
    if system := as_text(fields.get("system")):
        if not turns or turns[0].message["role"] != "system":
            turns.insert(0, Turn({"role": "system", "content": system}, trains=False))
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
    variables = dict(parsed(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs"))
    among_variables = variables.pop("tools", None)
    tools = as_list(fields.get("tools") or among_variables or [], "tools")
    tools = [parsed(tool, dict, "a tool") for tool in tools] or _as_tools(fields.get("functions"))
    return variables | {"tools": tools} if tools else variables


def _as_tools(functions: Any) -> list[dict[str, Any]]:
    """OpenAI's older key. A column of that name that holds no schemas means something else."""
    with suppress(BadRecord):
        schemas = [parsed(each, dict, "a function") for each in as_list(functions, "functions")]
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
        for pair in as_list(fields.get("history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise BadRecord('history is no list of pairs\nWrite it like [["Hi", "Hello"]].')
            yield from _exchange(*pair)
        asked = [as_text(fields.get(key)) for key in ("instruction", "input")]
        yield from _exchange("\n".join(filter(None, asked)), fields.get("output"))
    elif shape[0] == "prompt":
        yield from (turn | {"loss": False} for turn in _side(fields.get("prompt", ""), "user"))
        yield from _side(fields.get("completion", []), "assistant")
    else:
        yield from _listed(as_list(fields.get(shape[0], []), shape[0]))


def _side(value: Any, role: str) -> Iterator[Message]:
    if isinstance(value, list | dict):
        yield from _listed(value if isinstance(value, list) else [value])
    else:
        yield {"role": role, "content": value}


def _listed(items: list[Any]) -> Iterator[Message]:
    for item in items:
        turn = present_fields(parsed(item, dict, "a message"))
        if "human" in turn:
            yield from _exchange(turn["human"], turn.get("assistant"))
        else:
            yield turn


def _exchange(question: Any, reply: Any) -> Iterator[Message]:
    yield {"role": "user", "content": question}
    if reply is not None:
        yield {"role": "assistant", "content": reply}
