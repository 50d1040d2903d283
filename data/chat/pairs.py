"""Preference pairs, as TRL, LLaMA-Factory and ms-swift write them, from records to tokens.

A pair is prepared as one conversation that holds its chosen side and then its rejected one. As in
TRL, all that follows a side's prompt is its reply.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data.chat.conversation import LIST_KEYS, Conversation, parse_json, role_of, shape_of
from data.chat.dialects import ANSWERS, KEYS, QUESTIONS, as_messages_or_text, filled_fields
from data.chat.masks import ChatEncoder, EncodedChat
from data.chat.records import as_conversation
from data.reading.fields import BadRecord, Record, named, plain_key
from data.reading.records import RecordReader, as_document
from support.errors import UserError
from support.text import some

_CHOSEN = ("chosen", "chosen_response")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
# With any of these keys, a pair gets the chat template. With only `prompt`, it may be plain text.
_OF_A_CHAT = {"system", "system_prompt", "history", "tools", "context", *LIST_KEYS, *QUESTIONS}
_OF_A_CHAT.remove("prompt")
_BATCH_PAIRS = 64


class Text(NamedTuple):
    prompt: str
    reply: str


class Pair(NamedTuple):
    place: str
    sides: tuple[Conversation | Text, ...]  # none if the record is left out
    remarks: list[str]


class PairReader(RecordReader):
    def __iter__(self) -> Iterator[Pair]:
        for place, record in self.records({*KEYS, *_CHOSEN, *_REJECTED, "margin"}, _is_pair):
            with named(place):
                fields = filled_fields(record)
                sides = _sides(fields, list(record))
            found = {
                "marked_bad": not sides,
                "plain_pair": sides and isinstance(sides[0], Text),
                "shared_prompt": sides and isinstance(sides[0], Text) and "prompt" not in fields,
                "equal_replies": sides and sides[0] == sides[1],
                "margin": fields.get("margin"),
            }
            yield Pair(place, sides, [key for key in found if found[key]])


def holds_pairs(files: list[Path], text_key: str) -> bool:
    """Decide by the first record."""
    if text_key != "auto":
        return False
    records = RecordReader(files, text_key).records({*KEYS, *_REJECTED}, _is_pair)
    with suppress(UserError), closing(records):
        for _, record in records:
            return _is_pair([key for key in record if record[key] is not None])
    return False


def _is_pair(names: list[str]) -> bool:
    keys = set(map(plain_key, names))
    # Beside rejected_response or rejected_messages, the chosen side has an ordinary key.
    has_chosen = keys.intersection(_CHOSEN) or (keys.intersection(_REJECTED[1:]) and len(keys) > 1)
    return bool(has_chosen and keys.intersection(_REJECTED))


def _sides(fields: Record, keys: list[str]) -> tuple[Conversation | Text, ...]:
    rest = {key: value for key, value in fields.items() if key not in (*_CHOSEN, *_REJECTED)}
    chosen, rejected = (
        next((as_messages_or_text(fields[key]) for key in own if key in fields), None)
        for own in (_CHOSEN, _REJECTED)
    )
    if listed := next((key for key in LIST_KEYS if key in rest), None):
        messages = parse_json(rest[listed], list, listed)
        if messages and isinstance(messages[-1], dict) and role_of(messages[-1]) == "assistant":
            chosen, messages = (messages[-1:] if chosen is None else chosen), messages[:-1]
        rest[listed] = messages
    elif chosen is None:
        chosen = next((rest[key] for key in ANSWERS if key in rest), None)
    if chosen is None or rejected is None:
        raise BadRecord(
            f"this is no preference pair (it has: {some(keys)})\nGive it a prompt, a chosen and a "
            "rejected reply. To train on conversations, set objective.kind=lm."
        )
    prompt, names = as_messages_or_text(rest.get("prompt")), set(map(plain_key, keys))
    # By the keys and not their values, so that all rows of a table are read alike.
    if names.isdisjoint(_OF_A_CHAT) and all(isinstance(x, str) for x in (prompt, chosen, rejected)):
        if "prompt" not in names:  # it is what both begin with
            prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
            chosen, rejected = (reply.removeprefix(prompt) for reply in (chosen, rejected))
        if not prompt.strip():
            raise BadRecord(f"this pair has no prompt (it has: {some(keys)})\nGive it a prompt.")
        for reply in chosen, rejected:  # it gets a conversation's checks, but not its template
            as_document(prompt + reply)
            if not as_conversation(rest | {"prompt": prompt, "completion": reply}).trained:
                return ()
        return Text(prompt, chosen), Text(prompt, rejected)
    return _after_the_prompt(*(_conversation(rest, listed, side) for side in (chosen, rejected)))


def _conversation(rest: Record, listed: str | None, side: Any) -> Conversation:
    if isinstance(side, str) and re.match(r'\{\s*"(from|role)"', side):  # a CSV's cell
        with suppress(BadRecord):
            side = parse_json(side, dict, "a reply")
    if isinstance(side, str):
        side = {"role": "assistant", "content": side}
    replies = [side] if isinstance(side, dict) else side
    rest = {key: value for key, value in rest.items() if key not in ANSWERS}
    if replies and isinstance(replies[0], dict) and role_of(replies[0]) != "assistant":
        others = {key: value for key, value in rest.items() if key not in (*LIST_KEYS, *QUESTIONS)}
        asked = as_messages_or_text(rest.get("prompt"))
        holds_prompt = not (asked and isinstance(asked, list)) or asked[-1] in replies
        return as_conversation(others | {"messages": replies if holds_prompt else asked + replies})
    if listed and shape_of(rest):
        return as_conversation(rest | {listed: [*rest[listed], *replies]})
    return as_conversation(rest | {"completion": replies})


def _after_the_prompt(*sides: Conversation) -> tuple[Conversation, ...]:
    """The prompt is the messages that both sides begin with."""
    if not all(side.trained for side in sides):
        return ()
    both = zip(*(side.messages[:-1] for side in sides), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
    if not all(shared in side.trained for side in sides):
        raise BadRecord(
            "its two sides do not part at a reply to train on\n"
            "Give both the same prompt, and each its own reply."
        )
    return tuple(replace(side, trained=[n for n in side.trained if n >= shared]) for side in sides)


def encode_pairs(encoder: ChatEncoder, pairs: Iterable[Pair]) -> Iterator[EncodedChat]:
    coming = iter(pairs)
    while batch := list(islice(coming, _BATCH_PAIRS)):
        sides = [(pair.place, side) for pair in batch for side in pair.sides]
        chats = encoder.encode((at, side) for at, side in sides if isinstance(side, Conversation))
        texts = _encode_texts(encoder, [side for _, side in sides if isinstance(side, Text)])
        for place, own, remarks in batch:
            tokens, trained = [], [np.zeros(0, bool)]
            for side in own:
                if isinstance(side, Text):
                    ids, prompt_length = next(texts)
                else:
                    _, ids, mask, more = next(chats)
                    prompt_length, remarks = int(mask.argmax()), list(dict.fromkeys(remarks + more))
                if prompt_length >= len(ids):
                    raise UserError(f"{place}: a side of this pair is empty\nMend or remove it.")
                tokens += ids
                trained.append(np.arange(len(ids)) >= prompt_length)
            yield EncodedChat(place, tokens, np.concatenate(trained), remarks)


def _encode_texts(encoder: ChatEncoder, texts: list[Text]) -> Iterator[tuple[list[int], int]]:
    """Each text's ids, between a document's start and end tokens, and how many are its prompt."""
    tokenizer = encoder.template.tokenizer
    encoded = tokenizer.encode_with_offsets([prompt + reply for prompt, reply in texts])
    for text, (ids, offsets) in zip(texts, encoded, strict=True):
        start = [] if tuple(ids[:1]) == tokenizer.start_ids[:1] else list(tokenizer.start_ids)
        end = [] if text.reply and ids[-1:] == [tokenizer.eod_id] else [tokenizer.eod_id]
        in_prompt = sum(max(stop, first + 1) <= len(text.prompt) for first, stop in offsets)
        yield [*start, *ids, *end], max(len(start) + in_prompt, 1)
