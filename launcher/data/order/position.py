"""The data position that a checkpoint stores, and the changes of the data that a resume refuses."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.order.packing import SequenceFormat
from launcher.data.order.shuffle import DataMix
from launcher.storage.upgrade import TOKENISATION_VERSION

log = logging.getLogger(__name__)

Position = dict[str, Any]

# These act through the tokens, so a change is refused only when the tokens differ, and then it is the cause.
_READING_KEYS = (
    *("source", "subset", "split", "revision", "field", "prompt_field", "completion_field", "text_unit"),
    *("encoding", "skip_bad_rows", "chat", "overlong", "eval_path", "eval_split", "eval_fraction"),
    *("eval_max_tokens", "quoting", "token_dtype", "eos_id", "template_args", "eval_seed", "eos_token"),
    *("columns", "ignore_columns", "ignore_files"),
)
_SPLIT_KEYS = ("eval_fraction", "eval_max_tokens", "eval_seed")
_NEW_RUN = "start a new run from these weights with train.init_from"


@dataclass(frozen=True)
class Start:
    """Where a source stood when the current phase began."""

    order: int  # with the seed, it chooses the shuffle
    index: int = 0  # sequences that it had given
    cursor: Any = None


@dataclass(frozen=True)
class Bookmark:
    """Where a source stood when the last phase that used it ended."""

    content: str
    order: int
    index: int
    cursor: Any
    seq_len: int
    settings: dict[str, Any]

    @property
    def form(self) -> SequenceFormat:
        return SequenceFormat(self.seq_len, self.settings["packing"])


@dataclass(frozen=True)
class History:
    """The sources that a run has trained on, and the validation splits that its phases have used."""

    contents: Collection[str] = ()
    splits: Sequence[dict[str, Any]] = ()

    @classmethod
    def of(cls, position: Position, new_phase: bool) -> "History":
        sources = [*position["sources"], *position["resting"]]
        has_phases = new_phase or position["first_row"]
        return cls({source["content"] for source in sources}, splits_of(position) if has_phases else ())

    def original_split(
        self, name: str, config: DataConfig, content: Callable[[DataConfig], str]
    ) -> DataConfig:
        """Return the config with the validation split under which the run began this source.

        `content` gives the source's hash under a config. A new source keeps `config`.
        """
        if not self.splits or content(config) in self.contents:
            return config
        for split in ({"eval_fraction": 0}, *self.splits):
            if config.streaming and split.get("eval_seed") is not None:
                continue
            earlier = replace(config, **split)
            if content(earlier) in self.contents:
                log.info("%s keeps the validation split that it began with, so as to keep its place", name)
                return earlier
        return config


def splits_of(position: Position) -> list[dict[str, Any]]:
    """Return the validation split keys of each phase so far."""
    splits, keys = position["splits"], position["sources"][0]["keys"]
    latest = {key: keys.get(key) for key in _SPLIT_KEYS}
    if latest in splits:
        return splits
    return [*splits, latest]


def starts_of(position: Position) -> list[Start]:
    return [Start(**source["first"]) for source in position["sources"]]


def bookmarks_of(position: Position, consumed: int) -> list[Bookmark]:
    """Return a bookmark for every source that the run has had, those of the last phase first."""
    counts = DataMix(position["weights"]).counts(consumed - position["first_row"])
    active = []
    for source, start, count in zip(position["sources"], starts_of(position), counts, strict=True):
        settings = position["settings"] | {"packing": source["packing"]}
        place = start.order, start.index + count, source["cursor"]
        active.append(Bookmark(source["content"], *place, position["seq_len"], settings))
    return [*active, *(Bookmark(**stored) for stored in position["resting"])]


def reading_keys(config: DataConfig) -> dict[str, Any]:
    """Return the keys by which a source is read. They are stored only to explain a refusal."""
    return {key: getattr(config, key) for key in ("path", *_READING_KEYS)}


def check_same_tokenizer(stored: Position, now: Position) -> None:
    """Refuse another tokenizer, which not even a new phase allows."""
    old, new = stored["tokenizer"], now["tokenizer"]
    if old and new and old["identity"] != new["identity"]:
        raise _refusal(_was("data.tokenizer", *(_with_hash(t["name"], t["identity"]) for t in (old, new))))


def first_change(stored: Position, now: Position, key: str) -> str | None:
    """Describe the first difference that would give other batches, if any. `key` names the sources."""
    change = _other_setting(stored, now)
    if change:
        return change
    for old, new in zip(stored["sources"], now["sources"], strict=True):
        if old["content"] != new["content"]:
            return _other_content(old, new, key)
    return None


def is_outdated(position: Position) -> bool:
    """Return True if we have corrected how data become tokens since this position was stored."""
    return position["tokenisation"] < TOKENISATION_VERSION


def has_same_inputs(stored: Position, now: Position) -> bool:
    """Return True if both positions have the same settings and the same sources by name. Files may move."""
    if _other_setting(stored, now):
        return False
    return all(
        set(_other_keys(old, new)) <= {"eval_path"} and _file_name(old) == _file_name(new)
        for old, new in zip(stored["sources"], now["sources"], strict=True)
    )


def _other_setting(stored: Position, now: Position) -> str | None:
    if stored["seq_len"] != now["seq_len"]:
        return _was("train.seq_len", stored["seq_len"], now["seq_len"])
    for name, value in now["settings"].items():
        if stored["settings"].get(name) != value:
            return _was(f"data.{name}", stored["settings"].get(name), value)
    return None


def _other_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the keys for reading in which two sources differ."""
    was, now = old["keys"], new["keys"]
    return [name for name in _READING_KEYS if was.get(name, now[name]) != now[name]]


