"""From a command line to configs, through Hydra. Each value remembers where it was set."""

import argparse
import ast
import math
import re
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from itertools import accumulate, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    GrammarParseError,
    InterpolationResolutionError,
    OmegaConfBaseException,
)

from conf.schema import Config, SetBy
from conf.values import check_limits, flatten
from pipeloom.cli import COMMANDS
from pipeloom.settings.own_configs import OwnConfigs, check_override, own_options, search_path
from pipeloom.settings.quoting import (
    KEY_TYPES,
    as_typed,
    is_option,
    is_section,
    is_text,
    quote_value,
)
from pipeloom.settings.usage import GROUPS, Parser, group_options, unknown_flag, unknown_key, usage
from support.errors import UserError
from support.log import held_back
from support.text import shown, some
from training.job.data import Purpose
from training.job.resolve import plan_job
from training.saved_config import as_yaml, escaped

_OVERRIDE = re.compile(r"(?P<sign>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL)
_OWN = "own"  # the name under which the user's main config is stored
_DEEPEST, _MOST_JOBS = 32, 10_000
_DASHED = re.compile(r"--(?P<sign>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL)


class Setting(NamedTuple):
    sign: str
    key: str
    value: str  # as typed

    def __str__(self) -> str:
        return f"{self.sign}{self.key}={self.value}"

    def for_hydra(self, multirun: bool = False) -> str:
        value = quote_value(self.key, self.value, KEY_TYPES.get(self.key), multirun)
        return f"{self.sign}{self.key}={value}"


class Request(NamedTuple):
    config: Config
    arguments: list[str]  # the arguments that reproduce this config


def load_config(arguments: list[str], command: str) -> Config:
    """The config of a command that has no multirun."""
    return load_requests(arguments, command)[0].config


def load_requests(arguments: list[str], command: str) -> list[Request]:
    """One request, or with --multirun one for each combination. --help and --cfg exit."""
    options = parse_options(arguments, command)
    requests = compose_requests(options)
    if options.cfg:
        print_settings([request.config for request in requests])
        raise SystemExit(0)
    return requests


def print_settings(configs: list[Config], purpose: Purpose = "plan") -> None:
    """`--cfg job`: the settings that the jobs will use."""
    print("---\n".join(as_yaml(plan_job(config, purpose).config) for config in configs), end="")


def compose_requests(options: argparse.Namespace) -> list[Request]:
    folder, name = options.config_dir, options.config_name
    settings = [_split(override) for override in options.overrides]
    if not name:  # our main config lists these groups already
        settings = [s._replace(sign="") if s.key in ("model", "optim") else s for s in settings]
    flags = [f"--config-dir={folder}"] if folder else []
    flags += [f"--config-name={name}"] if name else []
    requests = []
    for job in _combinations(settings, options.multirun, folder):
        config = _compose(job, folder, name)
        check_limits(config)
        words = [*flags, *map(str, job)]
        if config.train.exit_at_step and "train.exit_at_step" not in config.typed:
            # Repeat the key as an override, so that the resume command can unset it.
            words.append(f"train.exit_at_step={config.train.exit_at_step}")
        requests.append(Request(config, words))
    return requests


def _split(override: str) -> Setting:
    match = _OVERRIDE.fullmatch(override)
    if not match:
        raise UserError(
            f"{override[:200]!r} is not an override\n"
            "Write key=value, with no space around the '=' and shell quotes around the value."
        )
    sign, key, value = match.groups()
    check_override(key)
    if _depth(value) > _DEEPEST:
        raise UserError(f"{key} has more than {_DEEPEST} levels of brackets\nRemove some.")
    if is_option(key):
        sign = "++"
    elif key in KEY_TYPES:
        sign = ""  # a + before a key that exists can only mean to set it
    elif key == "experiment" or (key == "parallel" and not value.startswith("{")):
        sign = "+"  # a config of the user's own does not list these groups either
    elif "." in key and not is_section(key):
        raise unknown_key(key)
    return Setting(sign, key, value)


def _depth(text: str) -> int:
    return max(accumulate((c in "[{(") - (c in "]})") for c in text), default=0)


def _compose(settings: tuple[Setting, ...], folder: str | None, name: str | None) -> Config:
    ConfigStore.instance().store("schema", Config)
    overrides = words = [setting.for_hydra() for setting in settings]
    with _explained(), initialize_config_module("conf", version_base="1.3"):
        if folder:
            overrides = [f"hydra.searchpath=['{search_path(folder)}']", *overrides]
        if folder and name:  # stored under another name, as Hydra would find our config.yaml first
            main = OwnConfigs("user", search_path(folder)).load_config(name)
            ConfigStore.instance().store(name := _OWN, main.config)
        # Hydra puts the working folder into its own config, where a stray ${ is an error.
        with chdir("/") if "${" in str(Path.cwd()) else nullcontext():
            composed = compose(name or "config", overrides)
            with held_back():  # the files' notices have been printed already
                set_by = _set_by_files(name or "config", overrides, folder)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed))
    assert isinstance(config, Config)
    for override in OverridesParser.create().parse_overrides(words):
        key = override.key_or_group
        set_by |= dict.fromkeys([key, *flatten({key: override.value()})], SetBy.COMMAND)
    return config.attributed(set_by)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise UserError("a config file is nested too deeply\nRemove some brackets.") from error
    except MissingConfigException as error:
        options = f": {', '.join(error.options)}" if error.options else ""
        raise UserError(
            f"there is no config {error.missing_cfg_file!r}\n"
            f"Choose one that exists{options}; --config-dir adds a folder of your own."
        ) from error
    except (
        HydraException,
        OmegaConfBaseException,
        yaml.YAMLError,
        OSError,
        ValueError,
    ) as error:
        cause: BaseException = error
        while not isinstance(cause, OmegaConfBaseException) and (
            cause.__cause__ or cause.__context__
        ):
            cause = cause.__cause__ or cause.__context__ or cause
        key = getattr(cause, "full_key", None)
        if key and isinstance(cause, ConfigKeyError | ConfigAttributeError):
            raise unknown_key(key) from error
        line = shown(str(cause).strip().partition("\n")[0])
        if isinstance(cause, GrammarParseError | InterpolationResolutionError):
            raise UserError(
                f"{key or 'cannot compose the config'}: {line}\n"
                "${KEY} stands for the value of another key; write \\${ for the text ${."
            ) from error
        if key:
            raise UserError(f"{key}: {line}\nSee --help for the keys.") from error
        raise UserError(
            f"cannot compose the config: {str(error).strip()}\n"
            "Config files are YAML; see --help for the groups and keys."
        ) from error


