"""Keeps a run alive when its output is closed, as after `| head` or a dropped connection."""

import errno
import io
import os
import sys
from typing import Any

_READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Outlet(io.FileIO):
    any_error = False

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not self.any_error and error.errno not in _READER_GONE:
                raise
            return len(data)


def outlive_readers(any_error: bool = False) -> None:
    """Make stdout and stderr ignore a closed reader. With `any_error`, also a full disk."""
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        old = getattr(sys, name)
        if old is None:  # it was closed from the start
            setattr(sys, name, io.TextIOWrapper(_Outlet(os.devnull, "w"), "utf-8", "replace"))
        else:
            old.flush()
            outlet = _Outlet(descriptor, "w", closefd=False)
            outlet.any_error = any_error
            # A character that the encoding lacks must not end a run either.
            new = io.TextIOWrapper(
                io.BufferedWriter(outlet), old.encoding, "backslashreplace", line_buffering=True
            )
            setattr(sys, name, new)
