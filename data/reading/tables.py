"""Streams the documents of Parquet and Arrow files."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from conf.errors import UserError
from conf.messages import shown
from data.reading.records import BadRecord, Document, as_document, find_key

Choose = Callable[[list[str]], list[int]]  # from a table's columns, those to read
Item = TypeVar("Item")


def table_documents(file: io.BufferedReader, path: Path, kind: str, key: str) -> Iterator[Document]:
    return table_rows(
        file, path, kind, lambda names: [find_key(names, key)], lambda _, row: as_document(row[0])
    )


def table_rows(
    file: io.BufferedReader,
    path: Path,
    kind: str,
    choose: Choose,
    convert: Callable[[list[str], list[Any]], Item],
) -> Iterator[Item]:
    """What `convert` makes of each row's names and values.

    `kind` is parquet or arrow. The position of `file` follows the reading.
    """
    import pyarrow as pa

    number, parquet = 1, kind == "parquet"
    try:
        for batch in _parquet(file, choose) if parquet else _arrow(file, path, choose):
            names = batch.schema.names
            for values in zip(*batch.columns, strict=True):
                yield convert(names, [value.as_py() for value in values])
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


def _parquet(file: io.BufferedReader, choose: Choose) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # These settings stream a row group instead of loading it whole.
    table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    names = table.schema_arrow.names
    yield from table.iter_batches(64, columns=[names[i] for i in choose(names)], use_threads=False)


def _arrow(file: io.BufferedReader, path: Path, choose: Choose) -> Iterator[Any]:
    """Map the file, because one batch may be all of it. `datasets` writes the stream format."""
    import pyarrow as pa

    seekable = file.read(6) == b"ARROW1"
    open_table = pa.ipc.open_file if seekable else pa.ipc.open_stream
    with pa.memory_map(str(path)) as mapped:
        columns = choose(open_table(mapped).schema.names)
        mapped.seek(0)
        table = open_table(mapped, options=pa.ipc.IpcReadOptions(included_fields=columns))
        batches = map(table.get_batch, range(table.num_record_batches)) if seekable else table
        for number, batch in enumerate(batches):
            batch.validate(full=True)  # damaged offsets would crash the process
            share = number / table.num_record_batches if seekable else mapped.tell() / mapped.size()
            file.seek(int(share * mapped.size()))
            yield batch
