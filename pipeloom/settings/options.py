"""A command line's options, and its overrides in the one form key=value."""

import argparse
import ast
import re
from pathlib import Path
from typing import Any

from pipeloom.cli import COMMANDS
from pipeloom.settings.guesses import unknown_flag
from pipeloom.settings.keys import KEY_TYPES, is_section, is_text
from pipeloom.settings.parser import Parser
from pipeloom.settings.quoting import as_typed
from pipeloom.settings.usage import GROUPS, usage

_DASHED = re.compile(r"--(?P<sign>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL)


def parse_options(arguments: list[str], command: str) -> argparse.Namespace:
    """Parse a command's options. With --help, print the usage and exit."""
    parser = Parser(f"pipeloom {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    folder = parser.add_mutually_exclusive_group()
    folder.add_argument("-cd", "--config-dir")
    folder.add_argument("-cp", "--config-path")
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg always resolves
    parser.set_defaults(multirun=False)
    if command == "train":
        parser.add_argument("-m", "--multirun", action="store_true")
    words = [word for argument in arguments for word in _without_dashes(argument)]
    options, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        raise unknown_flag(unknown[0], re.findall(r"--[\w-]+", usage(command, "")))
    if options.help:
        print(usage(command, COMMANDS[command]))
        raise SystemExit(0)
    given = options.config_path or options.config_dir
    if given and not Path(given).is_dir():
        parser.error(f"--config-{'path' if options.config_path else 'dir'} {given} is not a folder")
    if options.config_path:  # as in Hydra, the folder that has the main config
        options.config_dir, options.config_name = given, options.config_name or "config"
    return options


def _without_dashes(argument: str) -> list[str]:
    """`wandb agent` passes --key=value, with Python's str() of the value."""
    if not (match := _DASHED.fullmatch(argument)):
        return [argument]
    sign, key, text = match.groups()
    if not (sign or "." in key or key in KEY_TYPES or key in GROUPS or is_section(key)):
        return [argument]
    if is_text(key) and text != "None":
        return [f"{key}={text}"]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return [argument[2:]]
    # Accept only Python's own spelling, so that a typed [1.10] does not become [1.1].
    return _overrides(sign, key, value) if repr(value) == text else [argument[2:]]


def _overrides(sign: str, key: str, value: Any) -> list[str]:
    if isinstance(value, dict) and is_section(key):  # a sweep's nested parameters
        return [word for name in value for word in _overrides("", f"{key}.{name}", value[name])]
    whole = isinstance(value, float) and value.is_integer()
    if whole and KEY_TYPES.get(key) in (int, int | None):  # a quantized distribution's 32.0
        value = int(value)
    return [f"{sign}{key}={as_typed(key, value)}"]
