"""Writing and verifying manifest.json, which holds the size and checksum of each file of a checkpoint."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from launcher.common.errors import RunError, UsageError
from launcher.storage.files import NFS_PATIENCE, Location, blocks, size_of, unseen, write_atomically
from launcher.storage.remote import RemotePath

FORMAT_VERSION = 1
NAME = "manifest.json"
REQUIRED = (".metadata", "state.json", "config.yaml")
_KEPT_BYTES = 2**31  # of what a rank downloads to verify, it keeps this much for loading

Entries = dict[str, dict[str, Any]]


class Damaged(RunError):
    """Raised when a checkpoint differs from what was written. The message says which file, and how."""


def measure(files: Iterable[Location]) -> Entries:
    """Return the manifest entry of each file, by its name."""
    return {file.name: entry(blocks(file, size_of(file))) for file in files}


def entry(content: Iterable[bytes]) -> dict[str, Any]:
    digest, size = xxhash.xxh3_128(), 0
    for block in content:
        digest.update(block)
        size += len(block)
    return {"bytes": size, "xxh3_128": digest.hexdigest()}


def write(folder: Location, step: int, files: Entries) -> None:
    content = {"format_version": FORMAT_VERSION, "step": step, "files": dict(sorted(files.items()))}
    write_atomically(folder / NAME, json.dumps({**content, "checksum": _checksum(content)}, indent=2) + "\n")


def read(folder: Location) -> tuple[int, Entries]:
    """Return the step and the file entries of a checkpoint's manifest, or raise Damaged."""
    try:
        content = json.loads((folder / NAME).read_bytes())
        checksum, version = content.pop("checksum", None), content["format_version"]
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise Damaged(f"{NAME} cannot be read ({error})") from None
    if checksum != _checksum(content):
        raise Damaged(f"{NAME}, which states format version {version}, does not match its checksum")
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}, newer than {FORMAT_VERSION}; upgrade meshlaunch."
        )
    if any(name not in content["files"] for name in REQUIRED) or any("/" in n for n in content["files"]):
        raise Damaged(f"{NAME} does not list the files of a checkpoint")
    return content["step"], content["files"]


def check_listing(folder: Location) -> None:
    """Check that the manifest is intact, and that each file that it lists exists."""
    unseen(folder, [NAME], 0)
    step, files = read(folder)
    if folder.name.removeprefix("step_").isdecimal() and int(folder.name.removeprefix("step_")) != step:
        raise Damaged(f"it holds step {step}")
    missing = unseen(folder, files, 1)
    if missing:
        raise Damaged(f"{missing[0]} is missing")


def verify(folder: Location, rank: int = 0, ranks: int = 1) -> None:
    """Check the sizes and checksums of this rank's share of the files. Call `check_listing` first."""
    if isinstance(folder, Path):
        unseen(folder, [NAME], NFS_PATIENCE)
    _, files = read(folder)
    share = _share(files, rank, ranks)
    if isinstance(folder, Path):
        unseen(folder, [*share, *REQUIRED], NFS_PATIENCE)
    room = _KEPT_BYTES
    for name in share:
        try:
            size = size_of(folder / name)
            if size != files[name]["bytes"]:
                raise Damaged(f"{name} has {size} bytes instead of {files[name]['bytes']}")
            content: Iterable[bytes] = blocks(folder / name, size)
            if isinstance(folder, RemotePath) and size <= room:
                folder.downloaded[name] = b"".join(content)
                content, room = [folder.downloaded[name]], room - size
            if entry(content) != files[name]:
                raise Damaged(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None


def _share(files: Entries, rank: int, ranks: int) -> list[str]:
    """Return the files for this rank to verify: as far as possible, those that it will load."""
    writers = {name: int(match[1]) for name in files if (match := re.match(r"__(\d+)_", name))}
    count = max(writers.values(), default=0) + 1
    share, turns = [], Counter[int]()
    for name in files:
        writer = writers.get(name, 0)
        first, last = writer * ranks // count, (writer + 1) * ranks // count
        if rank == first + turns[writer] % max(1, last - first):  # several readers take turns
            share.append(name)
        turns[writer] += 1
    return share


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
