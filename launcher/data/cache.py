"""A folder of results that are costly to make, shared safely by ranks and by concurrent runs."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from launcher.errors import UsageError

log = logging.getLogger(__name__)

# Raise this whenever the same input would give other tokens, other rows or other files.
VERSION = 1


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def stamp(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What changes when one of the files does. The ctime catches an edit that restores the mtime."""
    stats = ((file, file.stat()) for file in files)
    return [(str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]


class Cache:
    def __init__(self, root: str | None = None) -> None:
        root = root or os.environ.get("MESHLAUNCH_CACHE") or "~/.cache/meshlaunch"
        self.root = Path(root).expanduser() / f"v{VERSION}"

    def folder(self, kind: str, key: Any, build: Callable[[Path], object]) -> Path:
        """The folder that `build` fills for `key`. One process builds it while the others wait."""
        folder = self.root / kind / digest(key)
        if _is_whole(folder):
            return folder
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock"))
            try:
                held = lock.acquire(timeout=5)
            except Timeout:
                log.info("Waiting for another process, which is building %s", folder)
                held = lock.acquire()
            with held:
                if not _is_whole(folder):
                    _publish(folder, build)
        except OSError as error:
            raise UsageError(
                f"Cannot write the data cache in {self.root}: {error.strerror or error}. "
                "Free some space, or choose another folder with data.cache_dir or MESHLAUNCH_CACHE."
            ) from None
        return folder

    def value(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """The JSON that `compute` gives for `key`."""
        folder = self.folder(
            kind, key, lambda draft: (draft / "value.json").write_text(json.dumps(compute()))
        )
        return json.loads((folder / "value.json").read_text())


def _is_whole(folder: Path) -> bool:
    """A published folder can still lose a file, to a cleaner of scratch disks or a broken copy."""
    try:
        sizes = json.loads((folder / "sizes.json").read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _publish(folder: Path, build: Callable[[Path], object]) -> None:
    draft = folder.with_suffix(".draft")
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
        (draft / "sizes.json").write_text(json.dumps(sizes))
        for file in draft.iterdir():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
