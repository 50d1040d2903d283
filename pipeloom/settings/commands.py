"""Commands that we print for the user to paste."""

import shlex
import sys
from pathlib import Path


def resume_command(arguments: list[str], run_dir: Path) -> str:
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("train.py") else ["pipeloom", "train"]
    kept = [
        argument
        for argument in arguments
        if not argument.lstrip("+").startswith(("run.dir=", "train.exit_at_step="))
    ]
    return shlex.join([*program, *kept, f"run.dir={run_dir}"])
