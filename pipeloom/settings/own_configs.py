"""A user's own folder of configs. Hydra alone would miss a `@package` line after a BOM."""

import io
import re
from itertools import takewhile
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from data.reading.decoding import read_text

_HEADER_LINE = re.compile(r"\s*(#\s*@|$)")


class OwnConfigs(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path if "://" in path else f"{self.scheme()}://{path}")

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
        # The line doesn't count after a comment or `---`, and an experiment can have no other.
        if config_path.startswith("experiment/"):
            package = package or "_global_"
        config = OmegaConf.load(text)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = list(Path(self.path, config_path).iterdir())
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix == ".yaml"}
        kinds = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(kinds[results_filter])

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path.removesuffix(".yaml") + ".yaml")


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
    return f"{OwnConfigs.scheme()}://{Path(folder).absolute()}"