def _file_name(source: dict[str, Any]) -> str:
    return PurePath(source["keys"]["path"] or "").name


def needs_a_phase(change: str) -> UsageError:
    return _refusal(change, f"continue in a new phase with train.new_phase=true, or {_NEW_RUN}")


def check_same_order(bookmark: Bookmark, settings: dict[str, Any]) -> None:
    """Refuse a change of the settings that order a source which the run has begun."""
    for name in ("shuffle", "stream_lanes", "stream_block"):
        old, new = bookmark.settings.get(name), settings.get(name)
        if old != new and None not in (old, new):
            raise UsageError(
                f"{_was(f'data.{name}', old, new)}, so a source that stays cannot keep its place. "
                f"Restore it, or {_NEW_RUN}."
            )


def warn_of_lost_place(stored: Position, source: dict[str, Any], key: str, seq_len: int) -> None:
    """Warn that a source starts over, if the run has read the same path with other content."""
    path = source["keys"]["path"]
    old = next((old for old in stored["sources"] if old["keys"]["path"] == path), None)
    if old is None:
        return
    cause, overlong = _other_content(old, source, key), source["keys"]["overlong"]
    if overlong != "split" and stored["seq_len"] != seq_len:
        lengths = _was("train.seq_len", stored["seq_len"], seq_len)
        cause = f"{lengths}, which can change the tokens under data.overlong={overlong}. {cause}"
    log.warning(
        "%s, so %s starts from its beginning, and examples may come a second time.",
        cause,
        path or "the source",
    )


def _other_content(old: dict[str, Any], new: dict[str, Any], key: str) -> str:
    was, now, changed = old["keys"], new["keys"], _other_keys(old, new)
    if changed and was["path"] == now["path"]:
        return _was(f"data.{changed[0]}", was[changed[0]], now[changed[0]])
    if all(keys["source"] == "stdlib" and not keys["path"] for keys in (was, now)):
        key = "data=stdlib, which differs between versions of Python,"
    return _was(
        f"The content of {key}",
        _with_hash(was["path"] or was["source"], old["content"]),
        _with_hash(now["path"] or now["source"], new["content"]),
    )


def _with_hash(name: str, identity: str) -> str:
    return name if name == identity else f"{name} (hash {identity})"


def _was(what: str, old: object, new: object) -> str:
    return f"{what} was {old} and is now {new}"


def _refusal(change: str, fix: str = f"or {_NEW_RUN}") -> UsageError:
    return UsageError(f"{change}, so the run cannot continue with the same batches. Restore it, {fix}.")
