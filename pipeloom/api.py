"""The commands as functions. Each takes a list of overrides, or a dict of keys and values."""

import json
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeloom.child import Child, Error, Settings


@dataclass(frozen=True)
class Run:
    dir: Path
    checkpoint: Path | None  # the newest
    metrics: list[dict[str, Any]] = field(repr=False)  # metrics.jsonl, a dict for each step


def plan(overrides: Settings = ()) -> dict[str, Any]:
    """The object that `pipeloom plan --json OVERRIDES` prints."""
    return _call("plan", overrides)


def train(overrides: Settings = ()) -> Run:
    """Run `pipeloom train OVERRIDES`. On Ctrl-C it saves, then raises KeyboardInterrupt."""
    answer = _call("train", overrides)
    folder, checkpoint = Path(answer["dir"]), answer["checkpoint"]
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    return Run(folder, checkpoint and Path(checkpoint), [json.loads(line) for line in lines])


def eval(arguments: Settings = ()) -> dict[str, Any]:
    """The object that `pipeloom eval ARGUMENTS` prints."""
    return _call("eval", arguments)


def export(arguments: Settings) -> Path:
    """Run `pipeloom export ARGUMENTS`. A dict has `checkpoint`, `out` and the options."""
    if isinstance(arguments, Mapping):
        options = {f"--{key.replace('_', '-')}": value for key, value in arguments.items()}
        places = [options.pop(key) for key in ("--checkpoint", "--out") if key in options]
        # By identity, because a step of 0 equals False.
        given = [(key, on) for key, on in options.items() if on is not None and on is not False]
        arguments = [*(key if on is True else f"{key}={on}" for key, on in given), "--", *places]
    return Path(_call("export", arguments)["out"])


def _call(command: str, settings: Settings) -> dict[str, Any]:
    child = Child(command, settings)
    try:
        child.process.wait()
    except BaseException as error:
        _stop(child, signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
        raise
    if (result := child.result()) is None:
        raise Error(f"{command} ended without a result; see its output")
    return dict(result)


def _stop(child: Child, number: int) -> None:
    """Signal the child and wait for it to save. Another Ctrl-C makes it stop at once."""
    while child.process.poll() is None:
        try:
            child.process.send_signal(number)
            child.process.wait()
        except KeyboardInterrupt:
            number = signal.SIGINT
    with suppress(Error):
        child.result()
