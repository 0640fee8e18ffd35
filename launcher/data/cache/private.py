"""Keeping a cache to its owner, and keeping what it holds from leading outside it.

Tokens give away the text that they came from, so only the user who could read that text may read them.
"""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from launcher.common.errors import UsageError

OWNER_ONLY = 0o700


def own_root(root: Path) -> Path:
    """Return `root`, or this user's folder beside it if another user has it and the place is shared."""
    with suppress(OSError):
        if root.stat().st_uid != os.geteuid() and os.access(root.parent, os.W_OK):
            return root.with_name(f"{root.name}-{os.geteuid()}")
    return root


def make_private(folder: Path) -> None:
    """Create a folder that only its owner can enter, or close one that earlier releases left open."""
    with suppress(OSError):  # a cache that cannot be written may still be read, and a write reports it
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(OWNER_ONLY)


def refuse_link(folder: Path) -> None:
    if os.path.islink(folder):  # noqa: PTH114 (Path.is_symlink raises where it may not look)
        raise UsageError(
            f"{folder} is a symbolic link, which the data cache does not follow. Remove it; to keep the "
            "cache elsewhere, set data.cache_dir or MESHLAUNCH_CACHE."
        )


def is_plain_folder(folder: Path) -> bool:
    """Return True for a real folder of regular files, through which no write can reach another place."""
    try:
        return stat.S_ISDIR(folder.lstat().st_mode) and all(
            stat.S_ISREG(file.lstat().st_mode) for file in folder.iterdir()
        )
    except OSError:
        return False


def remove(path: Path) -> None:
    """Remove a folder, or whatever stands in its place, without following a link."""
    with suppress(OSError):
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
