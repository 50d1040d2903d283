"""`pipeloom prepare`: text, JSON, CSV, Parquet and Arrow to Megatron's .bin and .idx."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from data.cache import locked
from data.chat.masks import ChatEncoder
from data.chat.pairs import PairReader, holds_pairs
from data.chat.records import ConversationReader, holds_conversations
from data.chat.template import ChatTemplate
from data.indexed import pair
from data.prepare import Record, prepare, prepare_conversations
from data.reading.files import RECORD_SUFFIX
from data.reading.records import DocumentReader, RecordReader
from data.sources import data_files
from data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from pipeloom.settings.quoting import override
from pipeloom.settings.usage import Parser
from support.errors import UserError
from support.log import progress_log
from support.progress import progress
from support.text import shell_line, shown, some


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    prefix = _output_prefix(options.output)
    with progress("listing the files"):
        files = data_files(options.inputs, options.text_key)
    tokenizer = load_tokenizer(options.tokenizer).with_bos(options.add_bos, "--add-bos")
    reader, write = _choose_work(options, files, tokenizer)
    size = sum(file.stat().st_size for file in files)
    with locked(prefix), _progress(reader, size) as report:
        verb = "Replaced" if pair(prefix)[1].exists() else "Wrote"
        record = write(prefix, some(options.inputs, 3), report)
    print(f"{verb} {shown(prefix)}.bin and .idx: {record.describe()}")
    for notice in record.notices():
        print(f"It has {notice}")
    overrides = [override("data.sources", [prefix]), override("data.tokenizer", tokenizer.name)]
    if options.chat_template:
        overrides.append(override("data.chat_template", options.chat_template))
    if options.add_bos != "auto":
        overrides.append(f"data.add_bos={options.add_bos}")
    print(f"Train on it with: pipeloom train {shell_line(overrides)}")
    return 0


def _choose_work(
    options: argparse.Namespace, files: list[Path], tokenizer: Tokenizer
) -> tuple[RecordReader, Callable[[Path, str, Callable[[Record], None]], Record]]:
    pairs = holds_pairs(files, options.text_key)
    if not (pairs or holds_conversations(files, options.text_key)):
        documents = DocumentReader(files, options.text_key)
        # A faulty first record, and an input without any, have errors of their own.
        if options.chat_template and next(iter(documents), None) is not None:
            raise UserError("--chat-template has no effect: the input is plain text\nRemove it.")
        return documents, partial(prepare, documents, tokenizer)
    if options.add_bos != "auto" and not pairs:
        raise UserError(
            "--add-bos has no effect: conversations start as their template says\nRemove it."
        )
    setting = "--chat-template (in training, data.chat_template)"
    encoder = ChatEncoder(ChatTemplate(tokenizer, options.chat_template, setting))
    conversations = (PairReader if pairs else ConversationReader)(files, options.text_key)
    return conversations, partial(prepare_conversations, conversations, encoder, pairs=pairs)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="pipeloom prepare",
        description="Tokenize text, JSON, CSV (also .gz and .zst), Parquet and Arrow into "
        "Megatron's .bin and .idx. A text file is one document; so is a JSON object or a table's "
        "row, which may also hold a conversation.",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a glob")
    add("--output", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    add(
        "--tokenizer",
        default="bytes",
        metavar="NAME",
        help="bytes (the default), a Hugging Face name, a folder or a tokenizer.json",
    )
    add(
        "--text-key",
        default="auto",
        metavar="KEY",
        help="the text's field (default: auto, a record's conversation or else its text)",
    )
    add("--chat-template", metavar="FILE", help="for conversations (default: the tokenizer's)")
    add(
        "--add-bos",
        default="auto",
        type=str.lower,
        choices=("auto", "true", "false"),
        help="start each document with BOS (default: auto, if the tokenizer starts a text so)",
    )
    return parser.parse_intermixed_args(arguments)


def _output_prefix(output: str) -> Path:
    prefix = Path(output).expanduser()
    if output.endswith("/") or prefix.name in ("", ".."):
        raise UserError(
            f"--output {shown(output)} is a folder, not the start of a file's name\n"
            f"Write it like --output {shown(prefix / 'corpus')}."
        )
    if prefix.suffix in (".bin", ".idx"):
        prefix = prefix.with_suffix("")
    for path in pair(prefix):
        if path.exists() and not Path(f"{prefix}{RECORD_SUFFIX}").exists():
            raise UserError(
                f"{shown(path)} exists, and pipeloom prepare did not write it\n"
                "Delete it, or choose another --output."
            )
    return prefix


@contextmanager
def _progress(reader: RecordReader, size: int) -> Iterator[Callable[[Record], None]]:
    """A bar on a terminal, and a plain line now and then in a log."""
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=size)
    with (
        bar,
        progress(
            "preparing", size, progress_log.info if bar.disable else lambda line: None
        ) as meter,
    ):

        def report(record: Record) -> None:
            meter.doing, meter.done = f"preparing ({record.describe()})", reader.bytes_read
            bar.update(task, completed=meter.done, description=record.describe())

        yield report
