"""From a command line to typed configs, through Hydra."""

import argparse
import re
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr
from dataclasses import asdict
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    GrammarParseError,
    InterpolationResolutionError,
    OmegaConfBaseException,
)

from conf.errors import UserError
from conf.limits import check_limits
from conf.messages import shown
from conf.schema import Config
from pipeloom.settings.guesses import unknown_key
from pipeloom.settings.hydra_keys import check_override
from pipeloom.settings.keys import KEY_TYPES, is_option, is_section
from pipeloom.settings.options import parse_options
from pipeloom.settings.own_configs import OwnConfigs, search_path
from pipeloom.settings.stated import OWN, keys_in_files
from pipeloom.settings.sweeps import Setting, combinations
from pipeloom.settings.usage import GROUPS
from training.saved_config import as_yaml, escaped

_OVERRIDE = re.compile(r"(?P<sign>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL)


class Request(NamedTuple):
    config: Config
    arguments: list[str]  # the arguments that reproduce this config


def load_config(arguments: list[str], command: str) -> Config:
    """The config of a command that has no multirun."""
    return load_requests(arguments, command)[0].config


def load_requests(arguments: list[str], command: str) -> list[Request]:
    """One request, or with --multirun one for each combination. --help and --cfg exit."""
    options = parse_options(arguments, command)
    folder, name = options.config_dir, options.config_name
    settings = [_split(override) for override in options.overrides]
    flags = [f"--config-dir={folder}"] if folder else []
    flags += [f"--config-name={name}"] if name else []
    requests = []
    for job in combinations(settings, options.multirun, folder):
        config = _compose([setting.for_hydra() for setting in job], folder, name)
        config.typed = frozenset(setting.key for setting in job)
        check_limits(config)
        words = [*flags, *map(str, job)]
        if config.train.exit_at_step and "train.exit_at_step" not in config.typed:
            # Repeat the key as an override, so that the resume command can unset it.
            words.append(f"train.exit_at_step={config.train.exit_at_step}")
        requests.append(Request(config, words))
    if options.cfg:
        print("---\n".join(as_yaml(request.config) for request in requests), end="")
        raise SystemExit(0)
    return requests


def apply_overrides(base: Config, overrides: list[str], options: argparse.Namespace) -> Config:
    """Apply the overrides to `base`, in the place of the defaults."""
    if options.config_name:
        raise UserError(
            "--config-name and --config-path have no effect: the settings are the run's own\n"
            "Remove them, or start a new run with `pipeloom train`."
        )
    # `base` has no defaults list, so Hydra needs a + before each group.
    settings = [s._replace(sign="+") if s.key in GROUPS else s for s in map(_split, overrides)]
    (job,) = combinations(settings, False, options.config_dir)
    config = _compose([setting.for_hydra() for setting in job], options.config_dir, None, base)
    config.typed = frozenset(setting.key for setting in job)
    check_limits(config)
    return config


def _split(override: str) -> Setting:
    match = _OVERRIDE.fullmatch(override)
    if not match:
        raise UserError(
            f"{override[:200]!r} is not an override\n"
            "Write key=value, with no space around the '=' and shell quotes around the value."
        )
    sign, key, value = match.groups()
    check_override(key)
    if is_option(key):
        sign = "++"
    elif key in KEY_TYPES:
        sign = ""  # a + before a key that exists can only mean to set it
    elif key == "experiment" or (key == "parallel" and not value.startswith("{")):
        sign = "+"  # a config of the user's own does not list these groups either
    elif "." in key and not is_section(key):
        raise unknown_key(key)
    return Setting(sign, key, value)


def _compose(
    overrides: list[str], folder: str | None, name: str | None, base: Config | None = None
) -> Config:
    ConfigStore.instance().store("schema", Config)
    with _explained(), initialize_config_module("conf", version_base="1.3"):
        if folder:
            overrides = [f"hydra.searchpath=['{search_path(folder)}']", *overrides]
        if folder and name:  # stored under another name, as Hydra would find our config.yaml first
            main = OwnConfigs("user", search_path(folder)).load_config(name)
            ConfigStore.instance().store(name := OWN, main.config)
        if base:
            ConfigStore.instance().store(name := OWN, escaped(asdict(base)))
        # Hydra puts the working folder into its own config, where a stray ${ is an error.
        with chdir("/") if "${" in str(Path.cwd()) else nullcontext():
            composed = compose(name or "config", overrides)
            with redirect_stderr(StringIO()):  # the files' notices have been printed already
                built_in, own = keys_in_files(name or "config", overrides, folder)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), composed))
    assert isinstance(config, Config)
    config.in_files = frozenset(built_in | own)
    if "parallel.search" not in own:  # the user's own files fix a setting, and a preset does not
        config.pinned = frozenset(key for key, value in own.items() if value not in (None, "auto"))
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
