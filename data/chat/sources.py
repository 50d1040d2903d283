"""Gives a run's sources their chat template, which is loaded only if one of them needs it."""

from functools import cached_property

from conf.errors import UserError
from conf.messages import shown
from conf.shell import shell_line
from data.chat.encoder import ChatEncoder
from data.chat.record import ChatRecord
from data.chat.template import SETTING, ChatTemplate
from data.tokenizing.tokenizer import Tokenizer


class ChatSources:
    def __init__(self, tokenizer: Tokenizer, template_path: str | None) -> None:
        self._tokenizer, self._path = tokenizer, template_path

    @cached_property
    def encoder(self) -> ChatEncoder:
        return ChatEncoder(ChatTemplate(self._tokenizer, self._path))

    def check(self, name: str, record: ChatRecord) -> None:
        """Check that a source was prepared with this run's template, which an export will carry."""
        lacks_file = record.template and not self._path
        try:
            if record.template_fingerprint == self.encoder.template.fingerprint:
                return
        except UserError:
            if not lacks_file:
                raise
        if record.template:
            way_out = f"set {shell_line([f'{SETTING}={record.template}'])}, as it was then"
        else:
            way_out = f"use the tokenizer that it was prepared with, and no {SETTING}"
        raise UserError(
            f"{shown(name)} was prepared with another chat template than this run's\n"
            f"Prepare it again, or {way_out}."
        )
