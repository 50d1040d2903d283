"""A user's own folder of configs.

Hydra alone would miss a `@package` line after a BOM, and read the name 007 as the number 7. Its own
`hydra.*` settings are reported, because it only composes the config here.
"""

import io
import re
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from conf.values import flatten
from data.reading.text import read_text
from pipeloom.settings.quoting import holds_text
from support.errors import UserError
from support.log import log
from support.text import shell_line, shown, some

_HEADER_LINE = re.compile(r"\s*(#\s*@|$)")


class OwnConfigs(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        """`path` comes from `search_path`."""
        super().__init__(provider, path)
        self._folder = unquote(self.path, errors="surrogateescape")

    @staticmethod
    def scheme() -> str:
        return "own"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        if not path.is_file():
            raise ConfigLoadError(f"there is no config {path}")
        with path.open("rb") as file:
            text = io.StringIO("".join(read_text(file, path)))
        if not text.getvalue().strip():
            raise ConfigLoadError(f"{path} is empty")
        text.name = str(path)  # for YAML's errors
        package = _package(text.getvalue(), path)
        # Hydra ignores `# @package` after a comment or `---`, and an experiment is always global.
        if config_path.startswith("experiment/"):
            package = package or "_global_"
        config = OmegaConf.load(text)
        if OmegaConf.is_dict(config):
            group = config_path.rpartition("/")[0].replace("/", ".")
            key = (package or group).replace("_group_", group).removeprefix("_global_").strip(".")
            written = yaml.load(text.getvalue(), yaml.BaseLoader)
            values = _with_text(OmegaConf.to_container(config), written, key)
            check_file(values, key, path)
            config = OmegaConf.create(values)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self._folder, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = list(Path(self._folder, config_path).iterdir())
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix == ".yaml"}
        kinds = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(kinds[results_filter])

    def _file(self, config_path: str) -> Path:
        return Path(self._folder, config_path.removesuffix(".yaml") + ".yaml")


def _with_text(value: Any, written: Any, key: str) -> Any:
    """Restore the written text wherever YAML read a text key's value as a number or boolean."""
    if isinstance(value, dict) and isinstance(written, dict):
        return {
            name: _with_text(item, written.get(name), f"{key}.{name}".lstrip("."))
            for name, item in value.items()
        }
    if isinstance(value, list) and isinstance(written, list):
        return [_with_text(item, text, key) for item, text in zip(value, written, strict=False)]
    misread = isinstance(value, int | float) and isinstance(written, str) and holds_text(key)
    return written if misread else value


def _package(text: str, path: Path) -> str | None:
    """What `# @package NAME` says, among the `# @` lines at the top."""
    package = None
    for line in takewhile(_HEADER_LINE.match, text.splitlines()):
        match line.replace("#", "", 1).split():
            case ["@package", name]:
                package = name
            case ["@package", *_]:
                raise ConfigLoadError(f"{path}: `# @package` takes one name, such as _global_")
    return package


def search_path(folder: str) -> str:
    """The folder as an entry of `hydra.searchpath`."""
    Plugins.instance().register(OwnConfigs)
    # As in a URL, so that neither Hydra nor OmegaConf finds its own syntax in the name.
    encoded = quote(str(Path(folder).absolute()), errors="surrogateescape")
    return f"{OwnConfigs.scheme()}://{encoded}"


def own_options(folder: str | None, group: str) -> list[str]:
    if folder and (source := OwnConfigs("user", search_path(folder))).is_group(group):
        return source.list(group, ObjectType.CONFIG)
    return []


_HYDRA_KEY = re.compile(r"(^|[ @])/?hydra($|[./@])")
# These describe what Pipeloom does in any case, so they get no notice.
_HOLDS_ANYWAY = {"hydra.job.chdir": False, "hydra.output_subdir": None, "hydra.mode": "RUN"}
_SWEPT = "hydra.sweeper.params."
_CAUSE = "has no effect: Pipeloom makes its own folders and starts its own ranks"


def check_override(key: str) -> None:
    if _HYDRA_KEY.search(key):
        sweeps = key.startswith(("hydra.sweeper", "hydra/sweeper", "hydra.mode"))
        way_out = "Use --multirun and KEY=A,B." if sweeps else "Use run.dir and launch.*."
        raise UserError(f"{key} {_CAUSE}\n{way_out}")


def check_file(values: dict[str, Any], package: str, path: Path) -> None:
    """`values` are the file's, and `package` is the key under which they go."""
    flat = flatten(values, f"{package}." if package else "")
    keys = [
        key
        for key, value in flat.items()
        if _HYDRA_KEY.match(key) and (key, value) not in _HOLDS_ANYWAY.items()
    ]
    defaults = values.get("defaults")
    for entry in defaults if isinstance(defaults, list) else []:
        names = map(str, entry if isinstance(entry, dict) else [entry])
        keys += [name.split()[-1] for name in names if _HYDRA_KEY.search(name)]
    if swept := [f"{key.removeprefix(_SWEPT)}={flat[key]}" for key in keys if _SWEPT in key]:
        raise UserError(
            f"hydra.sweeper.params in {shown(path)} has no effect: sweeps go on the command line\n"
            f"Remove the hydra block, and add: {shell_line(['--multirun', *swept])}"
        )
    if sweeping := [key for key in keys if re.search("sweeper|launcher|mode", key)]:
        raise UserError(
            f"{shown(sweeping[0])} in {shown(path)} {_CAUSE}\n"
            "Remove it; use launch.* and --multirun."
        )
    if keys:  # only a notice: these keys are common and don't change the result
        log.info(f"{some(keys)} in {shown(path)} {_CAUSE}. See run.dir.")
