"""Repositories of the hub: downloading their files, and pinning the commits that a run began with.

A pin, which the config keeps, reads NAME@REVISION:COMMIT. It holds only for that name and revision.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.cache import digest
from launcher.storage.lock import locked
from launcher.storage.retries import retrying

T = TypeVar("T")

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "config.json")  # a tokenizer has one at least

log = logging.getLogger(__name__)

Stored = dict[str, Any]  # a checkpoint's config
Wanted = tuple[str, str | None, Callable[[], str]]  # a name, a revision, and what asks for its commit

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Repository:
    """The files of a local folder, or of one revision of a hub repository."""

    def __init__(self, name: str, key: str, *first_files: str, revision: str | None = None) -> None:
        """Open `name`, the value of the config's `key`. Fetching one of `first_files` fixes the commit."""
        self.name, self.key = name, key
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        self.commit = None
        if not self.is_local:
            self.folder = _snapshot(name, first_files, revision)
            self.commit = self.folder.name

    def file(self, name: str) -> Path | None:
        """Return a file's path, after downloading it if need be, or None if the repository lacks it.

        A network failure raises, and never gives None.
        """
        path = self.folder / name
        if not self.is_known(name):
            self._download(name)
        return path if path.exists() else None

    def is_known(self, name: str) -> bool:
        """Return True if `file` can answer without the network."""
        return self.is_local or (self.folder / name).exists() or self._is_known_to_lack(name)

    def _is_known_to_lack(self, name: str) -> bool:
        """Return True if the hub's cache records that the repository has no such file."""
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
    """Call `fetch` with retries, in one process at a time, so that the others find its download cached."""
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
    """Return the folder in the hub's cache that holds `revision`. It is named after the commit."""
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


if TYPE_CHECKING:
    from launcher.parallel.world import World


def commit_of(pins: Sequence[str], name: str, revision: str | None) -> str | None:
    """Return the commit that a name and a revision are pinned to, if any."""
    label = _label(name, revision)
    return next((pin.removeprefix(label) for pin in pins if pin.startswith(label)), None)


def with_pins(
    config: Config, world: "World | None" = None, resumed: Stored | None = None, weights: Stored | None = None
) -> Config:
    """Return the config with a commit pinned for each hub model, tokenizer and dataset.

    The pins of the `resumed` config are kept, as are the model's pins in `weights`, the config of the run
    that this one starts from. Collective over `world`: rank 0 asks for all.
    """
    find = partial(_find_pins, config, resumed, weights)
    models, datasets = world.run_on_rank0(find) if world else find()
    return replace(config, model=replace(config.model, pins=models), data=replace(config.data, pins=datasets))


def dataset_name(path: str) -> str:
    return path.removeprefix("hf://datasets/")


def _find_pins(config: Config, resumed: Stored | None, weights: Stored | None) -> tuple[list[str], list[str]]:
    models = [*(resumed or weights or {}).get("model", {}).get("pins", []), *config.model.pins]
    datasets = [*(resumed or {}).get("data", {}).get("pins", []), *config.data.pins]
    if datasets or not resumed:  # a run that began with none knows its data and its cache by their name
        datasets = _resolved(_datasets(config.data), datasets)
    return _resolved(_models(config), models), datasets


def _resolved(wanted: Iterator[Wanted], known: list[str]) -> list[str]:
    pins = list(dict.fromkeys(known))
    for name, revision, ask in wanted:
        if commit_of(pins, name, revision) or not _HUB_NAME.fullmatch(name) or Path(name).exists():
            continue
        try:
            commit = ask()
        except LauncherError:
            raise
        except Exception as error:  # whoever opens it says how to fix it, or finds a copy
            log.warning("%s is not pinned to a commit (%s)", name, first_line(error)[:200])
            continue
        log.info("%s is pinned to the commit %s", name, commit)
        pins.append(_label(name, revision) + commit)
    return pins


def _models(config: Config) -> Iterator[Wanted]:
    model, tokenizer = config.model, config.data.tokenizer
    path = model.path
    if path:
        if model.revision and Path(path).is_dir():  # allowed, so that a run can move to a copy of its model
            log.warning("model.revision is for a hub name, and %s is a folder, which is taken as it is", path)
        configs = ("config.json", "adapter_config.json")
        yield path, model.revision, lambda: snapshot(path, configs, model.revision).name
    if tokenizer and tokenizer not in ("bytes", path):
        yield tokenizer, None, lambda: snapshot(tokenizer, TOKENIZER_FILES, None).name


def _datasets(data: DataConfig) -> Iterator[Wanted]:
    named = [(part.path, part.revision) for part, _ in data.parts() if part.source == "hub"]
    for validation in (data, *data.named_sets().values()):
        if validation.source == "hub" or validation.eval_split:
            named.append((validation.eval_path, validation.revision))
    for path, revision in named:
        if path:
            yield dataset_name(path), revision, partial(_dataset_commit, dataset_name(path), revision)


def _dataset_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    ask = partial(HfApi().resolve_revision, name, repo_type="dataset", revision=revision)
    return retrying(f"the data set {name}", ask).resolved


def _label(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}:"
