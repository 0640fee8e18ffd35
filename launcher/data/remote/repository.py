"""The files of a local folder, or of one revision of a hub repository."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.data.cache import digest
from launcher.data.cache.lock import locked
from launcher.data.remote.retry import retrying

T = TypeVar("T")

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")  # a tokenizer has one at least


class Repository:
    def __init__(self, name: str, key: str, *first_files: str, revision: str | None = None) -> None:
        """`key` is the config's for `name`. On the hub, one of `first_files` is fetched to fix the commit."""
        self.name, self.key = name, key
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        self.commit = None
        if not self.is_local:
            self.folder = _snapshot(name, first_files, revision)
            self.commit = self.folder.name

    def file(self, name: str) -> Path | None:
        """Downloaded if need be. None only if there is no such file, and never for want of a network."""
        path = self.folder / name
        if not self.is_known(name):
            self._download(name)
        return path if path.exists() else None

    def is_known(self, name: str) -> bool:
        """Whether `file` can answer without the network."""
        return self.is_local or (self.folder / name).exists() or self._is_known_to_lack(name)

    def _is_known_to_lack(self, name: str) -> bool:
        """From an earlier answer of the hub, or from the list of files that `hf download` keeps."""
        import huggingface_hub as hub

        revision = self.folder.name
        if hub.try_to_load_from_cache(self.name, name, revision=revision) is hub._CACHED_NO_EXIST:
            return True
        with suppress(hub.errors.CachedRepoTreeNotFoundError):
            return name not in {file.path for file in hub.get_cached_repo_tree(self.name, revision=revision)}
        return False

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        def fetch() -> None:
            if not self.is_known(name):  # by now, from another rank's turn
                hf_hub_download(self.name, name, revision=self.commit)

        try:
            in_turn(self.name, fetch)
        except LauncherError:
            raise
        except Exception as error:  # the hub's, its HTTP client's, or the disk's
            if _is_not_found(error):
                return
            raise UsageError(
                f"Cannot fetch {name} of {self.name}, or learn that there is none "
                f"({first_line(error.__cause__ or error)[:200]}). Try again with the hub in reach, "
                f"or make do with the files that are here by {self.key}={self.folder}"
            ) from None


def in_turn(name: str, fetch: Callable[[], T]) -> T:
    """One at a time of the processes that share the hub's cache, so that all but the first find it there."""
    from huggingface_hub import constants, is_offline_mode

    if is_offline_mode():
        return fetch()
    since = time.monotonic()  # an outage that the first has sat out is not sat out again by each of the rest
    lock = Path(constants.HF_HUB_CACHE, ".locks", "meshlaunch", f"{digest(name)}.lock")
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written may still hold what is asked for
            stack.enter_context(locked(lock, f"downloading {name}"))
        return retrying(name, fetch, waited=time.monotonic() - since)


def _is_not_found(error: BaseException | None) -> bool:
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    if error is None or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == HTTPStatus.NOT_FOUND
    return _is_not_found(error.__cause__)  # a mirror's answer comes wrapped


def snapshot(name: str, first_files: tuple[str, ...], revision: str | None) -> Path:
    """The folder of the hub's cache that holds `revision`, and is named after its commit."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise FileNotFoundError("there is no such folder")
    for file in first_files:
        found = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(found, str) and Path(found).parent.name == revision:  # a commit cannot change
            return Path(found).parent
    first, *others = first_files
    try:
        return Path(in_turn(name, partial(hf_hub_download, name, first, revision=revision))).parent
    except Exception as error:  # the hub's, or its HTTP client's
        if not (others and _is_not_found(error)):
            raise
    return snapshot(name, tuple(others), revision)


_snapshot = cache(snapshot)  # what has no pin keeps its commit for as long as the process lives
