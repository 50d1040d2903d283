"""Translates other trainers' records, and refuses what cannot be trained as its author meant."""

import re
from contextlib import suppress
from itertools import chain
from typing import Any

from data.chat.conversation import (
    CALL_ROLES,
    SHAPES,
    TEXT_PARTS,
    Conversation,
    Message,
    are_parts,
    as_text,
    assemble,
    calls_in,
    history_in,
    is_absent,
    messages_in,
    parse_json,
    present_fields,
    role_of,
    shape_of,
    spelled_role,
    template_variables,
)
from data.reading.fields import BadRecord, Record, plain_key
from data.reading.records import ONE_KIND
from support.text import shown, some

QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = ("output", "response", "completion", "solution", "answer")
_MEDIA = tuple(
    kind + ending for kind in ("image", "video", "audio") for ending in ("", "s", "_path", "_url")
)
# Beside a question and its answer: what the answer rests on, and what leads up to it.
_GIVEN = ("choices", "options", "a", "b", "passage", "paragraph", "document", "article", "story")
_REASONING = ("reasoning", "reasoning_content", "thinking", "cot", "complex_cot")
# Only at a question's start or end: elsewhere these are HTML.
_MEDIA_TAG = re.compile(r"\A<(image|video|audio)>|<(image|video|audio)>\Z")
# Keys that say whether to train, in OpenAI's, ms-swift's, axolotl's and others' files.
_ANY_ROLE_WEIGHTS = ("train", "training", "trainable", "loss_weight")
_WEIGHTS = ("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", *_ANY_ROLE_WEIGHTS)
_SPAN_MARKS = ("train_detail", "training_detail", "reasoning_train_detail")
_RECORD_WEIGHTS = ("kto_tag", "loss_scale", "loss_weight", "loss_mask")
_TOKEN_MASKS = ("labels", "completion_mask", "assistant_masks")  # TRL's, beside input_ids
OTHER_TASKS = ("chosen", "rejected", "completions", "segments")
KEYS = {
    *("system", "system_prompt", "history", "context", "label", "masked", "chosen"),
    *("tools", "functions", "chat_template_kwargs", "input_ids"),
    *(QUESTIONS + ANSWERS + _GIVEN + _REASONING),
    *(_MEDIA + _WEIGHTS + _RECORD_WEIGHTS + _TOKEN_MASKS),
}.union(*SHAPES)
_TEXT_ONLY = "Pipeloom trains on text alone"


def filled_fields(record: Record) -> Record:
    return present_fields(_without_nulls(record))


def translate(record: Record) -> Conversation:
    fields = filled_fields(record)
    if _is_marked_bad(fields):
        return Conversation([], [])
    fields = _standard_fields(fields, list(map(plain_key, record)))
    return assemble(fields, map(_standard_message, messages_in(fields)))


def _standard_fields(fields: Record, keys: list[str]) -> Record:
    """`keys` are all of the record's keys, also those whose value is null."""
    _refuse_media(fields)
    if "input_ids" in fields and (masks := [key for key in _TOKEN_MASKS if key in fields]):
        raise BadRecord(
            f"its {masks[0]} marks tokens, but conversations are tokenized anew\n"
            'Remove input_ids, and give each reply that is not to be trained "weight": 0.'
        )
    shape = shape_of(fields) or ()
    if len(shape) != 1:  # no list of messages
        fields = _standard_pair(fields, keys)
    else:
        _check_list(parse_json(fields[shape[0]], list, shape[0]), fields)
    if "system_prompt" in fields and not fields.get("system"):
        first = next(messages_in(fields), None)
        if first and role_of(first) != "system":
            fields["system"] = fields["system_prompt"]
    if tools := template_variables(fields).get("tools"):
        fields["tools"] = list(map(_standard_tool, tools))
    return fields


def _check_list(items: list[Any], fields: Record) -> None:
    """Refuse a mark or a reply that would be lost in reading this list of messages."""
    for item in items:
        keys = set(map(plain_key, item)) if isinstance(item, dict) else set()
        if "human" in keys and (marks := [key for key in _WEIGHTS if key in keys]):
            raise BadRecord(
                f"its {marks[0]} marks both a question and its reply\n"
                'Write them as two messages, each with a "role", and mark the reply.'
            )
    if fields.get("history") not in (None, "", "[]", []):
        raise BadRecord(
            "the model would not see its history, which lies beside its messages\n"
            "Make it the first of them, or remove that key."
        )
    beside = [key for key in (*ANSWERS, "chosen") if fields.get(key)]
    if beside and list(map(role_of, messages_in(fields)))[-1:] != ["assistant"]:
        raise BadRecord(
            f"its messages end with no reply, and its {beside[0]} is not among them\n"
            "To train on that, add it as the last message. Otherwise, remove that key."
        )


