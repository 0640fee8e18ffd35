"""Which source the keys of a config name, for training and for the held-out part."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from launcher.common import progress
from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.read.hub import Hub
from launcher.data.read.listing import list_files, visible_files
from launcher.data.read.sources import Files, Source, Stdlib
from launcher.data.read.splits import find_splits
from launcher.data.read.suffixes import format_of, holds_tokens
from launcher.data.read.token_files import TokenFiles
from launcher.data.remote.downloads import download
from launcher.storage.remote import is_url

log = logging.getLogger(__name__)


class SourceFinder:
    """`given` are the caller's data sets, by the names that stand for them as paths."""

    def __init__(self, given: Mapping[str, Source], cache: Cache) -> None:
        self._given, self._cache = given, cache
        self._accounted: set[Path] = set()  # files that are trained on, or were said to be left out

    @progress.working()
    def training(self, part: DataConfig, whole: DataConfig) -> Source | TokenFiles:
        """`part` is one source of a mixture, or else `whole` itself."""
        if part.path is None:
            return Stdlib()
        if part.path in self._given:
            return self._given[part.path]
        if part.source == "hub" and not _is_elsewhere(part.path):
            return Hub(part.path, part, self._cache)
        listing, held_out = list_files(part.path, "data.path", part), set[Path]()
        for data in (whole, *whole.named_sets().values()):
            if data.eval_path and data.eval_path not in self._given and not _is_on_hub(data):
                held_out |= {
                    file.resolve() for file in list_files(data.eval_path, "data.eval_path", data).files
                }
        listing.report(held_out)
        files = [file for file in listing.files if file.resolve() not in held_out]
        self._accounted |= {file.resolve() for file in (*files, *listing.unread, *listing.other_splits)}
        return self._local(part.path, files or listing.files, part)

    @progress.working()
    def held_out(self, data: DataConfig) -> Source | TokenFiles:
        path = data.eval_path or data.path or ""
        if path in self._given:
            return self._given[path]
        if _is_on_hub(data):  # with data.streaming left on, `datasets` does not download the other splits
            if not data.eval_split and (path == data.path or _has_held_out_split(Path(path).expanduser())):
                log.warning(
                    "data.eval_path=%s is scored on its split %s; name another with data.eval_split",
                    path,
                    data.split,
                )
            return Hub(path, replace(data, split=data.eval_split or data.split), self._cache)
        listing = list_files(path, "data.eval_path", data)
        listing.report(self._accounted)
        return self._local(path, listing.files, replace(data, streaming=False))

    def _local(self, name: str, files: list[Path], data: DataConfig) -> Source | TokenFiles:
        if holds_tokens(files[0]) and is_url(name):
            copies = {copy.path: copy for copy in (download(file, self._cache) for file in files)}
            return TokenFiles(name, list(copies), copies)
        if holds_tokens(files[0]):
            return TokenFiles(name, files)
        return Files(name, files, data, self._cache)


def _is_on_hub(data: DataConfig) -> bool:
    """Whether the named held-out data are a data set's split. Beside data=hub they may still be files."""
    path = data.eval_path or ""
    names_files = "*" in path or _is_elsewhere(path) or Path(path).expanduser().is_file()
    return not names_files and (data.source == "hub" or data.eval_split is not None)


def _is_elsewhere(path: str) -> bool:
    return is_url(path) and not path.startswith("hf://")


def _has_held_out_split(folder: Path) -> bool:
    splits = find_splits(folder, list(filter(format_of, visible_files(folder))))
    return bool({"validation", "test"} & set(splits.values()))