def _set_by_files(name: str, overrides: list[str], folder: str | None) -> dict[str, SetBy]:
    """The keys that files set: a composed config cannot tell a default from the same value."""
    loader = GlobalHydra.instance().config_loader()
    sources = [
        *loader.get_sources(),
        *([OwnConfigs("user", search_path(folder))] if folder else []),
    ]
    set_by: dict[str, SetBy] = {}
    for default in loader.compute_defaults_list(name, overrides, RunMode.RUN).defaults:
        path, package = default.config_path, default.package
        if not path or path == "schema" or path.startswith("hydra/"):
            continue
        source = next(source for source in sources if source.is_config(path))
        values = OmegaConf.to_container(source.load_config(path).config)
        if isinstance(values, dict):
            values.pop("defaults", None)
            is_own = path == _OWN or isinstance(source, OwnConfigs)
            keys = flatten({str(k): v for k, v in values.items()}, f"{package}.".lstrip("."))
            set_by |= dict.fromkeys(keys, SetBy.FILE if is_own else SetBy.PRESET)
    return set_by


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
    if command in ("eval", "generate"):
        parser.add_argument("--step")
    if command == "generate":
        parser.add_argument("--prompt", action="append")
        parser.add_argument("--max-tokens", type=int, default=128)
        parser.add_argument("--temperature", type=float, default=0.0)
        parser.add_argument("--seed", type=int, default=0)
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


def as_overrides(settings: dict[str, Any]) -> list[str]:
    return [word for key in settings for word in _overrides("", key, escaped(settings[key]))]


def _overrides(sign: str, key: str, value: Any) -> list[str]:
    if isinstance(value, dict) and is_section(key):  # a sweep's nested parameters
        return [word for name in value for word in _overrides("", f"{key}.{name}", value[name])]
    whole = isinstance(value, float) and value.is_integer()
    if whole and KEY_TYPES.get(key) in (int, int | None):  # a quantized distribution's 32.0
        value = int(value)
    return [f"{sign}{key}={as_typed(key, value)}"]


def _combinations(
    settings: list[Setting], multirun: bool, folder: str | None
) -> list[tuple[Setting, ...]]:
    """Each job's settings, as one would type them for that job alone."""
    choices = [_choices(setting, multirun, folder) for setting in settings]
    if math.prod(map(len, choices)) > _MOST_JOBS:
        raise UserError(f"the multirun has more than {_MOST_JOBS:,} jobs\nSweep fewer values.")
    return list(product(*choices))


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
            is_sweep = override.is_sweep_override()
            values = (
                list(islice(override.sweep_iterator(), _MOST_JOBS + 1)) if is_sweep else [value]
            )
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
