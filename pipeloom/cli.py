"""Finds the command, runs it, and turns a user's mistake into one message."""

import importlib
import locale
import os
import sys
from contextlib import suppress
from typing import NoReturn

from support.errors import UserError, out_of_memory
from support.log import outlive_readers, to_stderr
from support.version import __version__

COMMANDS = {
    "train": "Train a model",
    "resume": "Go on with a run, from its own saved settings",
    "compare": "Show how runs differ, their results and their curves",
    "plan": "Show a run's layout, memory and bubble without starting it",
    "preview": "Show the first training rows, with the trained tokens marked",
    "verify": "Compare a parallel set-up with one process",
    "doctor": "Check this machine or cluster, and measure its speeds",
    "eval": "Measure validation loss and perplexity",
    "generate": "Show what a model says to a few prompts",
    "prepare": "Tokenize text or conversations into Megatron's .bin and .idx",
    "export": "Write a checkpoint as a Hugging Face model",
    "inspect": "Describe a checkpoint and check its sums",
}


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if sys.stdout is sys.__stdout__:  # a calling program may have replaced the streams
        outlive_readers(any_error=arguments[:1] in (["train"], ["resume"]))
    if locale.getencoding() in ("ANSI_X3.4-1968", "US-ASCII"):
        os.environ["PYTHONUTF8"] = "1"  # torch reads files of its own in the default encoding
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    try:
        status = run(arguments)
    except UserError as error:
        to_stderr(f"error: {error}")
        status = 2
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        if not (message := out_of_memory(error, "pipeloom")):
            raise
        to_stderr(f"error: {message}")
        status = 1
    sys.exit(status)


def run(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print("usage: pipeloom COMMAND [--help]\n")
        for command, summary in COMMANDS.items():
            print(f"  {command:<10}{summary}")
        return 0
    if name == "--version":
        print(f"pipeloom {__version__}")
        return 0
    if name not in COMMANDS:
        raise UserError(f"{name!r} is not a command\nChoose from {', '.join(COMMANDS)}.")
    # Imported only now, so that no command pays for another's libraries.
    status: int = importlib.import_module(f"pipeloom.commands.{name}").main(arguments[1:])
    return status
