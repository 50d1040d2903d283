"""How earlier releases read data, so that their runs go on with the same samples.

A run's data state keeps the version that the run began with. Version 1 was written by two releases,
of which the first chose files by fewer rules, and masked documents by the index alone.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data.cache import Readers
from data.chat.conversation import Conversation, assemble, messages_in, present_fields
from data.chat.records import ConversationReader
from data.positions import DataState
from data.prepare import Record
from data.reading import files as listing
from data.reading.records import DocumentReader
from data.tokenizing.tokenizer import Tokenizer
from support.errors import UserError


@dataclass(frozen=True)
class Rules:
    """The defaults are those of a new run."""

    holds_out_evenly: bool = True
    masks_at_end_tokens: bool = True
    of_split: Callable[[str, list[Path], bool], list[Path]] = listing.of_split
    # For a path, and whether it is validated on: the files that the run may have begun with.
    earlier_files: Callable[[str, bool], list[list[Path]]] = lambda name, validating: []
    earlier_readers: Readers = Readers()


def rules_of_run(saved: DataState, was_masked: bool) -> Rules:
    """`was_masked` is the data.mask_documents of the run that saved this state."""
    masks_at_end_tokens = saved.cut_at_ends or not (was_masked and saved.positions)
    if saved.version > 1:
        return Rules(masks_at_end_tokens=masks_at_end_tokens)
    readers = Readers(_Version1Documents, _Version1Conversations, table_revision=0, chat_revision=2)
    return Rules(False, masks_at_end_tokens, _version_1_split, _version_1_files, readers)


def is_from_first_release(record: Record, tokenizer: Tokenizer) -> bool:
    """Whether version 0.1.0 prepared it with this tokenizer, of which it read fewer tokens."""
    with suppress(UserError):  # then it could not load the tokenizer
        if not record.tokenizer_identity:
            return record.tokenizer_fingerprint == tokenizer.as_released().fingerprint
    return False


class _Version1Documents(DocumentReader):
    parses_json_type = False


class _Version1Conversations(ConversationReader):
    parses_json_type = False

    def __init__(self, files: list[Path], text_key: str) -> None:
        super().__init__(files, text_key, _version_1_conversation)


def _version_1_conversation(record: dict[str, Any]) -> Conversation:
    fields = present_fields(record)
    return assemble(fields, messages_in(fields))


def _version_1_files(name: str, validating: bool) -> list[list[Path]]:
    found = listing.expand(name)
    first = [file for file, named in found.items() if listing.is_readable(file, named)]
    first = [file for file in first if listing.file_format(file) not in ("arrow", "csv")]
    second = [file for file in listing.readable(name, found) if listing.file_format(file) != "csv"]
    try:
        second = listing.without_descriptions(name, found, second)
    except UserError:  # only the first release could have read it
        second = []
    second = _version_1_split(name, second, validating)
    choices = [second] if validating else [second, first]
    return [listing.once_each(files) for files in choices if files]


def _version_1_split(name: str, files: list[Path], validating: bool) -> list[Path]:
    """A split's word counted anywhere in a name, and all training splits were read together."""
    names = listing.split_names(files, listing.common_root(name, files))
    splits = {file: listing.split_of(part) for file, part in names.items()}
    unwanted = listing.other_splits(splits, validating)
    return [file for file in files if file not in unwanted] or files
