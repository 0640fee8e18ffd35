"""Listing the data files that a name, a folder or a glob stands for, and telling their splits apart."""

import glob
import json
import logging
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.config.data import DataConfig
from launcher.data.read.formats import KNOWN_NAMES, format_of, holds_tokens, is_code, unpacked
from launcher.storage.remote import RemoteFile, as_path

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(
    r"(readme|licen[sc]e)(\.(md|rst|txt))?|(dataset_infos?|dataset_dict|state)\.json|_success|citation\.cff"
    r"|(md5|sha\d+)sums(\.txt)?|.*\.(md5|sha\d+|crc|lock)",
    re.I,
)
# These hold a part of the data, however small: archives, other kinds of table, and unfinished downloads.
_UNREAD_DATA = re.compile(
    r".*\.(zip|tar|tgz|7z|lz4|xlsx?|orc|avro|feather|tfrecords?|mds|part|partial|incomplete)|part-\d+", re.I
)
_SUFFIXES_SHOWN = 8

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
_HUB_NAME = re.compile(r"(.+?)-\d{5}-of-\d{5}")
_LEFTOVER = re.compile(r"cache-.*\.arrow")


@dataclass(frozen=True)
class Listing:
    """The files that a path stands for, in a fixed order, and those that were left out.

    The files hold either all records or all token ids.
    """

    path: str
    key: str
    files: list[Path]
    unread: list[Path] = field(default_factory=list)  # for their format
    not_data: list[Path] = field(default_factory=list)  # a README, and what `datasets` keeps for itself
    other_splits: list[Path] = field(default_factory=list)

    def report(self, used: Collection[Path]) -> None:
        """Log the files that were left out, except the `used` ones, which the run reads by another key."""
        name = f"{self.key}={self.path}"
        if self.not_data:
            log.info("%s: not data: %s", name, _some(self.not_data))
        unread = [file for file in self.unread if file.resolve() not in used]
        if unread:
            fix = f"To read them, rename or convert them. {KNOWN_NAMES}"
            known = [file for file in unread if format_of(file) or holds_tokens(file)]
            if known:
                fix = (
                    "Token files and source code are not read with other data; name them with a glob, "
                    f"such as '{self.key}={known[0].parent / '*'}{known[0].suffix}'."
                )
            log.warning(
                "%s: %s left out (%s). %s", name, counted(len(unread), "file"), _by_suffix(unread), fix
            )
        others = [file for file in self.other_splits if file.resolve() not in used]
        if others:
            fix = "To train on one, name it as a part of data.mix."
            if self.key == "data.eval_path":
                fix = f"To score another, name it: data.eval_path={others[0]}."
            elif not used:
                fix += f" To use one for validation, set data.eval_path={self.path}."
            log.warning("%s has splits, and the others are left out: %s. %s", name, _some(others), fix)


def list_files(path: str, key: str, config: DataConfig) -> Listing:
    """List the data files of `path`, which is the value of the config's `key`.

    Of data with splits, data.eval_path gets the validation split, and any other key the training split.
    """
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
    kept = [file for file in found if not _is_ignored(file, config.ignore_files)]
    if found and not kept:
        raise UsageError(f"data.ignore_files leaves out every file of {key}={path}. Narrow its patterns.")
    readable = _of_one_kind(kept, config, reads_code=not root.is_dir())
    unread = sorted(set(kept) - set(readable))
    if not root.is_dir():
        _check_named(unread)
    elif readable or any(map(is_code, unread)):
        _check_left_out(unread, readable, path, key, config)
    if not readable:
        held = f" ({_by_suffix(unread)})" if unread else ""
        raise UsageError(f"{key}={path} holds no data file{held}. {KNOWN_NAMES}")
    folder = root if root.is_dir() else _common_folder(readable)
    files = _of_one_split(readable, find_splits(folder, readable), path, key)
    if root.is_dir() or len(files) < len(readable):  # a glob that matches nothing else is the user's choice
        _check_one_split(folder, files, readable, path, key)
    return Listing(path, key, files, unread, sorted(not_data), sorted(set(readable) - set(files)))


