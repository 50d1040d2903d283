"""From prompts to a job's token ids, and from its replies back to text."""

import json
from functools import cached_property
from typing import Any

from checkpoint.huggingface.carried import DATA_RULES, generation_stops
from data.chat.conversation import Message
from data.chat.records import as_conversation
from data.chat.template import ChatTemplate, full_tokenizer
from data.reading.fields import named
from data.reading.records import as_document
from data.tokenizing.tokenizer import tokenizer_from
from support.errors import UserError
from training.job.job import Job


class Prompts:
    def __init__(self, job: Job) -> None:
        files, self._rows = job.tokenizer_files, job.setup.architecture.vocab_size
        self._tokenizer = full_tokenizer(tokenizer_from(files, job.origin.tokenizer))
        self._start_ids = json.loads(files.get(DATA_RULES, b"{}")).get("start_ids", [])
        self.stop_ids = generation_stops(files, self._tokenizer)

    def encode(self, prompts: list[Any]) -> list[list[int]]:
        """Each is a user's text, or messages. Without a chat template, a text is continued."""
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            with named(f"prompt {number}"):
                encoded.append(ids := self._encode(prompt))
            if not ids or max(ids) >= self._rows:
                problem = "has a token that the model lacks" if ids else "is empty"
                raise UserError(f"prompt {number} {problem}\nGive another.")
        return encoded

    def decode(self, reply: list[int]) -> str:
        """Without its stop token."""
        return self._tokenizer.decode(reply[:-1] if set(reply[-1:]) & set(self.stop_ids) else reply)

    def _encode(self, prompt: str | list[Message]) -> list[int]:
        start = []
        if isinstance(prompt, str) and self._template.path:  # a fallback: there is no template
            text, start = prompt, self._start_ids
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            # They are read as in training, where a reply ends them.
            whole = as_conversation({"messages": [*messages, {"role": "assistant", "content": ""}]})
            text = self._template.render(whole.messages[:-1], {}, prompt=True)
        as_document(text)  # refuses a text that is too long, or is not valid Unicode
        return [*start, *self._tokenizer.encode_with_offsets([text])[0][0]]

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, None)
