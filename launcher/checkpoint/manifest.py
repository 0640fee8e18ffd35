"""manifest.json: the size and checksum of every file of a checkpoint, and of itself."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from launcher.errors import UsageError
from launcher.storage.rundir import write_atomically

FORMAT_VERSION = 1
NAME = "manifest.json"
REQUIRED = (".metadata", "state.json", "config.yaml")

Entries = dict[str, dict[str, Any]]


class Damaged(Exception):
    """A checkpoint is not what was written. The message says which file, and how."""


def measure(files: Iterable[Path]) -> Entries:
    return {file.name: {"bytes": file.stat().st_size, "xxh3_128": _checksum(file)} for file in files}


def write(folder: Path, step: int, files: Entries) -> None:
    content = {"format_version": FORMAT_VERSION, "step": step, "files": dict(sorted(files.items()))}
    write_atomically(folder / NAME, json.dumps({**content, "checksum": _seal(content)}, indent=2) + "\n")


def read(folder: Path) -> tuple[int, Entries]:
    """The step and the files."""
    try:
        content = json.loads((folder / NAME).read_bytes())
        seal, version = content.pop("checksum", None), content["format_version"]
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise Damaged(f"{NAME} cannot be read ({error})") from None
    if seal == _seal(content) and version != FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {version}, newer than {FORMAT_VERSION}; upgrade meshlaunch."
        )
    if seal != _seal(content):
        raise Damaged(f"{NAME}, which states format version {version}, does not match its checksum")
    if any(name not in content["files"] for name in REQUIRED) or any("/" in n for n in content["files"]):
        raise Damaged(f"{NAME} does not list the files of a checkpoint")
    return content["step"], content["files"]


def verify(folder: Path, rank: int = 0, ranks: int = 1) -> None:
    """Check this rank's share of the files."""
    step, files = read(folder)
    if folder.name.removeprefix("step_").isdecimal() and int(folder.name.removeprefix("step_")) != step:
        raise Damaged(f"it holds step {step}")
    for name in list(files)[rank::ranks]:
        try:
            size = (folder / name).stat().st_size
            if size != files[name]["bytes"]:
                raise Damaged(f"{name} has {size} bytes instead of {files[name]['bytes']}")
            if _checksum(folder / name) != files[name]["xxh3_128"]:
                raise Damaged(f"{name} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from None


def _seal(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
