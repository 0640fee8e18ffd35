"""What the cache holds, and removing what has not been used for a while."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from launcher.common.errors import UsageError
from launcher.data.cache.lock import locked
from launcher.data.cache.store import TITLE_FILE, Cache

_DAY = 86_400  # seconds
_ENTRY = re.compile(r"[0-9a-f]{32}(\.draft|\.partial)?")  # nothing else in the folder is ours to remove


@dataclass(frozen=True)
class Stored:
    folder: Path
    size: int  # bytes
    idle_days: float
    title: str

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def is_finished(self) -> bool:
        return not self.folder.suffix


def list_entries(cache: Cache) -> list[Stored]:
    """The largest first."""
    entries = []
    for folder in cache.root.glob("*/*"):
        is_linked = any(path.is_symlink() for path in (folder, folder.parent, cache.root))
        if _ENTRY.fullmatch(folder.name) and not is_linked:
            with suppress(OSError):  # another process has just finished or removed it
                entries.append(_describe(folder))
    return sorted(entries, key=lambda entry: -entry.size)


def prune(cache: Cache, days: float) -> Iterator[Stored]:
    """Remove the entries that no run has used for `days`, except those that one is building."""
    for entry in list_entries(cache):
        if entry.idle_days < days:
            continue
        try:
            with locked(entry.folder.with_suffix(".lock"), "", wait=False):
                shutil.rmtree(entry.folder)
        except (Timeout, FileNotFoundError):
            continue
        except OSError as error:
            raise UsageError(f"Cannot remove {entry.folder}: {error.strerror}. Check its owner.") from None
        yield entry


def _describe(folder: Path) -> Stored:
    title = ""
    with suppress(FileNotFoundError):
        title = (folder / TITLE_FILE).read_text("utf-8", "replace")
    size = sum(file.stat().st_size for file in folder.iterdir())
    return Stored(folder, size, max(time.time() - folder.stat().st_mtime, 0) / _DAY, title)