def visible_files(folder: Path) -> list[Path]:
    """Return the files under a folder, except hidden ones and those that macOS and Office leave."""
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
        found = root.matches()
        if not found:
            raise UsageError(
                f"{key}={path} matches no file. Check the address, and that the keys may list it."
            )
        return found
    # A name is taken as it stands before it is taken as a pattern: `[` is a letter in some.
    matches = [name for name in (root, Path(f"{root}.idx")) if os.path.exists(name)][:1]  # noqa: PTH110
    matches = matches or sorted(map(Path, glob.glob(str(root), recursive=True)))  # noqa: PTH207
    files = [file for file in matches if file.is_file()]
    if not files:
        raise UsageError(
            f"{key}={path} matches no file (looking from {Path.cwd()}). "
            "Name a file, a folder or a glob; a data set on the hub needs data=hub."
        )
    return files


def _beside_index(file: Path) -> Path:
    """Return the .bin file that a Megatron index belongs to, or any other file as it is."""
    if file.suffix == ".idx" and file.with_suffix(".bin").is_file():
        return file.with_suffix(".bin")
    return file


def _check_named(unread: list[Path]) -> None:
    """Refuse the files that a name or a glob matches and that cannot be read."""
    for file in unread:
        if file.suffix == ".idx":
            raise UsageError(f"{file} is an index, and its {file.stem}.bin is missing. Put that beside it.")
        if is_code(file):
            raise UsageError(
                f"{file} is source code, and the other files are not plain text. Narrow the glob, or name "
                "each kind as a part of data.mix."
            )
        if not (format_of(file) or holds_tokens(file)):
            raise UsageError(f"The format of {file} is unknown. {KNOWN_NAMES}")
    if unread:
        raise UsageError(
            f"{unread[0]} cannot be read with the other files, since only some of them hold token ids "
            "(.npy or .bin). Name each kind as a part of data.mix."
        )


def _is_ignored(file: Path, patterns: list[str]) -> bool:
    """Return True if a pattern matches the end of the file's path, as `*.html` or `drafts/*` may."""
    return any(fnmatchcase("/" + "/".join(file.parts), f"*/{pattern}") for pattern in patterns)


def _check_left_out(
    unread: list[Path], readable: list[Path], path: str, key: str, config: DataConfig
) -> None:
    """Refuse a folder whose bulk would be left out, or a file that evidently holds some of its data."""
    lost = [file for file in unread if _UNREAD_DATA.fullmatch(unpacked(file).name)]
    cause = f"has data that cannot be read: {_some(lost)}"
    # Beside a few large tables, one script or picture is not the bulk, even if it is the larger.
    is_loose = len(unread) > len(readable) or all(format_of(file) == "text" for file in readable)
    if not lost and unread and is_loose and _bulk(unread) > sum(file.stat().st_size for file in readable):
        lost, cause = unread, f"is mostly files that would be left out ({_by_suffix(unread)})"
    if not lost:
        return
    largest = max(lost, key=lambda file: file.stat().st_size)
    fix = f"To read them, rename or convert them. {KNOWN_NAMES}"
    if is_code(largest) or holds_tokens(largest):
        fix = f"To read them, name them with a glob, such as '{key}={path.rstrip('/')}/**/*{largest.suffix}'."
    if readable:
        names = (f"*{file.suffix}" if file.suffix else file.name for file in lost)
        patterns = ",".join(map(json.dumps, dict.fromkeys([*config.ignore_files, *names])))
        fix += f" To leave them out, add {shlex.quote(f'data.ignore_files=[{patterns}]')}."
    raise UsageError(f"{key}={path} {cause}. {fix}")


def _bulk(files: list[Path]) -> int:
    """Return the files' bytes. Token files count for less, since they may be the text beside them again."""
    return sum(file.stat().st_size // (8 if holds_tokens(file) else 1) for file in files)


def _check_one_split(folder: Path, files: list[Path], readable: list[Path], path: str, key: str) -> None:
    """Refuse to join splits that are meant as alternatives, such as train_sft and train_gen."""
    alternatives = alternative_splits(folder, files, readable)
    if alternatives:
        first = next(iter(alternatives.values()))
        raise UsageError(
            f"{key}={path} has several splits for this purpose: {', '.join(alternatives)}. Choose one, as in "
            f"'{key}={first}', or name each as a part of data.{'mix' if key == 'data.path' else 'eval_sets'}."
        )


def _of_one_kind(files: list[Path], config: DataConfig, reads_code: bool) -> list[Path]:
    """Return either the files of records or those of token ids.

    A .bin or .npy beside records may hold anything, so it takes data.token_dtype to prefer it.
    """
    records = [file for file in files if format_of(file)]
    if not reads_code or any(format_of(file) != "text" for file in records):
        records = [file for file in records if not is_code(file)]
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
            f"{key}={path} has validation splits and no training split. Name what to train on, "
            f"as in {key}={files[0]}."
        )
    return files


