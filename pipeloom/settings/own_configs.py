"""A user's own folder of configs. Hydra alone would miss a `@package` line after a BOM."""

import io
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf

from data.reading.decoding import read_text


class OwnConfigs(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "own"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            raise ConfigLoadError(f"there is no config {path}")
        with path.open("rb") as file:
            text = io.StringIO("".join(read_text(file, path)))
        if not text.getvalue().strip():
            raise ConfigLoadError(f"{path} is empty")
        text.name = str(path)  # for YAML's errors
        header = self._get_header_dict(text.getvalue()[:512])
        # Hydra also misses it after a comment or `---`, and an experiment can have no other.
        if config_path.startswith("experiment/"):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), OmegaConf.load(text), header)


def search_path(folder: str) -> str:
    """The folder as an entry of `hydra.searchpath`."""
    Plugins.instance().register(OwnConfigs)
    return f"{OwnConfigs.scheme()}://{Path(folder).absolute()}"
