"""Reads a file as chunks of text, whatever its compression, Unicode encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import zstandard

from conf.errors import UserError
from data.messages import shown

_CHUNK_BYTES = 2**18
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(file: io.BufferedReader, path: Path) -> Iterator[str]:
    """The file's text, with every line end as a line feed and no byte order mark."""
    line = 1
    try:
        chunks = _decompressed(file)
        head = b""
        while len(head) < 1024 and (chunk := next(chunks, b"")):
            head += chunk
        mark, encoding = _encoding(head)
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        for chunk in chain(filter(None, [head.removeprefix(mark)]), chunks, [b""]):
            text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"{shown(path)}, line {line}: a zero byte, so this is not text\n"
                    "Save it as UTF-8 text, plain or compressed with gzip or zstd."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += newlines.decode(error.object[: error.start].decode(encoding), True).count("\n")
        raise UserError(
            f"{shown(path)}, line {line}: bytes that are not {encoding.upper()} "
            f"({error.object[error.start : error.end].hex(' ')})\n"
            "Save it as UTF-8, for example with: iconv -f WINDOWS-1252 -t UTF-8"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise UserError(
            f"{shown(path)}, after line {line - 1}: the compressed data is damaged or cut short "
            f"({error})\nCopy or download the file again."
        ) from None


def _encoding(head: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return mark, encoding
    # Without a mark, UTF-16 shows by the zero in every other byte of Latin text.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 + 8 * min(even, odd):
        return b"", "utf-16-be" if even > odd else "utf-16-le"
    return b"", "utf-8"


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