def _by_suffix(files: list[Path]) -> str:
    suffixes = Counter(unpacked(file).suffix.lower() or "with no suffix" for file in files)
    parts = [f"{count:,} {suffix}" for suffix, count in suffixes.most_common(_SUFFIXES_SHOWN)]
    rest = sum(count for _, count in suffixes.most_common()[_SUFFIXES_SHOWN:])
    if rest:
        parts.append(f"{rest:,} with other suffixes")
    return ", ".join(parts)


def _some(files: list[Path]) -> str:
    names = ", ".join(map(str, files[:3]))
    if len(files) > 3:
        return f"{names} and {len(files) - 3:,} more"
    return names


_VERSIONS |= {"raw", "clean", "cleaned", "filtered"}


def find_splits(root: Path, files: Sequence[Path]) -> dict[Path, Split]:
    """Return the split of each file under `root` whose name or folder shows one."""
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


def alternative_splits(root: Path, chosen: Sequence[Path], every: Sequence[Path]) -> dict[str, str]:
    """Return the splits among the `chosen` files that are alternatives, each with a glob for it.

    The result is empty if the files are one split. `every` also has the files of the other splits.
    """
    groups: dict[str, str] = {}
    marked = False  # whether a name shows that they are separate splits
    qualifiers = {tuple(words[1:]) for _, words in _split_parts(root, set(every) - set(chosen))}
    for file in chosen:
        match = _HUB_NAME.match(file.name)
        if match:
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
    return _subsets(root, chosen) or _same_split_formats(chosen)


def _split_parts(root: Path, files: Iterable[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield, for each file but plain text, the first part of its path that begins with a split's name.

    Each comes with its words.
    """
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
    card = (root / "README.md").read_bytes().decode(errors="replace")
    listed = re.findall(r"config_name:\s*['\"]?([\w.-]+)", card)
    subsets = {name: str(root / name) for name in listed if name in folders}
    return subsets if len(subsets) > 1 else {}


def _same_split_formats(files: Sequence[Path]) -> dict[str, str]:
    """Return the files that are one split in several formats, such as train.csv and train.parquet."""
    by_stem: dict[tuple[Path, str], dict[str, str]] = defaultdict(dict)
    for file in files:
        stem = unpacked(file).stem
        if stem.lower() in _WORDS and format_of(file) != "text":
            by_stem[file.parent, stem][file.name] = str(file)
    return next((names for names in by_stem.values() if len(names) > 1), {})


def leftovers(files: Sequence[Path]) -> set[Path]:
    """Return the Arrow files that methods such as `Dataset.map` have left beside a saved dataset."""
    folders: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        if file.suffix == ".arrow":
            folders[file.parent].append(file)
    found = set()
    for folder, tables in folders.items():
        listed = _saved_list(folder / "state.json", "_data_files")
        if listed:
            names = {entry.get("filename") for entry in listed if isinstance(entry, dict)}
            found |= {file for file in tables if file.name not in names}
        elif (folder / "dataset_info.json").exists():
            found |= {file for file in tables if _LEFTOVER.fullmatch(file.name)}
    return found


def _saved_list(file: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read_bytes())[key]) if file.is_file() else []
    except (OSError, ValueError, LookupError, TypeError, RecursionError):  # then `datasets` did not write it
        return []


def _saved_splits(root: Path, entries: list[Path]) -> dict[Path, Split]:
    """Return the splits that `DatasetDict.save_to_disk` listed. Only `train` is trained on."""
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
    """Return the split that the last split's name among the words stands for, as in eval_harness_train."""
    return next((_WORDS[word] for word in reversed(words) if word in _WORDS), None)
