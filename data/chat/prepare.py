"""Writes conversations as Megatron's .bin and .idx.

A conversation is a document, whose sequences alternate between untrained and trained. Each has an
even number of them, so the odd sequences of the file are the trained ones.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from conf.errors import UserError
from conf.messages import shown
from data.chat.encoder import ChatEncoder
from data.chat.record import ChatRecord
from data.chat.shapes import Conversation
from data.prepare import Record, writing


def prepare_conversations(
    conversations: Iterable[tuple[str, Conversation]],
    encoder: ChatEncoder,
    prefix: Path,
    name: str,
    progress: Callable[[Record], None] = lambda record: None,
) -> Record:
    """Tokenize and write conversations, as `data.prepare.prepare` does for documents."""
    template, tokenizer = encoder.template, encoder.template.tokenizer
    chat = ChatRecord(template.path, template.fingerprint)
    record = Record(tokenizer.name, tokenizer.fingerprint, chat=chat)
    record.tokenizer_identity, unknown = tokenizer.identity, tokenizer.unknown_id
    with writing(prefix, record, tokenizer.vocab_size, name) as writer:
        for place, tokens, trained, remarks in encoder.encode(conversations):
            turns = np.flatnonzero(np.diff(trained, prepend=False))
            lengths = np.diff(turns, prepend=0, append=len(tokens))
            writer.add_in_sequences(tokens, [*lengths, *[0] * (len(lengths) % 2)])
            record.tokens += len(tokens)
            record.documents += 1
            record.unknown_tokens += 0 if unknown is None else tokens.count(unknown)
            chat.trained_tokens += int(trained.sum())
            for key in remarks:
                chat.remarks[key] = chat.remarks.get(key, 0) + 1
                chat.first_places.setdefault(key, place)
            progress(record)
        if not record.documents:
            raise UserError(f"{shown(name)} holds no conversations\nCheck the files.")
    return record
