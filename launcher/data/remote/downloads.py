"""Token files at a URL. They are read at random, so each node keeps a copy in its cache."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.data.cache import Cache, stamp
from launcher.data.cache.store import Entry, Recipe

log = logging.getLogger(__name__)

_STEP = 1 << 23  # bytes


@dataclass(frozen=True)
class Download:
    path: Path
    entry: Entry

    def check(self, start: int, stop: int) -> None:
        """Fetch it again if these bytes are damaged."""
        if stop > start:
            self.entry.check(self.path.name, np.memmap(self.path, np.uint8, "r").data, start, stop)


def download(file: Path, cache: Cache) -> Download:
    """With Megatron's index, if it has one."""
    files = [file]
    if file.suffix == ".bin" and file.with_suffix(".idx").is_file():
        files.append(file.with_suffix(".idx"))

    def build(folder: Path) -> None:
        for remote in files:
            log.info("Downloading %s", remote)
            with remote.open("rb") as source, (folder / remote.name).open("wb") as target:
                shutil.copyfileobj(source, target, _STEP)

    entry = cache.entry("downloads", stamp(files), Recipe(build, str(file), large=[file.name]))
    copy = Download(entry.folder / file.name, entry)
    copy.check(0, min(file.stat().st_size, 1))  # its header is read before any token
    return copy
