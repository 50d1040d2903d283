"""The files of a published model, from a folder or from the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.messages import shown

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"


def is_published(name: str) -> bool:
    """The families that we read and write have no multi-token-prediction layers."""
    return not name.startswith("mtp.")


@dataclass(frozen=True)
class Repository:
    name: str  # a folder if there is one by this name; else a Hub name

    def file(self, name: str) -> Path | None:
        """A local path of one file, downloaded if need be. None if the model has no such file."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        if folder.exists() or self.name.startswith(("/", ".", "~")):
            raise self.error("it is not a folder", f"Give the folder that holds its {CONFIG}.")
        return self._download(name)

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

    def error(self, problem: str, advice: str) -> UserError:
        return UserError(f"cannot start from the model {self.name}: {shown(problem)}\n{advice}")

    def _download(self, name: str) -> Path | None:
        # Imported only here: it is slow, and folders don't need it.
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, name))
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise self.error(
                "it is neither a folder nor a model that you may read on the Hub",
                "Check model.init_from. For a gated or private model, run `hf auth login`.",
            ) from error
        except Exception as error:  # the client's network errors differ between its versions
            if isinstance(error, errors.LocalEntryNotFoundError):
                # Offline, the cache remembers which files the model does not have.
                if try_to_load_from_cache(self.name, name) is not None:
                    return None
            elif isinstance(error, errors.EntryNotFoundError):
                return None
            cause = str(error).strip().partition("\n")[0]
            raise self.error(
                f"it is no folder, and downloading its {name} failed: {cause}",
                "Check model.init_from and the connection, or give a folder that holds the model.",
            ) from error
