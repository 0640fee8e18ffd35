"""The files that a name, a folder or a glob stands for, and a word on those that are left out."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.data import DataConfig
from launcher.data.read.splits import Split, find_splits, leftovers
from launcher.data.read.suffixes import KNOWN_NAMES, format_of, holds_tokens, unpacked
from launcher.data.remote.files import RemoteFile, as_path
from launcher.errors import UsageError
from launcher.messages import counted

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(r"(readme|licen[sc]e)\.(md|rst|txt)|(dataset_infos?|dataset_dict|state)\.json", re.I)
_SUFFIXES_SHOWN = 8


@dataclass(frozen=True)
class Listing:
    """The files are in a fixed order, and hold either records or tokens."""

    path: str
    key: str
    files: list[Path]
    unread: list[Path] = field(default_factory=list)  # for their format
    not_data: list[Path] = field(default_factory=list)  # a README, and what `datasets` keeps for itself
    other_splits: list[Path] = field(default_factory=list)

    def report(self, used: Collection[Path]) -> None:
        """`used` are the resolved files that the run reads by another key, of which nothing need be said."""
        name = f"{self.key}={self.path}"
        if self.not_data:
            log.info("%s: not data: %s", name, _some(self.not_data))
        if unread := [file for file in self.unread if file.resolve() not in used]:
            cure = f"To read them, rename or convert them. {KNOWN_NAMES}"
            if known := [file for file in unread if format_of(file) or holds_tokens(file)]:
                cure = (
                    "Token files and other data are not read together; to read these, name them with a glob, "
                    f"such as '{self.key}={known[0].parent / '*'}{known[0].suffix}'."
                )
            log.warning(
                "%s: %s left out (%s). %s", name, counted(len(unread), "file"), _by_suffix(unread), cure
            )
        if others := [file for file in self.other_splits if file.resolve() not in used]:
            cure = "To train on one, name it as a part of data.mix."
            if self.key == "data.eval_path":
                cure = f"To score another, name it: data.eval_path={others[0]}."
            elif not used:
                cure += f" To score the held-out one, set data.eval_path={self.path}."
            log.warning("%s has splits, and the others are left out: %s. %s", name, _some(others), cure)


def list_files(path: str, key: str, config: DataConfig) -> Listing:
    """Of data with splits, data.eval_path gets the held-out one, and any other key the training split."""
    root = as_path(path)
    found = visible_files(root) if root.is_dir() else _matches(root, path, key)
    if not root.is_dir():  # Megatron names a pair by its index too, or by what the two names share
        found = sorted({_beside_index(file) for file in found})
    not_data = set()
    if not root.is_file():
        not_data = leftovers(found)
    if root.is_dir():
        not_data |= {file for file in found if _NOT_DATA.fullmatch(file.name)}
    found = [file for file in found if file not in not_data and _beside_index(file) == file]
    readable = _of_one_kind(found, config)
    unread = sorted(set(found) - set(readable))
    if not root.is_dir():
        _check_named(unread)
    if not readable:
        held = f" ({_by_suffix(unread)})" if unread else ""
        raise UsageError(f"{key}={path} holds no data file{held}. {KNOWN_NAMES}")
    if not root.is_dir():
        root = _common_folder(readable)
    files = _of_one_split(readable, find_splits(root, readable), path, key)
    return Listing(path, key, files, unread, sorted(not_data), sorted(set(readable) - set(files)))


def visible_files(folder: Path) -> list[Path]:
    """Without hidden files, and without the droppings of macOS and Office."""
    if isinstance(folder, RemoteFile):
        inner = (file.parts[len(folder.parts) :] for file in folder.walk())
        names = ["/".join(parts) for parts in inner if not any(part.startswith(".") for part in parts)]
    else:
        names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 (Path.glob follows no link)
    files = (folder / name for name in names if "__MACOSX" not in name)
    return sorted(file for file in files if file.is_file() and not file.name.startswith("~$"))


def _common_folder(files: list[Path]) -> Path:
    folder = files[0].parent
    while not all(file.parent.parts[: len(folder.parts)] == folder.parts for file in files):
        folder = folder.parent
    return folder


def _matches(root: Path, path: str, key: str) -> list[Path]:
    if isinstance(root, RemoteFile):
        if not (found := root.matches()):
            raise UsageError(
                f"{key}={path} matches no file. Check the address, and that the keys may list it."
            )
        return found
    # A name is taken as it stands before it is taken as a pattern: `[` is a letter in some.
    matches = [name for name in (root, Path(f"{root}.idx")) if os.path.exists(name)][:1]  # noqa: PTH110
    matches = matches or sorted(map(Path, glob.glob(str(root), recursive=True)))  # noqa: PTH207
    if not (files := [file for file in matches if file.is_file()]):
        raise UsageError(
            f"{key}={path} matches no file (looking from {Path.cwd()}). "
            "Name a file, a folder or a glob; a data set on the hub needs data=hub."
        )
    return files


def _beside_index(file: Path) -> Path:
    if file.suffix == ".idx" and file.with_suffix(".bin").is_file():
        return file.with_suffix(".bin")
    return file


def _check_named(unread: list[Path]) -> None:
    """Every file that the user's own words match must be read."""
    for file in unread:
        if file.suffix == ".idx":
            raise UsageError(f"{file} is an index, and its {file.stem}.bin is missing. Put that beside it.")
        if not (format_of(file) or holds_tokens(file)):
            raise UsageError(f"The format of {file} is unknown. {KNOWN_NAMES}")
    if unread:
        raise UsageError(
            f"{unread[0]} cannot be read with the other files, since only some of them hold token ids "
            "(.npy or .bin). Name each kind as a part of data.mix."
        )


def _of_one_kind(files: list[Path], config: DataConfig) -> list[Path]:
    """A .bin or .npy beside records may hold anything, so it takes data.token_dtype to prefer it."""
    records = [file for file in files if format_of(file)]
    tokens = [file for file in files if holds_tokens(file)]
    if config.token_dtype:
        return tokens or records
    return records or tokens


def _of_one_split(files: list[Path], splits: dict[Path, Split], path: str, key: str) -> list[Path]:
    by_split = {
        split: [file for file in files if splits.get(file, "train") == split]
        for split in ("train", "validation", "test")
    }
    if key == "data.eval_path":
        return by_split["validation"] or by_split["test"] or by_split["train"] or files
    if by_split["train"]:
        return by_split["train"]
    if len(set(splits.values())) > 1:
        raise UsageError(
            f"{key}={path} has held-out splits and no training split. Name what to train on, "
            f"as in {key}={files[0]}."
        )
    return files


def _by_suffix(files: list[Path]) -> str:
    suffixes = Counter(unpacked(file).suffix.lower() or "with no suffix" for file in files)
    parts = [f"{count:,} {suffix}" for suffix, count in suffixes.most_common(_SUFFIXES_SHOWN)]
    if rest := sum(count for _, count in suffixes.most_common()[_SUFFIXES_SHOWN:]):
        parts.append(f"{rest:,} with other suffixes")
    return ", ".join(parts)


def _some(files: list[Path]) -> str:
    names = ", ".join(map(str, files[:3]))
    if len(files) > 3:
        return f"{names} and {len(files) - 3:,} more"
    return names
