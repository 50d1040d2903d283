"""The files of one commit of a model on the Hugging Face Hub, by way of its client's cache.

A file is absent only if the Hub says so, now or in the cache's records. Any other failure raises.
The client is imported late: that is slow, and folders don't need it.
"""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from support.log import log
from support.progress import progress
from support.text import shown

_PARALLEL_DOWNLOADS = 8
_PAUSES_S = (1.0, 3.0)  # pauses before retrying a server error, which the client does not retry
_COMMIT = re.compile("[0-9a-f]{40}")
_LOG_IN = "Check the name. For a gated or private model, run `hf auth login`."


class HubError(Exception):
    """A failure on the Hub. The caller knows what the files were for, and words the UserError."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = shown(problem), advice


class NotCached(HubError):
    """Offline, and the cache does not know whether the model has this file."""


@dataclass(frozen=True)
class HubSnapshot:
    repository: str
    commit: str

    @property
    def name(self) -> str:
        """A name that gives these same files, whatever is pushed later."""
        return f"{self.repository}@{self.commit}"

    def file(self, name: str) -> Path | None:
        return self.files([name])[0]

    def files(self, names: Sequence[str]) -> list[Path | None]:
        """A local path for each, downloaded if need be, or None if the commit has no such file."""
        what = names[0] if len(names) == 1 else f"{len(names)} files"
        doing = shown(f"downloading {what} of {self.repository}")
        with progress(doing, len(names) if len(names) > 1 else 0) as meter:

            def fetch(name: str) -> Path | None:
                path = self._fetch(name)
                meter.advance()
                return path

            if len(names) == 1:  # in this thread, Ctrl-C ends it at once
                return [fetch(names[0])]
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                return list(pool.map(fetch, names))

    def names(self) -> set[str]:
        """All files of the commit."""
        from huggingface_hub import HfApi

        try:
            return self._listed() or set(
                HfApi().list_repo_files(self.repository, revision=self.commit)
            )
        except Exception as error:  # the client's network errors differ between its versions
            raise _failure("list of files", error) from error

    def is_cached(self, name: str) -> bool:
        return isinstance(_look_up(self.repository, self.commit, name), str)

    def _fetch(self, name: str) -> Path | None:
        # A commit never changes, so what the cache knows of it needs no request.
        if known := _look_up(self.repository, self.commit, name):
            return Path(known) if isinstance(known, str) else None
        listed = self._listed()
        if listed is not None and name not in listed:
            return None
        try:
            return _download(self.repository, self.commit, name)
        except NotCached as error:
            if listed is None:
                raise
            raise HubError(error.problem, error.advice) from error  # it is known to exist

    def _listed(self) -> set[str] | None:
        """The commit's files. Newer clients keep that list when they download a whole model."""
        import huggingface_hub as hub

        if cached_tree := getattr(hub, "get_cached_repo_tree", None):
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                return {file.path for file in cached_tree(self.repository, revision=self.commit)}
        return None


def open_snapshot(name: str, first_file: str) -> HubSnapshot | None:
    """The commit that `org/model` or `org/model@revision` names now. None if it lacks that file."""
    repository, pinned, revision = name.partition("@")
    if pinned and not revision.strip():
        raise HubError("no revision follows the @", "Add a branch, tag or commit, or remove the @.")
    revision = revision or "main"
    with progress(shown(f"downloading {first_file} of {repository}")):
        path = _cached_instead(repository, revision, first_file)
        path = path or _download(repository, revision, first_file)
    return HubSnapshot(repository, path.parent.name) if path else None


def _cached_instead(repository: str, revision: str, name: str) -> Path | None:
    """The cached file, with a notice, if the Hub cannot be asked.

    The client would use it silently.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    cached = _look_up(repository, revision, name)
    if not isinstance(cached, str):
        return None
    if constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision):
        return Path(cached)
    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    except Exception as error:  # the client's network errors differ between its versions
        if _status(error) != 404:
            commit = Path(cached).parent.name
            log.info(shown(f"Using the cached {repository}@{commit}: {_cause(error)}."))
            return Path(cached)
    return None


def _look_up(repository: str, revision: str, name: str) -> object:
    """A path as text, None if the cache knows nothing, or else its record of a 404."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return try_to_load_from_cache(repository, name, revision=revision)
    except errors.HFValidationError as error:
        raise _no_such_model() from error
    except (OSError, ValueError) as error:
        advice = "Check the name, or set HF_HOME to a folder that you can use."
        raise HubError(f"cannot look {name} up in the Hub's cache: {error}", advice) from error


def _download(repository: str, revision: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    pauses = list(_PAUSES_S)
    while True:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except errors.RevisionNotFoundError as error:
            problem = f"the Hub has no revision {revision} of it"
            raise HubError(problem, "Give one of its branches, tags or commits.") from error
        except errors.RepositoryNotFoundError as error:
            raise _no_such_model() from error
        except errors.LocalEntryNotFoundError as error:  # the Hub itself gave no answer
            if _status(error.__cause__) == 404:  # a mirror's 404, which lacks the Hub's headers
                return None
            raise _failure(name, error.__cause__ or error) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the client's network errors differ between its versions
            if _status(error) < 500 or not pauses:
                raise _failure(name, error) from error
        time.sleep(pauses.pop(0))


def _failure(name: str, error: BaseException) -> HubError:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        problem = f"HF_HUB_OFFLINE is set, and its {name} is not in {constants.HF_HUB_CACHE}"
        return NotCached(problem, "Run once without HF_HUB_OFFLINE, where the Hub can be reached.")
    if _status(error) in (401, 403):
        advice = _LOG_IN
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        advice = "Make room in the cache, or set HF_HOME to a folder that you can write to."
    else:
        advice = "Try again later, or give a folder. If all is cached, set HF_HUB_OFFLINE=1."
    return HubError(f"downloading its {name} failed: {_cause(error)}", advice)


def _no_such_model() -> HubError:
    return HubError("it is neither a folder nor a model that you may read on the Hub", _LOG_IN)


def _status(error: BaseException | None) -> int:
    """The HTTP status of the Hub's answer, or 0 if there was none."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def _cause(error: BaseException) -> str:
    if status := _status(error):
        return f"the Hub answers with status {status}"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
