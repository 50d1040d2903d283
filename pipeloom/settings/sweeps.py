"""From the overrides of a command line to those of each job."""

from itertools import product
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from conf.errors import UserError
from conf.messages import shown, some
from pipeloom.settings.keys import KEY_TYPES
from pipeloom.settings.own_configs import own_options
from pipeloom.settings.quoting import as_typed, quote_value
from pipeloom.settings.usage import GROUPS, group_options


class Setting(NamedTuple):
    sign: str
    key: str
    value: str  # as typed

    def __str__(self) -> str:
        return f"{self.sign}{self.key}={self.value}"

    def for_hydra(self, multirun: bool = False) -> str:
        value = quote_value(self.key, self.value, KEY_TYPES.get(self.key), multirun)
        return f"{self.sign}{self.key}={value}"


def combinations(
    settings: list[Setting], multirun: bool, folder: str | None
) -> list[tuple[Setting, ...]]:
    """Each job's settings, as one would type them for that job alone."""
    return list(product(*(_choices(setting, multirun, folder) for setting in settings)))


def _choices(setting: Setting, multirun: bool, folder: str | None) -> list[Setting]:
    named = f"{setting.key}={shown(setting.value[:200])}"
    try:
        text = setting.for_hydra(multirun)
        (override,) = OverridesParser.create().parse_overrides([text])
        if override.is_interval_sweep():
            raise UserError(
                f"{named} needs a sweeper that draws values\n"
                "List them, as in 1,2,4 or range(1,5), or sweep with `wandb agent`."
            )
        value = override.value()
        if isinstance(value, Glob):
            values = list[object](_matches(value, setting.key, named, folder))
        else:
            values = list(override.sweep_iterator()) if override.is_sweep_override() else [value]
        same_alone = not override.is_sweep_override() and (
            not multirun or text == setting.for_hydra()
        )
    except (HydraException, ValueError) as error:
        cause = shown(str(error).strip().partition("\n")[0])
        raise UserError(
            f"cannot read {named}: {cause}\n"
            "Put quotes around a value with special characters, inside the shell's own."
        ) from error
    choices = [setting._replace(value=as_typed(setting.key, value)) for value in values]
    if not choices:
        raise UserError(f"{named} has no values\nGive at least one.")
    if len(choices) > 1 and not multirun:
        raise UserError(
            f"{named} has several values\nGive one, or run `pipeloom train --multirun`."
        )
    if any(choice.value in ("???", '"???"') for choice in choices):  # it would set nothing
        raise UserError(f"{named}: to Hydra, ??? means that a value is missing\nGive a value.")
    return [setting] if same_alone else choices


def _matches(glob: Glob, key: str, named: str, folder: str | None) -> list[str]:
    group = key.partition("@")[0]
    ours = group_options(group) if group in GROUPS else []
    options = sorted({*ours, *own_options(folder, group)})
    if not options:
        raise UserError(
            f"{named}: glob() chooses among the files of a group, but {group} is no group\n"
            "List the values, as in 1,2,4."
        )
    if not (matches := glob.filter(options)):
        raise UserError(f"{named} matches nothing\nChoose from {some(options, 20)}.")
    return matches
