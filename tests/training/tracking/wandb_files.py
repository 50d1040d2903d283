"""Reads W&B's local run logs back: 32 KiB blocks of checksummed protobuf records."""

import json
import struct
import zlib

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST_PART = 1, 4


def records(run_dir, kind):
    """The records of one kind from all of a run's logs, oldest first."""
    paths = sorted(run_dir.glob("wandb/*run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    found = [record for path in paths for record in _read(path.read_bytes())]
    return [getattr(record, kind) for record in found if record.WhichOneof("record_type") == kind]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_dir):
    return [values(record.item) for record in records(run_dir, "history")]


def _read(data):
    position, pending = HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        checksum, size, kind = struct.unpack_from("<IHB", data, position)
        part = data[position + HEADER : position + HEADER + size]
        if len(part) < size:  # the writer was killed
            return
        assert zlib.crc32(bytes([kind]) + part) == checksum
        position += HEADER + size
        pending += part
        if kind in (WHOLE, LAST_PART):
            yield Record.FromString(pending)
            pending = b""
