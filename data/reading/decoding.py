"""Reads a file as chunks of text, whatever its compression, Unicode encoding and line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import zstandard

from conf.errors import UserError
from conf.messages import shown

_CHUNK_BYTES = 2**18


def read_text(file: io.BufferedReader, path: Path) -> Iterator[str]:
    """The file's text, with every line end as a line feed and no byte order mark."""
    line = 1
    try:
        for text in _decoded(_decompressed(file)):
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"{shown(path)}, line {line}: a zero byte, so this is not text\n"
                    "Save it as UTF-8 text, plain or compressed with gzip or zstd."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise UserError(
            f"{shown(path)}, line {line}: bytes that are not {error.encoding.upper()} "
            f"({error.object[error.start : error.end].hex(' ')})\n"
            "Save it as UTF-8, for example with: iconv -f WINDOWS-1252 -t UTF-8"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise UserError(
            f"{shown(path)}, after line {line - 1}: the compressed data is damaged or cut short "
            f"({error})\nCopy or download the file again."
        ) from None


def _decoded(chunks: Iterator[bytes]) -> Iterator[str]:
    """On a bad byte, yields all the text before it, so that the caller knows its line."""
    head = next(chunks, b"")
    decoder = codecs.getincrementaldecoder(json.detect_encoding(head))()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in chain([head], chunks, [b""]):
        before = decoder.getstate()
        try:
            yield newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError:
            decoder.setstate(before)
            good = []
            with suppress(UnicodeDecodeError):
                for at in range(len(chunk)):
                    good.append(decoder.decode(chunk[at : at + 1]))
            yield newlines.decode("".join(good), final=True)
            raise


def _decompressed(file: io.BufferedReader) -> Iterator[bytes]:
    """Chunks, none of them empty. Content decides: browsers unpack a file and keep its name."""
    magic = file.peek(4)[:4]
    skippable_frame = magic[1:] == b"\x2a\x4d\x18"  # pzstd starts with one
    if magic == zstandard.FRAME_HEADER or skippable_frame:
        return _unzstd(file)
    stream = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _unzstd(file: io.BufferedReader) -> Iterator[bytes]:
    # Not stream_reader, which takes a file that was cut short for a whole one.
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = decompressor.decompressobj()
    while packed := file.read(1024):  # little, because it may grow 32,000-fold
        while packed:
            if frame.eof:
                frame = decompressor.decompressobj()
            chunk = frame.decompress(packed)
            for start in range(0, len(chunk), _CHUNK_BYTES):
                yield chunk[start : start + _CHUNK_BYTES]
            packed = frame.unused_data
    if not frame.eof:
        raise EOFError("it ends inside a frame")
