"""Pipeloom's own commands, as we print them for the user to paste."""

import sys
from pathlib import Path
from typing import Any

from conf.shell import shell_line
from pipeloom.settings.quoting import as_typed
from training.saved_config import escaped

__all__ = ["override", "resume_command", "shell_line"]


def override(key: str, value: Any) -> str:
    """The word that sets `key` to exactly this text, path, number or list."""
    return f"{key}={as_typed(key, escaped(value))}"


def resume_command(arguments: list[str], run_dir: Path) -> str:
    """`arguments` are those of a Request."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["pipeloom", "train"]
    keys = [argument.lstrip("+").partition("=")[0] for argument in arguments]
    replaced = ("run.dir", "train.exit_at_step")
    kept = [word for word, key in zip(arguments, keys, strict=True) if key not in replaced]
    if "train.exit_at_step" in keys and ("--config-dir" in keys or "train" in keys):
        kept.append("train.exit_at_step=null")  # the user's files may set it too
    return shell_line([*program, *kept, override("run.dir", run_dir)])
