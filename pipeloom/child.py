"""The caller's side of the process in which Pipeloom runs, so that the caller's is left alone."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

# The child gets the caller's sys.path, so it imports the same Pipeloom.
_CHILD = (
    "import json, sys; request = json.load(sys.stdin); sys.path[:] = request.pop('path'); "
    "from pipeloom.api_child import main; main(**request)"
)
Settings = Sequence[Any] | Mapping[str, Any]  # overrides, or keys with their values


class Error(Exception):
    """A mistake or a failed run, with the message that the command would print."""


class Child:
    def __init__(self, command: str, settings: Settings, connection: int | None = None) -> None:
        """The child inherits the file descriptor `connection`."""
        if isinstance(settings, str):
            raise Error(f"the overrides are one text\nGive a list, such as {settings.split()!r}.")
        self._command, self._folder = command, tempfile.TemporaryDirectory(prefix="pipeloom-")
        self._answer_file = Path(self._folder.name, "answer.json")
        request = {
            "path": [str(entry) for entry in sys.path],
            "command": command,
            "settings": dict(settings)
            if isinstance(settings, Mapping)
            else list(map(str, settings)),
            "answer_file": str(self._answer_file),
            "caller": os.getpid(),
            "connection": connection,
        }
        started: Future[subprocess.Popen[str]] = Future()
        # A child dies with the thread that started it, so that thread lives for as long as it does.
        arguments = json.dumps(request, default=_plain), connection, started
        self._thread = threading.Thread(target=_run, args=arguments, daemon=True)
        self._thread.start()
        self.process = started.result()

    def result(self) -> Any:
        """Wait for its end. It is None if the child ended well, and gave no answer."""
        status = self.process.wait()
        self._thread.join()
        with self._folder:
            is_there = self._answer_file.exists()
            answer = json.loads(self._answer_file.read_bytes()) if is_there else {}
        if status:
            ended = f"{self._command} ended with status {status}; see its output"
            raise Error(answer.get("error") or ended)
        return answer.get("result")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _run(request: str, connection: int | None, started: "Future[subprocess.Popen[str]]") -> None:
    try:
        # A notebook shows what goes through sys.stdout, which is not the process's own output.
        streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
        relayed = {name: stream for name, stream in streams.items() if not stream.isatty()}
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if "stdout" in relayed else None,
            stderr=subprocess.PIPE if "stderr" in relayed else None,
            env={**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"},
            encoding="utf-8",
            errors="replace",
            pass_fds=[] if connection is None else [connection],
            start_new_session=True,  # we forward Ctrl-C, so the terminal must not send it too
        )
    except Exception as error:
        started.set_exception(error)
        return
    started.set_result(child)
    relays = [
        threading.Thread(target=_relay, args=(getattr(child, name), stream), daemon=True)
        for name, stream in relayed.items()
    ]
    for relay in relays:
        relay.start()
    assert child.stdin
    with suppress(OSError), child.stdin:  # if it has died already, its status says so
        child.stdin.write(request)
    child.wait()
    for relay in relays:
        relay.join(5)  # a process that outlives the child may hold the pipe open


def _relay(pipe: IO[str], stream: IO[str]) -> None:
    with pipe:
        for line in pipe:
            with suppress(OSError, ValueError):  # closed, or an encoding error: keep draining
                stream.write(line)
                stream.flush()
