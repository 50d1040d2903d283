"""Which keys the config files set. A composed config cannot tell a default from the same value."""

from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from conf.limits import flatten
from pipeloom.settings.own_configs import OwnConfigs, search_path

Values = dict[str, Any]

OWN = "own"  # the name under which the user's main config, or a saved run's, is stored


def keys_in_files(name: str, overrides: list[str], folder: str | None) -> tuple[Values, Values]:
    """What Pipeloom's files set, and what the user's do. Hydra must be initialized."""
    loader = GlobalHydra.instance().config_loader()
    sources = [
        *loader.get_sources(),
        *([OwnConfigs("user", search_path(folder))] if folder else []),
    ]
    built_in, own = Values(), Values()
    for default in loader.compute_defaults_list(name, overrides, RunMode.RUN).defaults:
        path, package = default.config_path, default.package
        if not path or path == "schema" or path.startswith("hydra/"):
            continue
        source = next(source for source in sources if source.is_config(path))
        values = OmegaConf.to_container(source.load_config(path).config)
        if isinstance(values, dict):
            values.pop("defaults", None)
            keys = own if path == OWN or isinstance(source, OwnConfigs) else built_in
            keys.update(flatten({str(k): v for k, v in values.items()}, f"{package}.".lstrip(".")))
    return built_in, own