def _standard_pair(fields: Record, keys: list[str]) -> Record:
    """A question and its answer, under any of their names, as a list of messages."""
    question = next((key for key in QUESTIONS if key in fields and key != "input"), None)
    question = question or next((key for key in QUESTIONS if key in keys), None)
    answer = next((key for key in ANSWERS if key in fields), None)
    question, answer = shape_of(fields) or (question, answer)
    if not (question and answer):
        raise _no_conversation(keys, has_question=bool(question))
    asked = as_messages_or_text(fields.get(question))
    said = as_messages_or_text(fields[answer])
    if lost := [key for key in _REASONING if _lacks(said, fields.get(key))]:
        raise BadRecord(
            f"the model would not learn its {lost[0]}\nWrite the record as messages, with that as "
            'the reply\'s "reasoning_content", or remove that key.'
        )
    unseen = [key for key in _GIVEN if _lacks(asked, fields.get(key))]
    unseen += [key for key in QUESTIONS if key != "input" and _differ(asked, fields.get(key))]
    if unseen:
        raise BadRecord(
            f"the model would not see its {unseen[0]}\n"
            f"Write what the model needs of it into its {question}, and remove that key."
        )
    if isinstance(asked, str):
        given = [_text_of(key, fields) for key in ("input", "context") if key != question]
        # Some files repeat, in a column of its own, what the prompt was built from.
        more = [text for text in given if question == "instruction" or text not in asked]
        asked = "\n".join(filter(None, [asked, *more]))
    pair = {"prompt": asked, "completion": said}
    return fields | {"messages": [*history_in(fields), *messages_in(pair)]}


def _lacks(text: Any, value: Any) -> bool:
    """Whether a field has anything that the text does not already hold."""
    if isinstance(value, str):
        return value.strip() not in str(text)
    return isinstance(value, list | dict) and bool(value)


def _differ(one: Any, other: Any) -> bool:
    """Whether both are texts, and neither is a part of the other."""
    if not (isinstance(one, str) and isinstance(other, str)):
        return False
    return one.strip() not in other and other.strip() not in one


def _no_conversation(keys: list[str], has_question: bool) -> BadRecord:
    listed = f"(it has: {some(keys)})"
    if "chosen" in keys:
        return BadRecord(
            f"this is a preference pair {listed}\n"
            "For preferences, start a new run with objective.kind=dpo. To train on its chosen "
            "reply, rename that key to completion, or to messages if it holds the prompt too."
        )
    if has_question or shape_of(keys) or set(keys) & set(OTHER_TASKS):
        return BadRecord(
            f"the conversation has no reply to train on {listed}\n"
            "Give it an instruction and an output, or messages. To train on one key as plain "
            "text, name it with data.text_key or --text-key."
        )
    return BadRecord(f"this is no conversation {listed}\n{ONE_KIND}")


def as_messages_or_text(value: Any) -> Any:
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):  # a CSV's cell
        with suppress(BadRecord):
            messages = parse_json(value, list, "messages")
            if all(isinstance(each, dict) and "role" in each for each in messages):
                return messages
    return value if isinstance(value, list | dict) and not are_parts(value) else _joined(value)


def _text_of(key: str, fields: Record) -> str:
    try:
        return _joined(fields.get(key))
    except BadRecord:
        raise BadRecord(f"its {key} is not text\nWrite it as text, or remove that key.") from None


def _standard_tool(tool: Record) -> Record:
    """OpenAI's form, which is what a server hands to the template."""
    if "function" in tool or "name" not in tool:
        return tool
    schema = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
    if schema.get("type") == "function":
        del schema["type"]
    return {"type": "function", "function": schema}


