"""The data position that a checkpoint stores, and the changes of the data that a resume refuses.

Version 1 has no "rules", and followed the first. Version 3 adds what phases need: "seq_len", "weights",
"first_row", "resting", "splits", and each source's "first". Version 4 adds "separation", and each source's
"packing".
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from launcher.config.data import DataConfig
from launcher.data.order.rest import RowForm
from launcher.data.order.shuffle import Mixture
from launcher.errors import UsageError

log = logging.getLogger(__name__)

Position = dict[str, Any]

POSITION_VERSION = 4
NEWEST_RULES = 2

# These act through the tokens, so a change is refused only when the tokens differ, and then it is the cause.
_READING_KEYS = (
    *("source", "subset", "split", "revision", "field", "prompt_field", "completion_field", "text_unit"),
    *("encoding", "skip_bad_rows", "chat", "overlong", "eval_path", "eval_split", "eval_fraction"),
    *("eval_max_tokens", "quoting", "token_dtype", "eos_id", "template_args", "eval_seed"),
)
_SPLIT_KEYS = ("eval_fraction", "eval_max_tokens", "eval_seed")
_NEW_RUN = "start a new run from these weights with train.init_from"


@dataclass(frozen=True)
class Start:
    """Where a source stood as its phase began."""

    order: int  # with the seed, it chooses the shuffle
    index: int = 0  # rows that it had given
    cursor: Any = None


@dataclass(frozen=True)
class Bookmark:
    """Where a source stood as its last phase ended."""

    content: str
    order: int
    index: int
    cursor: Any
    seq_len: int
    settings: dict[str, Any]

    @property
    def form(self) -> RowForm:
        return RowForm(self.seq_len, self.settings["packing"])


@dataclass(frozen=True)
class History:
    """The sources that a run has trained on. Through phases, each keeps the held-out part it began with."""

    contents: Collection[str] = ()
    splits: Sequence[dict[str, Any]] = ()

    @classmethod
    def of(cls, position: Position, new_phase: bool) -> "History":
        sources = [*position["sources"], *position.get("resting", [])]
        has_phases = new_phase or position.get("first_row")
        return cls({source["content"] for source in sources}, splits_of(position) if has_phases else ())

    def as_begun(self, name: str, config: DataConfig, content: Callable[[DataConfig], str]) -> DataConfig:
        """The config under which a source has a `content` that the run knows, or else `config`."""
        if not self.splits or content(config) in self.contents:
            return config
        for split in ({"eval_fraction": 0}, *self.splits):
            if config.streaming and split.get("eval_seed") is not None:
                continue
            if content(earlier := replace(config, **split)) in self.contents:
                log.info("%s keeps the held-out part that it began with, so as to keep its place", name)
                return earlier
        return config


def splits_of(position: Position) -> list[dict[str, Any]]:
    """The ways in which the phases so far were told to hold data out."""
    splits, keys = position.get("splits", []), position["sources"][0]["keys"]
    latest = {key: keys.get(key) for key in _SPLIT_KEYS}
    if latest in splits:
        return splits
    return [*splits, latest]


def rules_of(position: Position) -> Literal[1, 2]:
    return position.get("rules", 1)


def starts_of(position: Position) -> list[Start]:
    sources = enumerate(position["sources"])
    return [Start(**source.get("first", {"order": number})) for number, source in sources]


def bookmarks_of(position: Position, consumed: int) -> list[Bookmark]:
    """Of every source that the run has had, those of the last phase first."""
    counts = Mixture(position["weights"]).counts(consumed - position.get("first_row", 0))
    active = []
    for source, start, count in zip(position["sources"], starts_of(position), counts, strict=True):
        settings = position["settings"] | {"packing": source.get("packing", position["settings"]["packing"])}
        place = start.order, start.index + count, source["cursor"]
        active.append(Bookmark(source["content"], *place, position["seq_len"], settings))
    return [*active, *(Bookmark(**stored) for stored in position.get("resting", []))]


def reading_keys(config: DataConfig) -> dict[str, Any]:
    """Kept for the wording of a refusal, and never a reason for one."""
    return {key: getattr(config, key) for key in ("path", *_READING_KEYS)}


def check_same_tokens(stored: Position, now: Position) -> None:
    """Refuse what no phase may change."""
    if stored.get("version") not in range(1, POSITION_VERSION + 1):
        raise _refusal(_was("The format of the data position", stored.get("version"), POSITION_VERSION))
    if rules_of(stored) != rules_of(now):
        raise _refusal(_was("data.rules", rules_of(stored), rules_of(now)))
    old, new = stored["tokenizer"], now["tokenizer"]
    if old and new and old["identity"] != new["identity"]:
        raise _refusal(_was("data.tokenizer", *(_with_hash(t["name"], t["identity"]) for t in (old, new))))


def first_change(stored: Position, now: Position, key: str) -> str | None:
    """What would give other batches, if anything. `key` names the sources in the config."""
    if stored.get("seq_len", now["seq_len"]) != now["seq_len"]:
        return _was("train.seq_len", stored["seq_len"], now["seq_len"])
    for name, value in now["settings"].items():
        if stored["settings"].get(name) != value:
            return _was(f"data.{name}", stored["settings"].get(name), value)
    for old, new in zip(stored["sources"], now["sources"], strict=True):
        if old["content"] != new["content"]:
            return _other_content(old, new, key)
    return None


def needs_a_phase(change: str) -> UsageError:
    return _refusal(change, f"go on in a new phase with train.new_phase=true, or {_NEW_RUN}")


def check_same_order(bookmark: Bookmark, settings: dict[str, Any]) -> None:
    for name in ("shuffle", "stream_lanes", "stream_block"):
        if (old := bookmark.settings.get(name)) != (new := settings.get(name)) and None not in (old, new):
            raise UsageError(
                f"{_was(f'data.{name}', old, new)}, so a source that stays cannot keep its place. "
                f"Restore it, or {_NEW_RUN}."
            )


def warn_of_lost_place(stored: Position, source: dict[str, Any], key: str, seq_len: int) -> None:
    """Of a `source` that is new by its content, and not by its path."""
    path = source["keys"]["path"]
    old = next((old for old in stored["sources"] if old["keys"]["path"] == path), None)
    if old is None:
        return
    cause, overlong = _other_content(old, source, key), source["keys"]["overlong"]
    if overlong != "split" and stored["seq_len"] != seq_len:
        lengths = _was("train.seq_len", stored["seq_len"], seq_len)
        cause = f"{lengths}, which can change the tokens under data.overlong={overlong}. {cause}"
    log.warning(
        "%s, so %s starts from its beginning, and rows may come a second time.", cause, path or "the source"
    )


def _other_content(old: dict[str, Any], new: dict[str, Any], key: str) -> str:
    was, now = old["keys"], new["keys"]
    changed = [name for name in _READING_KEYS if was.get(name, now[name]) != now[name]]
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


def _refusal(change: str, cure: str = f"or {_NEW_RUN}") -> UsageError:
    return UsageError(f"{change}, so the run cannot go on with the same batches. Restore it, {cure}.")
