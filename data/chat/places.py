"""Finds where each message stands in a rendered conversation, and whether it is whole.

A text is swapped for one character, and the conversation is rendered again: what differs is that
text. Comparing with the start of the conversation would not do, since many templates render a turn
differently once another follows it.
"""

import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from data.chat.messages import Message
from data.chat.shapes import Conversation
from data.chat.template import ChatTemplate

_THINKING_ENDS = "</think>"
_RESULT_OPENS, _RESULT_ENDS = "<tool_response>", "</tool_response>"


class TextPlace(NamedTuple):
    """Where a message's content, or a tool call's arguments, lie in the rendered text."""

    start: int
    stop: int
    number: int  # the message's index
    is_call: bool
    swapped: Message  # the message with the mark in this place
    rest: int  # the number of characters after the mark, when `swapped` is rendered


def shared_start(one: str, other: str) -> int:
    """The length of the common prefix of two strings."""
    sizes = range(1, min(len(one), len(other)) + 1)
    return bisect_left(sizes, True, key=lambda size: not one.startswith(other[:size]))


def unused_marks(text: str) -> Iterator[str]:
    """Rare letters, which no template strips, changes or escapes."""
    return (chr(code) for code in count(0x20000) if chr(code) not in text)


class Rendering:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self.template, self.conversation = template, conversation
        self.messages, variables = conversation.messages, conversation.variables
        self.text = self.render(self.messages)
        self.mark = next(unused_marks(self.text))
        self.drops_reasoning = False  # many templates drop earlier replies' reasoning on purpose
        if "tools" in variables:
            other = variables | {"tools": [*variables["tools"], variables["tools"][0]]}
            if template.render(self.messages, other) == self.text:
                raise template.refusal("leaves out the tools")
        elif (first := self.messages[0]).get("tools"):  # Phi's templates take them there
            without = {key: value for key, value in first.items() if key != "tools"}
            if self.render([without, *self.messages[1:]]) == self.text:
                raise template.refusal("leaves out the tools, which belong beside the messages")
        self.places = sorted(
            (place for number in range(len(self.messages)) for place in self._places_of(number)),
            key=lambda place: place[:3],
        )

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.template.render(messages, self.conversation.variables, prompt)

    def _places_of(self, number: int) -> Iterator[TextPlace]:
        message = self.messages[number]
        content, calls = message["content"], message.get("tool_calls", [])
        which = f"message {number + 1} ({message['role']})"
        reasoning = [message.get("reasoning_content", "")]
        if content.strip() or not (calls or message["role"] == "system"):
            place = self._find(number, message | {"content": self._marked(content)}, is_call=False)
            opening = ""
            if message["role"] == "assistant" and _THINKING_ENDS in content:
                thought, _, content = content.rpartition(_THINKING_ENDS)
                opening, _, thought = thought.rpartition("<think>")
                reasoning.append(thought)
            if not (place and self._has(opening) and self._has(content)):
                raise self.template.refusal(f"{'changes' if place else 'leaves out'} {which}")
            yield place
        for at, call in enumerate(calls):
            marked = call | {"function": call["function"] | {"arguments": {self.mark: self.mark}}}
            swapped = message | {"tool_calls": [*calls[:at], marked, *calls[at + 1 :]]}
            if not (place := self._find(number, swapped, is_call=True)):
                raise self.template.refusal(f"leaves out a tool call of {which}")
            yield place
        if not all(map(self._has, reasoning)):
            if all(later["role"] != "assistant" for later in self.messages[number + 1 :]):
                raise self.template.refusal(f"leaves out the reasoning of {which}")
            self.drops_reasoning = True

    def _marked(self, content: str) -> str:
        """Qwen3 tells a result from a question by its tags, and renders earlier replies by that."""
        is_result = content.startswith(_RESULT_OPENS) and content.endswith(_RESULT_ENDS)
        return f"{_RESULT_OPENS}{self.mark}{_RESULT_ENDS}" if is_result else self.mark

    def _find(self, number: int, swapped: Message, is_call: bool) -> TextPlace | None:
        other = self.render([*self.messages[:number], swapped, *self.messages[number + 1 :]])
        if self.mark not in other:
            return None
        start, rest = shared_start(self.text, other), len(other.rpartition(self.mark)[2])
        stop = len(self.text) - shared_start(self.text[start:][::-1], other[::-1])
        return TextPlace(start, stop, number, is_call, swapped, rest)

    def _has(self, text: str) -> bool:
        """Templates may trim a text, or quote it as JSON."""
        text = text.strip()
        return text in self.text or json.dumps(text, ensure_ascii=False)[1:-1] in self.text
