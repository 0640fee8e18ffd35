"""Protecting the cache: checksums against damage, and permissions and link checks against other users.

Each block of a file has its own checksum, so a part can be checked without reading the rest. Tokens give away
the text that they came from, so only the user who could read that text may read them.
"""

import json
import math
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.common import progress
from launcher.storage.files import refuse_links

BLOCK = 1 << 16  # bytes
SIZES_FILE = "sizes.json"
# Little-endian uint64: the sums of the files of sizes.json in order of name, then the sum of those sums.
SUMS_FILE = "sums.v1.bin"

Sums = dict[str, NDArray[np.uint64]]


OWNER_ONLY = 0o700


def block_sums(file: Path) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, blocks_of(file)), "<u8")


def blocks_of(file: Path) -> Iterator[bytes]:
    with file.open("rb") as handle:
        while block := handle.read(BLOCK):
            progress.tick()
            yield block


def read_sizes(folder: Path) -> dict[str, int]:
    return dict(sorted(dict(json.loads((folder / SIZES_FILE).read_bytes())).items()))


def compute_sums(folder: Path) -> Sums:
    return {name: block_sums(folder / name) for name in read_sizes(folder)}


def write_sums(folder: Path, sums: Sums) -> None:
    content = b"".join(part.tobytes() for part in sums.values())
    (folder / SUMS_FILE).write_bytes(content + xxhash.xxh3_64_intdigest(content).to_bytes(8, "little"))


def read_sums(folder: Path) -> Sums:
    """Return the checksums of an entry's files. Raises ValueError if they are damaged themselves."""
    stored = np.asarray(np.memmap(folder / SUMS_FILE, "<u8", "r"))
    if len(stored) <= BLOCK:  # a map holds a file descriptor, and a run may have thousands of entries
        stored = stored.copy()
    sizes = read_sizes(folder)
    *parts, own = np.split(stored, np.cumsum([math.ceil(size / BLOCK) for size in sizes.values()], dtype=int))
    if own.tolist() != [xxhash.xxh3_64_intdigest(stored[:-1].data)]:
        raise ValueError("the checksums are damaged")
    return dict(zip(sizes, parts, strict=True))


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


def refuse_link(path: Path) -> None:
    refuse_links(
        path,
        complaint="is a symbolic link, which the data cache does not follow. Remove it; to keep the cache "
        "elsewhere, set data.cache_dir or MESHLAUNCH_CACHE.",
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
