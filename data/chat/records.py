"""Reads the conversations in users' files, and tells them from plain text."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from data.chat.conversation import Conversation, shape_of
from data.chat.dialects import ANSWERS, KEYS, OTHER_TASKS, QUESTIONS, translate
from data.reading.fields import BadRecord, Record, named, plain_key
from data.reading.records import RecordReader
from support.errors import UserError
from support.text import counted, shown

# Of one conversation. The tokenizer needs about 250 bytes of memory for each byte.
MAX_BYTES, MAX_MESSAGES = 2**22, 10_000

REMARKS = {
    "control_text": "with the text of a control token, which becomes that token",
    "dropped_reasoning": "in which the template leaves out the reasoning of earlier replies",
    "empty_reply": "with an empty reply, which teaches the model to say nothing",
    "empty_prompt": "with an empty question, which teaches the model to reply to nothing",
    "marked_bad": "marked as not to be trained, and so left out",
    "plain_pair": "of plain text, which gets no chat template, as in TRL; for one, rename the key "
    "prompt to question",
    "shared_prompt": "with no key prompt, so that the prompt is what both texts begin with",
    "equal_replies": "with two equal replies, which teach nothing",
    "margin": "with a margin, which no objective uses",
}


@dataclass
class ChatRecord:
    """What preparing a source of conversations has found. It is stored beside the tokens."""

    template: str | None  # its file, if it is not the tokenizer's
    template_fingerprint: str
    trained_tokens: int = 0
    remarks: dict[str, int] = field(default_factory=dict)  # how many conversations have each
    first_places: dict[str, str] = field(default_factory=dict)  # and where the first of them is

    def notices(self, unit: str = "conversation") -> list[str]:
        return [
            f"{counted(count, unit)} {REMARKS[key]}; "
            f"the first is at {shown(self.first_places[key])}"
            for key, count in self.remarks.items()
        ]


def as_conversation(record: Record) -> Conversation:
    conversation = translate(record)
    for size, limit, unit in (
        (len(conversation.messages), MAX_MESSAGES, "messages"),
        (len(conversation.as_json().encode(errors="replace")), MAX_BYTES, "bytes"),
    ):
        if size > limit:
            raise BadRecord(
                f"the conversation has {size:,} {unit}, over the limit of {limit:,}\n"
                "Split or remove it."
            )
    return conversation


def holds_conversations(files: list[Path], text_key: str) -> bool:
    """Decide by the first record. If it cannot be read, either reader reports the same error."""
    reader = ConversationReader(files, text_key)
    records = reader.records(KEYS, _is_conversation)
    with suppress(UserError), closing(records):
        for _, record in records:
            fields = {plain_key(name): value for name, value in record.items()}
            if text_key == "auto" and _has_conversation(fields):
                return True
            if not isinstance(fields.get(plain_key(reader.text_key), []), list):
                return False
            # Half a conversation counts, so that its error leads to a whole one.
            return bool(shape_of(fields) or fields.keys() & {*QUESTIONS, *OTHER_TASKS})
    return False


class ConversationReader(RecordReader):
    """Yields each conversation with its file and line."""

    def __init__(
        self,
        files: list[Path],
        text_key: str,
        parse: Callable[[Record], Conversation] = as_conversation,
    ) -> None:
        super().__init__(files, text_key)
        self._parse = parse

    def __iter__(self) -> Iterator[tuple[str, Conversation]]:
        for place, record in self.records(KEYS, _is_conversation):
            with named(place):
                conversation = self._parse(record)
            yield place, conversation


def _has_conversation(fields: Record) -> bool:
    """Loose names such as `question` and `answer` count only if `text` is a rendering of them."""
    if shape := shape_of(fields):
        return bool(fields[shape[0]])
    text = fields.get("text")
    return isinstance(text, str) and all(
        any(str(fields[key]).strip() in text for key in keys if fields.get(key))
        for keys in (QUESTIONS, ANSWERS)
    )


def _is_conversation(names: list[str]) -> bool:
    keys = set(map(plain_key, names))
    return bool(shape_of(keys) or (keys.intersection(QUESTIONS) and keys.intersection(ANSWERS)))
