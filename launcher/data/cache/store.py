"""The entries of the cache: building, checking, repairing, listing and pruning them."""

import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from launcher.common import progress
from launcher.common.errors import LauncherError, RankError, UsageError
from launcher.data.cache.integrity import (
    BLOCK,
    OWNER_ONLY,
    SIZES_FILE,
    SUMS_FILE,
    Sums,
    block_sums,
    blocks_of,
    compute_sums,
    is_plain_folder,
    make_private,
    own_root,
    read_sizes,
    read_sums,
    refuse_link,
    remove,
    write_sums,
)
from launcher.storage.files import digest, user_cache
from launcher.storage.lock import Held, locked

log = logging.getLogger(__name__)

VERSION = 1  # of the layout of the entries; the keys of tokens hold TOKENISATION_VERSION
TITLE_FILE = "title.txt"
DRAFT, PARTIAL = ".draft", ".partial"  # an entry in the making; a later launch resumes the second

_TOUCH_EVERY = 600  # seconds

_DAY = 86_400  # seconds
_ENTRY = re.compile(r"[0-9a-f]{32}(\.draft|\.partial)?")  # nothing else in the folder is ours to remove


def stamp(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Return each file's path, size and times, for a cache key.

    The ctime shows an edit that keeps the mtime.
    """
    stats = ((file, file.stat()) for file in files)
    with progress.working():
        return [(str(file.resolve()), at.st_size, at.st_mtime_ns, at.st_ctime_ns) for file, at in stats]


@dataclass(frozen=True)
class Recipe:
    """How an entry is made."""

    build: Callable[[Path], object]  # fills a folder
    title: str = ""  # for the list of entries
    resumable: bool = False  # whether `build` resumes from what an interrupted one left in the folder
    large: Collection[str] = ()  # files that are left to `Entry.check`; the rest are checked on opening


class Cache:
    """The cache at one root. An entry is a folder, found by its kind and a key of JSON values."""

    def __init__(self, root: str | None = None) -> None:
        self.root = own_root((Path(root).expanduser() if root else user_cache()) / f"v{VERSION}")

    def path(self, kind: str, key: Any) -> Path:
        """Return where the entry for `key` is, or would be."""
        return self.root / kind / digest(key)

    def entry(self, kind: str, key: Any, recipe: Recipe) -> "Entry":
        """Return the entry for `key`. If it is missing, one process builds it while the others wait."""
        refuse_link(self.root)
        make_private(self.root)
        refuse_link(self.root / kind)
        entry = Entry(self.path(kind, key), recipe)
        if not entry.open():
            with entry.writing():
                if not entry.open():
                    entry.publish()
        return entry

    def folder(self, kind: str, key: Any, build: Callable[[Path], object]) -> Path:
        """Return the folder for `key`, which `build` fills if it is not cached."""
        return self.entry(kind, key, Recipe(build)).folder

    def value(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the JSON value for `key`, which `compute` gives if it is not cached."""
        folder = self.folder(
            kind, key, lambda draft: (draft / "value.json").write_text(json.dumps(compute()))
        )
        return json.loads((folder / "value.json").read_text())


class Entry:
    """One folder of the cache, with the checksums of its files."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self.folder, self._recipe = folder, recipe
        self._sums: Sums = {}
        self._touched = 0.0

    def open(self) -> bool:
        """Load the checksums, and return True if the entry exists and is undamaged.

        A cleaner of scratch disks or a broken copy can spoil it.
        """
        folder = self.folder
        progress.tick()
        try:
            if not is_plain_folder(folder):
                return False
            sizes = read_sizes(folder)
            if not sizes.keys() <= {file.name for file in folder.iterdir()}:
                return False
            if any((folder / name).stat().st_size != size for name, size in sizes.items()):
                return False
            self._sums = read_sums(folder)
            is_sound = all(map(self.is_sound, self._sums.keys() - self._recipe.large))
        except (OSError, ValueError, TypeError):
            return False
        self._touch()
        return is_sound

    def is_sound(self, name: str) -> bool:
        return np.array_equal(block_sums(self.folder / name), self._sums[name])

    def check(self, name: str, content: Any, start: int, stop: int) -> None:
        """Check a range of bytes of the file `name`, which is mapped as `content`, and repair any damage."""

        def is_damaged() -> bool:
            return any(
                xxhash.xxh3_64_intdigest(content[at * BLOCK : (at + 1) * BLOCK]) != self._sums[name][at]
                for at in range(start // BLOCK, math.ceil(stop / BLOCK))
            )

        self._touch()
        if not is_damaged():
            return
        fault = f"{self.folder / name} is damaged"
        try:
            with self.writing():
                if is_damaged():  # or another process has repaired it meanwhile
                    _announce(fault)
                    self._repair()
        except LauncherError as error:  # the other ranks read other sequences, and know nothing of this
            raise RankError(f"{fault}, and cannot be rebuilt. {error}") from None
        if is_damaged():
            raise RankError(f"{fault} even after a rebuild. Delete its folder, and check the disk.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the entry's lock, and turn a failure of the disk into a UsageError."""
        try:
            with entry_lock(self.folder, f"building {self.folder}"):
                yield
        except OSError as error:
            raise UsageError(
                f"Cannot write the data cache in {self.folder.parent.parent}: {error.strerror or error}. "
                "Free some space, or choose another folder with data.cache_dir or MESHLAUNCH_CACHE."
            ) from None

    def publish(self) -> None:
        """Build the entry in a draft folder, and rename that into place."""
        if os.path.lexists(self.folder):
            if (self.folder / SUMS_FILE).exists():  # without checksums it is only of unknown state
                _announce(f"{self.folder} is damaged")
            remove(self.folder)
        with self._built() as (draft, sums), progress.working():
            write_sums(draft, sums)
            for file in draft.iterdir():
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
            draft.rename(self.folder)
        self._sums = sums

    def _repair(self) -> None:
        """Rebuild the large files and fix their blocks in place, since other processes have them mapped."""
        with self._built() as (draft, sums):
            for name in set(self._recipe.large) & self._sums.keys():
                if not np.array_equal(sums[name], self._sums[name]):
                    raise UsageError("Its source has changed since the run began; restore that.")
                with (self.folder / name).open("r+b") as file:
                    for block in blocks_of(draft / name):
                        if file.read(len(block)) != block:
                            file.seek(-len(block), os.SEEK_CUR)
                            file.write(block)

    @contextmanager
    def _built(self) -> Iterator[tuple[Path, Sums]]:
        """Build the entry in a draft folder, and yield that folder and its checksums."""
        recipe = self._recipe
        draft = self.folder.with_suffix(PARTIAL if recipe.resumable else DRAFT)
        if not (recipe.resumable and is_plain_folder(draft)):
            remove(draft)
        draft.mkdir(OWNER_ONLY, exist_ok=True)
        keep = recipe.resumable
        try:
            for leftover in (draft / SIZES_FILE, draft / SUMS_FILE):
                leftover.unlink(missing_ok=True)
            if recipe.title:
                (draft / TITLE_FILE).write_text(recipe.title, "utf-8", "backslashreplace")
            recipe.build(draft)
            sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
            (draft / SIZES_FILE).write_text(json.dumps(sizes))
            yield draft, compute_sums(draft)
            keep = False
        except UsageError:  # the fix changes the input, and so the key
            keep = False
            raise
        finally:
            if not keep:
                remove(draft)

    def _touch(self) -> None:
        """Set the folder's time to now, since the cache is pruned by the time of last use."""
        if time.time() - self._touched > _TOUCH_EVERY:
            self._touched = time.time()
            with suppress(OSError):
                os.utime(self.folder)


def entry_lock(folder: Path, task: str, *, wait: bool = True) -> AbstractContextManager[None]:
    """Return the lock that whoever writes or removes an entry must hold."""
    refuse_link(folder.with_suffix(".lock"))
    return locked(folder.with_suffix(".lock"), task, wait=wait)


def _announce(fault: str) -> None:
    log.critical("%s, and is rebuilt.", fault)  # at this level any rank is heard


@dataclass(frozen=True)
class Stored:
    """An entry as the `cache` command lists it."""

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
    """Return the cache's entries, largest first."""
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
            with entry_lock(entry.folder, "", wait=False):
                shutil.rmtree(entry.folder)
        except (Held, FileNotFoundError):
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
