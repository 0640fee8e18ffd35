"""Which split of a data set a file belongs to, as told by its name and by those of its folders."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from launcher.data.read.suffixes import format_of, unpacked

Split = Literal["train", "validation", "test", "other"]

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]{8,})?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # also of camelCase
_FILLERS = {"set", "data", "split", "part", "shard"}
_LEFTOVER = re.compile(r"cache-.*\.arrow")


def find_splits(root: Path, files: Sequence[Path]) -> dict[Path, Split]:
    """The split of each file under `root` that is in one."""
    entries: dict[Path, list[Path]] = defaultdict(list)  # the files and folders in root, with their files
    depth = len(root.parts)
    for file in files:
        entries[root / file.parts[depth]].append(file)
    named = _saved_splits(root, list(entries)) or _named_splits(entries)
    splits: dict[Path, Split] = {}
    for entry, inside in entries.items():
        if entry in named:
            splits |= dict.fromkeys(inside, named[entry])
        if inside != [entry] and named.get(entry, "train") == "train":
            splits |= find_splits(entry, inside)
    return splits


def leftovers(files: Sequence[Path]) -> set[Path]:
    """The Arrow files that `Dataset.map` and its kin have left beside a saved data set."""
    folders: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        if file.suffix == ".arrow":
            folders[file.parent].append(file)
    found = set()
    for folder, tables in folders.items():
        if listed := _saved_list(folder / "state.json", "_data_files"):
            names = {entry.get("filename") for entry in listed if isinstance(entry, dict)}
            found |= {file for file in tables if file.name not in names}
        elif (folder / "dataset_info.json").exists():
            found |= {file for file in tables if _LEFTOVER.fullmatch(file.name)}
    return found


def _saved_list(file: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):  # then `datasets` did not write it
        return []


def _saved_splits(root: Path, entries: list[Path]) -> dict[Path, Split]:
    """`DatasetDict.save_to_disk` lists its splits, of which `train` alone is trained on."""
    names = _saved_list(root / "dataset_dict.json", "splits")
    if "train" not in names:
        return {}
    splits: dict[Path, Split] = {root / "train": "train"}
    for entry in entries:
        split = _split_of(_words(entry.name))
        if split is None or split == "train":
            split = "other"
        splits.setdefault(entry, split)
    return splits


def _named_splits(entries: dict[Path, list[Path]]) -> dict[Path, Split]:
    words = {entry: _words(_stem(entry, inside)) for entry, inside in entries.items()}
    named = {entry: split for entry in entries if (split := _split_of(words[entry]))}
    rest = {entry: tuple(word for word in words[entry] if word not in _WORDS) for entry in named}
    trains = {rest[entry] for entry, split in named.items() if split == "train"}

    def is_split(entry: Path) -> bool:
        is_bare = not rest[entry]
        if any(format_of(file) != "text" for file in entries[entry]):
            return is_bare or bool(trains) or (len(named) == len(entries) and len(set(named.values())) > 1)
        # "test" is also a word of titles, so prose needs a twin that says "train" in its place.
        has_twin = rest[entry] in trains or (is_bare and bool(trains))
        is_folder = entries[entry] != [entry]
        return has_twin and (is_folder or 2 * len(named) >= len(entries))

    return {entry: split for entry, split in named.items() if split == "train" or is_split(entry)}


def _stem(entry: Path, inside: list[Path]) -> str:
    if inside != [entry]:
        return entry.name
    return unpacked(entry).stem


def _words(name: str) -> list[str]:
    words = map(str.lower, _WORD.findall(_SHARD_NUMBER.sub("", name)))
    whole = (re.sub(r"(?<=...)set$", "", word) for word in words)  # testset
    return [word for word in whole if word not in _FILLERS]


def _split_of(words: list[str]) -> Split | None:
    """The last such word decides, as in eval_harness_train."""
    return next((_WORDS[word] for word in reversed(words) if word in _WORDS), None)
