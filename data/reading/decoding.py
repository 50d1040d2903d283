"""Reads a file as chunks of text, whatever its compression, Unicode encoding and line ends."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zstandard

from conf.errors import UserError
from conf.messages import shown

_CHUNK_CHARACTERS = 2**18


def read_text(file: io.BufferedReader, path: Path) -> Iterator[str]:
    """The file's text, with every line end as a line feed and no byte order mark."""
    line = 1
    try:
        stream = _decompressed(file)
        encoding = json.detect_encoding(stream.peek(4)[:4])
        # A bad byte comes through as a lone surrogate, so that its line can be named.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as reader:
            while text := reader.read(_CHUNK_CHARACTERS):
                _check_text(text, path, line, encoding)
                line += text.count("\n")
                yield text
    except UnicodeDecodeError as error:  # UTF-16 and UTF-32 have bad bytes with no such escape
        raise UserError(
            f"{shown(path)}: bytes that are not {error.encoding.upper()}\n"
            "Copy the file again, or save it as UTF-8."
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise UserError(
            f"{shown(path)}, after line {line - 1}: the compressed data is damaged or cut short "
            f"({error})\nCopy or download the file again."
        ) from None


def _check_text(text: str, path: Path, line: int, encoding: str) -> None:
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise UserError(
            f"{shown(path)}, line {line}: a zero byte, so this is not text\n"
            "Save it as UTF-8 text, plain or compressed with gzip or zstd."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        byte = text[error.start].encode(errors="surrogateescape").hex()
        name = encoding.removesuffix("-sig").upper()
        raise UserError(
            f"{shown(path)}, line {line}: bytes that are not {name} ({byte})\n"
            "Save it as UTF-8, for example with: iconv -f WINDOWS-1252 -t UTF-8"
        ) from None


def _decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Detect compression by content, because browsers may unpack a file and keep its name."""
    magic = file.peek(4)[:4]
    skippable_frame = magic[1:] == b"\x2a\x4d\x18"  # pzstd starts with one
    if magic == zstandard.FRAME_HEADER or skippable_frame:
        return io.BufferedReader(_ZstdFile(file))
    if magic.startswith(b"\x1f\x8b"):
        return io.BufferedReader(gzip.GzipFile(fileobj=file))  # so that a peek spans members
    return file


class _ZstdFile(io.RawIOBase):
    """A zstd reader that notices truncation, which zstandard's own stream_reader does not."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame = self._decompressor.decompressobj()
        self._unread = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._unread.readinto(buffer)):
            # Read little at a time, because the data may expand 32,000-fold.
            packed = self._frame.unused_data or self._file.read(1024)
            if self._frame.eof:
                if not packed:
                    break
                self._frame = self._decompressor.decompressobj()
            elif not packed:
                raise EOFError("it ends inside a frame")
            self._unread = io.BytesIO(self._frame.decompress(packed))
        return size
