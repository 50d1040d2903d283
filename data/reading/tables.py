"""Streams the documents of Parquet and Arrow files."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import shown
from data.reading.records import BadRecord, Document, as_document, find_key


def table_documents(file: io.BufferedReader, path: Path, kind: str, key: str) -> Iterator[Document]:
    """`kind` is parquet or arrow. The position of `file` follows the reading."""
    import pyarrow as pa

    number = 1
    try:
        for column in (
            _parquet_columns(file, key) if kind == "parquet" else _arrow_columns(file, path, key)
        ):
            for value in column:
                yield as_document(value.as_py())
                number += 1
    except UnicodeDecodeError:
        raise UserError(
            f"{shown(path)}, row {number}: bytes that are not UTF-8\nMend or remove that row."
        ) from None
    except BadRecord as error:
        raise UserError(f"{shown(path)}, row {number}: {error}") from None
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"cannot read {shown(path)} as {kind.title()}: {shown(error)}\n"
            "Copy or download the file again."
        ) from None


def _parquet_columns(file: io.BufferedReader, key: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # These settings stream a row group instead of loading it whole.
    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    names = table.schema_arrow.names
    for batch in table.iter_batches(64, columns=[names[find_key(names, key)]], use_threads=False):
        yield batch.column(0)


def _arrow_columns(file: io.BufferedReader, path: Path, key: str) -> Iterator[Any]:
    """Mapped, because one batch may be the whole file. `datasets` writes the stream format."""
    import pyarrow as pa

    seekable = file.read(6) == b"ARROW1"
    open_table = pa.ipc.open_file if seekable else pa.ipc.open_stream
    with pa.memory_map(str(path)) as mapped:
        column = find_key(open_table(mapped).schema.names, key)
        mapped.seek(0)
        table = open_table(mapped, options=pa.ipc.IpcReadOptions(included_fields=[column]))
        batches = map(table.get_batch, range(table.num_record_batches)) if seekable else table
        for number, batch in enumerate(batches):
            batch.validate(full=True)  # damaged offsets would crash the process
            share = number / table.num_record_batches if seekable else mapped.tell() / mapped.size()
            file.seek(int(share * mapped.size()))
            yield batch.column(0)
