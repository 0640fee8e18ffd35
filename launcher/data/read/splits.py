"""Which split of a data set a file belongs to, as told by its name and by those of its folders."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
# After a split's word, these mark one of several versions of it, and not a further part.
_VERSIONS = {"sft", "gen", "prefs", "pref", "dpo", "rl", "rm", "small", "mini", "sample", "subset", "full"}
_VERSIONS |= {"raw", "clean", "cleaned", "filtered"}
_HUB_NAME = re.compile(r"(.+?)-\d{5}-of-\d{5}")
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


def rival_splits(root: Path, chosen: Sequence[Path], every: Sequence[Path]) -> dict[str, str]:
    """Return the splits among the `chosen` files that are not meant to be joined, each with a glob for it.

    The result is empty if the files are one split. `every` also has the files of the other splits.
    """
    groups: dict[str, str] = {}
    marked = False  # whether a name shows that they are separate splits
    qualifiers = {tuple(words[1:]) for _, words in _split_parts(root, set(every) - set(chosen))}
    for file in chosen:
        if match := _HUB_NAME.match(file.name):
            groups.setdefault(match[1], f"{file.parent / match[1]}-*")
    if len(groups) > 1 and any(_words(name)[:1] == [word] for name in groups for word in _WORDS):
        return groups
    groups = {}
    for entry, words in _split_parts(root, chosen):
        name = "_".join(words)
        groups.setdefault(name, str(entry))
        marked |= len(words) > 1 and (tuple(words[1:]) in qualifiers or words[1] in _VERSIONS)
    if len(groups) > 1 and marked:
        return groups
    return _subsets(root, chosen) or _formats(chosen)


def _split_parts(root: Path, files: Iterable[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each file's first folder or name that begins with a split's word, and its words. Not of prose."""
    for file in sorted(file for file in files if format_of(file) != "text"):
        entry = root
        for part in file.parts[len(root.parts) :]:
            entry = entry / part
            words = _words(_stem(entry, [file]))
            if words and words[0] in _WORDS:
                yield entry, words
                break


def _subsets(root: Path, files: Sequence[Path]) -> dict[str, str]:
    """Return the folders that a hub dataset's card lists as its configurations, if there are several."""
    folders = {file.parts[len(root.parts)] for file in files if len(file.parts) > len(root.parts) + 1}
    if len(folders) < 2 or not (root / "README.md").is_file():
        return {}
    listed = re.findall(r"config_name:\s*['\"]?([\w.-]+)", (root / "README.md").read_text("utf-8", "replace"))
    subsets = {name: str(root / name) for name in listed if name in folders}
    return subsets if len(subsets) > 1 else {}


def _formats(files: Sequence[Path]) -> dict[str, str]:
    """Return the files that are one split in several formats, such as train.csv and train.parquet."""
    by_stem: dict[tuple[Path, str], dict[str, str]] = defaultdict(dict)
    for file in files:
        stem = unpacked(file).stem
        if stem.lower() in _WORDS and format_of(file) != "text":
            by_stem[file.parent, stem][file.name] = str(file)
    return next((names for names in by_stem.values() if len(names) > 1), {})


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
