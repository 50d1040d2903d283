"""The errors for a key or a flag that does not exist. They guess only where a key is close."""

from difflib import get_close_matches

from conf.errors import UserError
from conf.messages import shown
from pipeloom.settings.keys import KEY_TYPES
from pipeloom.settings.megatron_flags import SETTINGS, UNITS
from pipeloom.settings.usage import GROUPS

_CLOSE = 0.8  # one wrong letter in five


def unknown_key(key: str) -> UserError:
    close = _close_keys(key)
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    return UserError(f"{shown(key)} is not a config key\n{hint}--help lists all keys.")


def unknown_flag(word: str, options: list[str]) -> UserError:
    flag = word.partition("=")[0]
    name = flag.lstrip("-").replace("-", "_")
    if (megatron := flag.replace("_", "-")) in SETTINGS:
        setting = SETTINGS[megatron]
        way_out = f"Write {_with_value(setting)}" if setting else "Leave it out: it is not needed"
        unit = f", {UNITS[megatron]}" if megatron in UNITS else ""
        return UserError(f"{flag} is a flag of Megatron-LM\n{way_out}{unit}.")
    if name in KEY_TYPES or name in GROUPS:
        return UserError(f"{flag} needs its value after a '='\nWrite {name}=VALUE.")
    close = get_close_matches(flag, options, 1, _CLOSE) or [*map(_with_value, _close_keys(name))]
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    return UserError(
        f"unrecognized arguments: {shown(flag)}\n{hint}--help lists all options and keys."
    )


def _with_value(setting: str) -> str:
    return setting if "=" in setting else f"{setting}=VALUE"


def _close_keys(key: str) -> list[str]:
    """Compare only the last name: a long common section would make any two keys look close."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    names = {known: known.rpartition(".")[2] for known in [*KEY_TYPES, *GROUPS]}
    if same := [known for known in names if names[known] == name]:
        return same
    if setting := SETTINGS.get(f"--{name.replace('_', '-')}"):
        return [setting]
    beside = {known: names[known] for known in names if known.rpartition(".")[0] == section}
    longer = [known for known in beside if f"_{name}_" in f"_{names[known]}_"]
    return _misspelt(name, beside) or longer or _misspelt(name, names)


def _misspelt(name: str, names: dict[str, str]) -> list[str]:
    close = get_close_matches(name, names.values(), 1, _CLOSE)
    return [known for known in names if names[known] in close]
