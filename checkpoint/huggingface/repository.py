"""The files of a published model, from a folder or from the Hub."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from data.hub import HubError, HubSnapshot, NotCached, open_snapshot
from support.errors import UserError
from support.text import shown

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


@dataclass(frozen=True)
class Repository:
    """An instance reads a single commit. To read the same commit later, keep `pinned_name`."""

    name: str  # a folder or its config.json; else a Hub name, perhaps with @revision

    @property
    def pinned_name(self) -> str:
        if isinstance(self._source, HubSnapshot):
            return self._source.name
        return self.name if Path(self.name).expanduser().is_dir() else str(self._source.absolute())

    def file(self, name: str) -> Path | None:
        """A local path of one file, downloaded if need be. None if the model has no such file."""
        return self.files([name])[0]

    def files(self, names: Sequence[str]) -> list[Path | None]:
        source = self._source
        if isinstance(source, Path):
            return [source / name if (source / name).is_file() else None for name in names]
        with self._explained():
            return source.files(names)

    def has(self, name: str) -> bool:
        """Offline, a file that the cache lacks counts as absent, as it does for transformers."""
        try:
            return self.file(name) is not None
        except UserError as error:
            if isinstance(error.__cause__, NotCached):
                return False
            raise

    def is_at_hand(self, name: str) -> bool:
        """Whether the file is on this machine already."""
        source = self._source
        with self._explained():
            return (source / name).is_file() if isinstance(source, Path) else source.is_cached(name)

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.file(name)
        if path is None:
            return None
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise self.error(f"cannot read {name}: {error}", "Repair that file.") from error
        if not isinstance(document, dict):
            raise self.error(f"{name} is not a JSON object", "Repair that file.")
        return document

    @contextmanager
    def open_tensors(self, path: Path, framework: str) -> Iterator[Any]:
        try:
            with safe_open(path, framework) as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise self.error(
                f"{path.name} is not a readable safetensors file ({error})",
                "Copy or download it again. In a git clone, run `git lfs pull`.",
            ) from error

    def error(self, problem: str, advice: str) -> UserError:
        name = shown(self.name)
        return UserError(f"cannot start from the model {name}: {shown(problem)}\n{advice}")

    @cached_property
    def _source(self) -> Path | HubSnapshot:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder
        if folder.name in (CONFIG, ADAPTER_CONFIG) and folder.is_file():
            return folder.parent
        if folder.exists() or self.name.startswith(("/", ".", "~")):
            raise self.error("it is not a folder", f"Give the folder that holds its {CONFIG}.")
        with self._explained():
            snapshot = _open_model(self.name)
        if snapshot is None:
            raise self.error(f"the Hub has no {CONFIG} for it", "Name a whole model.")
        return snapshot

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HubError as error:
            raise self.error(error.problem, error.advice) from error


def _open_model(name: str) -> HubSnapshot | None:
    """A whole model, or else an adapter."""
    try:
        return open_snapshot(name, CONFIG) or open_snapshot(name, ADAPTER_CONFIG)
    except NotCached:
        with suppress(NotCached):
            return open_snapshot(name, ADAPTER_CONFIG)
        raise
