"""`pipeloom.train` and `pipeloom.plan`. Each runs in a child process, and leaves this one alone."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

# The child gets the caller's sys.path, so it imports the same Pipeloom.
_CHILD = (
    "import json, sys; request = json.load(sys.stdin); sys.path[:] = request.pop('path'); "
    "from pipeloom.api_child import main; main(**request)"
)


class Error(Exception):
    """A mistake or a failed run, with the message that the command would print."""


@dataclass(frozen=True)
class Run:
    dir: Path
    checkpoint: Path | None  # the newest
    metrics: list[dict[str, Any]] = field(repr=False)  # metrics.jsonl, a dict for each step


def plan(overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The object that `pipeloom plan --json OVERRIDES` prints."""
    return _call("plan", overrides)


def train(overrides: Sequence[str] = ()) -> Run:
    """Run `pipeloom train OVERRIDES`. On Ctrl-C it saves, then raises KeyboardInterrupt."""
    answer = _call("train", overrides)
    folder, checkpoint = Path(answer["dir"]), answer["checkpoint"]
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    return Run(folder, checkpoint and Path(checkpoint), [json.loads(line) for line in lines])


def _call(command: str, overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(overrides, str):
        raise Error(f"the overrides are one text\nGive a list, such as {overrides.split()!r}.")
    with tempfile.TemporaryDirectory(prefix="pipeloom-") as folder:
        answer_file = Path(folder, "answer.json")
        request = {
            "path": [str(entry) for entry in sys.path],
            "command": command,
            "arguments": [str(override) for override in overrides],
            "answer_file": str(answer_file),
            "caller": os.getpid(),
        }
        status = _run_child(json.dumps(request))
        answer: dict[str, Any] = (
            json.loads(answer_file.read_bytes()) if answer_file.exists() else {}
        )
    if status or "result" not in answer:
        raise Error(answer.get("error") or f"{command} ended with status {status}; see its output")
    return dict(answer["result"])


def _run_child(request: str) -> int:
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
        start_new_session=True,  # we forward Ctrl-C, so the terminal must not send it too
    )
    relays = [
        threading.Thread(target=_relay, args=(getattr(child, name), stream), daemon=True)
        for name, stream in relayed.items()
    ]
    for relay in relays:
        relay.start()
    try:
        assert child.stdin
        with child.stdin:
            child.stdin.write(request)
        return child.wait()
    except BaseException as error:
        _stop(child, signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        raise
    finally:
        for relay in relays:
            relay.join(5)  # a process that outlives the child may hold the pipe open


def _stop(child: "subprocess.Popen[str]", number: int) -> None:
    """Signal the child and wait for it to save. Another Ctrl-C makes it stop at once."""
    while child.poll() is None:
        try:
            child.send_signal(number)
            child.wait()
        except KeyboardInterrupt:
            number = signal.SIGINT


def _relay(pipe: IO[str], stream: IO[str]) -> None:
    with pipe:
        for line in pipe:
            try:
                stream.write(line)
                stream.flush()
            except (OSError, ValueError):  # closed, or an encoding error: keep draining the pipe
                continue
