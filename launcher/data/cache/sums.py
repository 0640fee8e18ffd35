"""A checksum for each block of an entry's files, so that a part can be checked without reading the rest."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.common import progress

BLOCK = 1 << 16  # bytes
SIZES_FILE = "sizes.json"
# Little-endian uint64: the sums of the files of sizes.json in order of name, then the sum of those sums.
SUMS_FILE = "sums.v1.bin"

Sums = dict[str, NDArray[np.uint64]]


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
    *parts, own = np.split(stored, np.cumsum([-(-size // BLOCK) for size in sizes.values()], dtype=int))
    if own.tolist() != [xxhash.xxh3_64_intdigest(stored[:-1].data)]:
        raise ValueError("the checksums are damaged")
    return dict(zip(sizes, parts, strict=True))
