"""From a command line to typed configs, through Hydra."""

import argparse
import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from conf.errors import UserError
from conf.limits import check_limits, walk
from conf.schema import Config
from pipeloom.cli import COMMANDS
from pipeloom.settings.own_configs import OwnConfigs, search_path
from pipeloom.settings.quoting import quote_value
from pipeloom.settings.usage import GROUPS, usage

_OVERRIDE = re.compile(r"(?P<sign>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL)


class Request(NamedTuple):
    config: Config
    arguments: list[str]  # that give this one config again


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `pipeloom {self.prog} --help`.")


def load_config(arguments: list[str], command: str) -> Config:
    """For a command that has no multirun."""
    return load_requests(arguments, command)[0].config


def load_requests(arguments: list[str], command: str) -> list[Request]:
    """One request, or with --multirun one for each combination. --help and --cfg exit."""
    options = _parse_options(arguments, command)
    pairs = [_split(override) for override in options.overrides]
    flags = [f"--config-dir={options.config_dir}"] if options.config_dir else []
    flags += [f"--config-name={options.config_name}"] if options.config_name else []
    requests = []
    for overrides in _combinations(pairs, options.multirun):
        config = _compose(overrides, options.config_dir, options.config_name)
        config.typed = frozenset(key for _, key, _ in pairs)
        check_limits(config)
        requests.append(
            Request(config, flags + (overrides if options.multirun else options.overrides))
        )
    if options.cfg:
        print("---\n".join(OmegaConf.to_yaml(request.config) for request in requests), end="")
        raise SystemExit(0)
    return requests


def _parse_options(arguments: list[str], command: str) -> argparse.Namespace:
    parser = _Parser(command, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg always resolves
    parser.set_defaults(multirun=False)
    if command == "train":
        parser.add_argument("-m", "--multirun", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        print(usage(command, COMMANDS[command]))
        raise SystemExit(0)
    if options.config_dir and not Path(options.config_dir).is_dir():
        parser.error(f"--config-dir {options.config_dir} is not a folder")
    return options


def _split(override: str) -> tuple[str, str, str]:
    match = _OVERRIDE.fullmatch(override)
    if not match:
        raise UserError(
            f"{override[:200]!r} is not an override\n"
            "Write key=value, with no space around the '=' and shell quotes around the value."
        )
    sign, key, value = match.groups()
    if key.startswith(("hydra.", "hydra/")):
        raise UserError(
            f"{key} has no effect: Pipeloom makes its own folders and starts its own ranks\n"
            "Use run.dir and launch.*."
        )
    if key == "model.options" or key.startswith("model.options."):
        sign = "++"  # the family or a part says which there are
    elif key in _key_types():
        sign = ""  # a + before a key that exists can only mean to set it
    elif key == "experiment":
        sign = "+"
    elif "." in key and not any(known.startswith(f"{key}.") for known in _key_types()):
        raise _unknown_key(key)
    return sign, key, value


def _combinations(pairs: list[tuple[str, str, str]], multirun: bool) -> list[list[str]]:
    combinations: list[list[str]] = [[]]
    for sign, key, value in pairs:
        try:
            text = f"{sign}{key}={quote_value(key, value, _key_types().get(key), multirun)}"
            (override,) = OverridesParser.create().parse_overrides([text])
            choices = [text]
            if override.is_sweep_override():
                choices = [f"{sign}{key}={choice}" for choice in override.sweep_string_iterator()]
        except (HydraException, ValueError) as error:
            raise UserError(
                f"cannot read {key}={value[:200]}: {_first_line(error)}\n"
                "Put quotes around a value with special characters, inside the shell's own."
            ) from error
        if len(choices) > 1 and not multirun:
            raise UserError(
                f"{key}={value} has several values\nGive one, or run `pipeloom train --multirun`."
            )
        combinations = [[*earlier, choice] for earlier in combinations for choice in choices]
    return combinations


def _compose(overrides: list[str], folder: str | None, name: str | None) -> Config:
    ConfigStore.instance().store("schema", Config)
    with _explained(), initialize_config_module("conf", version_base="1.3"):
        if folder:
            place = quote_value("", search_path(folder), str, False)
            overrides = [f"hydra.searchpath=[{place}]", *overrides]
        if folder and name:  # stored under another name, as Hydra would find our config.yaml first
            ConfigStore.instance().store("own", OwnConfigs("user", folder).load_config(name).config)
            name = "own"
        composed = compose(name or "config", overrides)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed))
    assert isinstance(config, Config)
    return config


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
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
            raise _unknown_key(key) from error
        if key:
            raise UserError(f"{key}: {_first_line(cause)}\nSee --help for the keys.") from error
        raise UserError(
            f"cannot compose the config: {str(error).strip()}\n"
            "Config files are YAML; see --help for the groups and keys."
        ) from error


def _unknown_key(key: str) -> UserError:
    keys = [*_key_types(), *GROUPS]
    name = key.rpartition(".")[2]
    close = [known for known in keys if known.endswith(f".{name}")]
    close = close or difflib.get_close_matches(key, keys, n=1)
    hint = f"Did you mean {' or '.join(close)}? " if close else ""
    return UserError(f"{key} is not a config key\n{hint}--help lists all keys.")


def _key_types() -> dict[str, object]:
    return {key: field.type for key, _, field in walk(Config())}


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
