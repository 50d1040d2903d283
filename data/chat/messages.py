"""From one message, in any of the usual spellings, to the form that a chat template takes."""

import json
import math
from typing import Any, NamedTuple

from conf.messages import shown, some
from data.reading.records import BadRecord, plain_key

Message = dict[str, Any]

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


class Turn(NamedTuple):
    message: Message
    trains: bool
    is_call: bool = False  # it has a role for tool calls, and nothing but the call


def as_turn(turn: Message) -> Turn:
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
    if calls := parsed(calls, (list, dict), "a tool call"):
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if reasoning := as_text(next((turn[key] for key in _REASONING if turn.get(key)), None)):
        turn |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read either
    if content is None and not (calls or reasoning):
        raise BadRecord(f"a message of the {role} has no content\n{_LIKE}")
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    weights = [turn.pop(key, 1) for key in ("loss", "weight", "train")]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecord("a message's loss, weight or train is not 0 or 1\nGive true or false.")
    message = turn | {"role": role, "content": as_text(content)}
    return Turn(
        message, role == "assistant" and all(weights), is_call and set(message) == _BARE_CALL
    )


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is a message's parts, as opposed to data that the tool returned."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    return bool(kinds) and all(kind in _PARTS for kind in kinds)


def _call(value: Any) -> dict[str, Any]:
    call = parsed(value, dict, "a tool call")
    if "function" not in call:
        call = {key: call[key] for key in ("id",) if key in call} | {"function": call}
    function = parsed(call["function"], dict, "a tool call")
    if not isinstance(function.get("name"), str):
        raise BadRecord('a tool call has no name\nWrite it like {"name": "add", "arguments": {}}.')
    # OpenAI's files have the arguments as a string, which a template would encode a second time.
    given: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
    function = function | {"arguments": parsed(given, dict, "a tool call's arguments")}
    return {"type": "function", **call, "function": function}


def as_text(content: Any) -> str:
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


def present_fields(record: dict[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in record.items() if not _is_absent(value)}
    fields = {plain_key(key): value for key, value in present.items()}
    if len(fields) < len(present):
        raise BadRecord(f"two keys differ only in case: {some(list(record))}\nKeep one of them.")
    return fields


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell


def as_list(value: Any, what: str) -> list[Any]:
    return list(parsed(value, list, what))


def parsed(value: Any, kind: type | tuple[type, ...], what: str) -> Any:
    """Tables often hold nested values as strings of JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        wanted = "list" if kind is list else "object"
        raise BadRecord(f"{what} must be a JSON {wanted}, not {shown(repr(value)[:60])}\nMend it.")
    return found
