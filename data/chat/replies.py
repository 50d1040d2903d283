"""The characters of a rendered conversation that are trained on: each reply, and its ending."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from data.chat.endings import Endings
from data.chat.places import Rendering, TextPlace, shared_start, unused_marks
from data.chat.sandbox import TAGS

Span = tuple[int, int]

_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")


class _Reply(NamedTuple):
    start: int
    ending: int  # where the reply's ending begins
    stop: int
    trained: bool


def trained_spans(rendering: Rendering, endings: Endings) -> tuple[str, list[Span]]:
    """Return the text and its trained spans.

    If the template does not end the last reply, an ending is appended.
    """
    text, places = rendering.text, rendering.places
    if rendering.messages[(last := places[-1]).number]["role"] == "assistant":
        pattern = endings.of_calls if last.is_call else endings.of_replies
        if not pattern.search(text, last.stop):
            text += endings.call if last.is_call else endings.last
    replies = list(_replies(rendering, endings, text))
    if not (rendering.template.has_tags and (tagged := _tagged(rendering))):
        return text, [(reply.start, reply.stop) for reply in replies if reply.trained]

    def within(span: Span) -> list[_Reply]:
        return [reply for reply in replies if reply.start < span[1] and span[0] < reply.stop]

    tagged = [span for span in tagged if all(reply.trained for reply in within(span))]
    ends = [(reply.ending, reply.stop) for span in tagged for reply in within(span)]
    return text, tagged + ends  # some templates close their tag before the ending


def _replies(rendering: Rendering, endings: Endings, text: str) -> Iterator[_Reply]:
    groups = [list(group) for _, group in groupby(rendering.places, lambda place: place.number)]
    stop = 0
    for at, group in enumerate(groups):
        first, last = group[0], group[-1]
        if rendering.messages[first.number]["role"] != "assistant":
            stop = last.stop
            continue
        before = groups[at - 1][-1] if at else None
        follows = before and before.number == first.number - 1
        start = _after_prompt(rendering, endings, before) if before and follows else first.start
        start = max(min(start, first.start), stop)
        after = groups[at + 1][0] if at + 1 < len(groups) else None
        pattern = endings.of_calls if last.is_call else endings.of_replies
        if found := pattern.search(text, last.stop, after.start if after else len(text)):
            ending, stop = found.span()
        elif after and rendering.messages[after.number]["role"] == "assistant":
            ending = stop = last.stop  # the template joins them into one turn
        else:
            raise rendering.template.refusal(f"does not end the reply in message {last.number + 1}")
        yield _Reply(start, ending, stop, first.number in rendering.conversation.trained)


def _after_prompt(rendering: Rendering, endings: Endings, before: TextPlace) -> int:
    """Where a model would begin to write, if it were prompted with the messages up to `before`."""
    history = [*rendering.messages[: before.number], before.swapped]
    if endings.has_prompt:
        header = rendering.render(history, prompt=True).rpartition(rendering.mark)[2]
    else:  # all that stands before a reply's text
        mark = next(unused_marks(rendering.text + rendering.mark))
        text = rendering.render([*history, {"role": "assistant", "content": mark}])
        header = text.partition(mark)[0].rpartition(rendering.mark)[2].rstrip(" ")
    # The two renderings are the same from `before.stop` on.
    header = header[max(before.rest - (len(rendering.text) - before.stop), 0) :]
    size = shared_start(header, rendering.text[before.stop :])
    if size < len(header):  # as where a prompt opens <think>, and the reply has </think>
        size = len(_HALF_A_TAG.sub("", header[:size]))
    return before.stop + size


def _tagged(rendering: Rendering) -> list[Span]:
    """What the template's own generation tags enclose."""
    opens, closes = islice(unused_marks(rendering.text), 2)
    variables = rendering.conversation.variables | {TAGS: (opens, closes)}
    text, *blocks = rendering.template.render(rendering.messages, variables).split(opens)
    spans = []
    for block in blocks:
        inside, _, outside = block.partition(closes)
        spans += [(len(text), len(text) + len(inside))] if inside else []
        text += inside + outside
    if text != rendering.text:
        raise rendering.template.refusal("nests its generation tags, or changes what they enclose")
    return spans
