"""Finds out how a template ends a reply, from a few conversations made for the purpose."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile

from conf.errors import UserError
from data.chat.messages import Message
from data.chat.template import ChatTemplate
from data.reading.records import BadRecord

_ASKED, _SAID, _THOUGHT = "pipeloomasked", "pipeloomsaid", "pipeloomthought"
_USER = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _SAID}
_ID = "call00000"  # Mistral's templates want nine characters
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {"x": _SAID}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": _ID, "content": _ASKED}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of `texts`, longest first like a tokenizer. With none, it never matches."""
    ordered = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


class Endings:
    """The texts that end a reply: a control token, or plain text if the template has none."""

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
            inner = text.partition(_THOUGHT)[2].partition(_SAID)[0]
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
        if _SAID not in last:
            raise self._template.refusal("leaves out the replies")
        gap = self._pieces.findall(followed.partition(_SAID)[2].partition(_ASKED)[0])
        tail = self._pieces.findall(last.rpartition(_SAID)[2])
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