def _standard_message(message: Message) -> Message:
    _refuse_media(message)
    role, content = role_of(message), message.get("content", message.get("value"))
    weights = {key: _weight(key, message[key]) for key in _WEIGHTS if key in message}
    spans = [parse_json(message[key], list, key) for key in _SPAN_MARKS if message.get(key)]
    parts = content if isinstance(content, list) else []
    if (
        role == "assistant"
        and all(weights.values())
        and not all(map(_trains, chain(parts, *spans)))
    ):
        raise BadRecord(
            "a reply marks a part of itself as not to be trained, but replies are trained whole\n"
            'Remove the marks, or give the reply "weight": 0.'
        )
    if role != "assistant" and any(map(weights.get, _ANY_ROLE_WEIGHTS)):
        raise BadRecord(
            f"a message of the {role} is marked to be trained, but only replies are\n"
            "Remove the mark."
        )
    message = {key: value for key, value in message.items() if key not in weights}
    if role == "assistant" and _number(message.get("mask")) is not None:
        raise BadRecord(
            "a reply has a mask, which may mean that it is trained, or that it is not\n"
            'Write "weight": 1 or "weight": 0 in its place.'
        )
    is_masked = _number(message.get("masked")) or _number(message.get("label")) == 0
    message["loss"] = all(weights.values()) and not is_masked
    if parts and spelled_role(message) not in CALL_ROLES and (role != "tool" or are_parts(parts)):
        message |= _from_parts(parts, message)
        content = message["content"]
    if role == "user" and isinstance(content, str):
        tag = _MEDIA_TAG.search(content.strip())
        if tag and f"</{tag[0][1:]}" not in content:
            raise BadRecord(
                f"{tag[0]} stands for a file, and {_TEXT_ONLY}\n"
                "Remove the record. If the tag is meant as text, put it in quotes."
            )
    return message


def _from_parts(parts: list[Any], message: Message) -> Message:
    """The content, reasoning and tool calls in a message's list of parts."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("reasoning", "thinking"):
            thoughts.append(_joined(part.get(kind) or [part | {"type": "text"}]))
        elif kind in ("tool_call", "tool_use"):
            calls.append(part.get("value", part))
        else:
            texts.append(part)
    found: Message = {"content": _joined(texts)}
    if thoughts:
        found["reasoning_content"] = "".join(thoughts)
    if calls:
        found["tool_calls"] = [*calls, *calls_in(message)]
    return found


def _joined(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = []
    for part in content:
        fields = part if isinstance(part, dict) else {"text": part}
        text = next((fields[key] for key in ("text", "value", "content") if key in fields), None)
        if (kind := fields.get("type", "text")) not in TEXT_PARTS:
            raise BadRecord(
                f"a message has a part of the type {shown(kind)[:40]}, and {_TEXT_ONLY}\n"
                "Remove the record, or write that part as text."
            )
        if text is None:
            raise BadRecord(
                f"a message has a part with no text (it has: {some(list(fields))})\n"
                'Write it like {"type": "text", "text": "..."}.'
            )
        texts.append(as_text(text))
    return "".join(texts)


def _refuse_media(fields: Record) -> None:
    for key in _MEDIA:
        if fields.get(key) not in (None, "", "[]", [], {}):
            raise BadRecord(
                f"it has {key}, and {_TEXT_ONLY}\n"
                f"Remove the record, or only its key {key} if the replies do not depend on it."
            )


def _is_marked_bad(fields: Record) -> bool:
    """Whether the whole record is not to be trained, as are the bad examples in KTO's files."""
    label = str(fields.get("label")).strip().lower()
    if label in ("0", "0.0"):
        raise BadRecord(
            "its label 0 may mark a bad reply, or be a class\n"
            "Write false for a reply that is not to be trained, or rename the key."
        )
    # On a record, these may also be other data, such as a split's name or a measured loss.
    zeros = [key for key in _WEIGHTS if _number(fields.get(key)) == 0]
    marks = [key for key in _RECORD_WEIGHTS if fields.get(key, "") != ""]
    marks += ["weight"] if _number(fields.get("weight")) else []
    weights = [_weight(key, fields[key]) for key in marks]
    return label == "false" or bool(zeros or _number(fields.get("masked"))) or not all(weights)


def _trains(part: Any) -> bool:
    marks = [key for key in _WEIGHTS if isinstance(part, dict) and key in part]
    return all(_weight(key, part[key]) for key in marks)


def _weight(key: str, value: Any) -> bool:
    if (number := _number(value)) not in (0, 1):
        raise BadRecord(
            f"its {key} is {shown(repr(value)[:40])}, but a reply is trained in full or not at all"
            "\nGive 0 or 1, or remove that key."
        )
    return bool(number)


def _number(value: Any) -> float | None:
    """Spreadsheets write numbers and booleans as text."""
    text = str(value).strip().lower()
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None


def _without_nulls(value: Any) -> Any:
    """A table pads each object with the keys of all others, and so does JSON written from one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if not is_absent(item)}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
