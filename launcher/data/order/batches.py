"""The global batch of each step, and the position from which a run goes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.encode.tokenizer import Tokenizer, tokenizer_name
from launcher.data.order.packing import Packed, assemble
from launcher.data.order.shuffle import Mixture
from launcher.data.rows import Rows
from launcher.errors import LauncherError, UsageError

POSITION_VERSION = 2  # version 1 has no "rules", and followed the first
NEWEST_RULES = 2

_REMEMBERED = 256  # steps: far more than a loader runs ahead
# These act through the tokens, so a change is refused only when the tokens differ, and then it is the cause.
_READING_KEYS = (
    *("source", "subset", "split", "revision", "field", "prompt_field", "completion_field", "text_unit"),
    *("encoding", "skip_bad_rows", "chat", "overlong", "eval_path", "eval_split", "eval_fraction"),
    *("eval_max_tokens", "quoting", "token_dtype", "eos_id", "template_args"),
)


class Feed(Protocol):
    """The endless sequence of rows that one source gives."""

    content: str  # a hash of what it is trained on

    def locate(self, index: int) -> tuple[Packed, int]: ...

    def cursor(self) -> Any:
        """JSON from which `restore` can go on after the last row located."""

    def restore(self, cursor: Any) -> None: ...

    def give_up(self) -> None:
        """Wait no longer for a server that is down. Any thread may call it."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class HeldOut:
    parts: Sequence[Packed]
    seq_len: int

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def take(self, rows: Sequence[int]) -> Rows:
        return assemble([self._locate(row) for row in rows], self.seq_len)

    def _locate(self, row: int) -> tuple[Packed, int]:
        for part in self.parts:
            if row < len(part):
                return part, row
            row -= len(part)
        raise IndexError("there are not that many held-out rows")


class Batches:
    def __init__(self, config: Config, feeds: Sequence[Feed], tokenizer: Tokenizer | None) -> None:
        self._config, self._feeds = config, feeds
        self._rules = config.data.rules or NEWEST_RULES
        self._parts = [part for part, _ in config.data.parts()]
        self._mixture = Mixture([weight for _, weight in config.data.parts()])
        self._tokenizer = tokenizer and {"name": tokenizer_name(config), "identity": tokenizer.identity}
        self._cursors: dict[int, list[Any]] = {}
        self._start = 0, 0  # a step, and the rows consumed by its end
        self._failure: LauncherError | None = None
        self._remember(0)

    def batch(self, step: int, rows: range) -> Rows:
        if self._failure:  # the loader runs ahead, and the feeds stand in the middle of the step that failed
            raise self._failure
        try:
            return assemble(self.locate(step, rows), self._config.train.seq_len)
        except LauncherError as error:
            self._failure = error
            raise

    def locate(self, step: int, rows: range) -> list[tuple[Packed, int]]:
        size, streaming = self._config.train.global_batch, self._config.data.streaming
        start, consumed = self._start
        first, places = consumed + (step - start - 1) * size, {}
        for row in range(size) if streaming else rows:  # every rank follows a stream past every row
            source, index = self._mixture.deal(first + row)
            places[row] = self._feeds[source].locate(index)
        self._remember(step)
        return [places[row] for row in rows]

    def position(self, step: int) -> dict[str, Any]:
        cursors = self._cursors[step] if self._config.data.streaming else [None] * len(self._feeds)
        return {
            "version": POSITION_VERSION,
            "rules": self._rules,
            "tokenizer": self._tokenizer,
            "settings": self._settings(),
            "sources": [
                {"content": feed.content, "cursor": cursor, "keys": _reading_keys(part)}
                for feed, cursor, part in zip(self._feeds, cursors, self._parts, strict=True)
            ],
        }

    def seek(self, step: int, position: dict[str, Any], consumed: int | None = None) -> None:
        if position.get("version") not in (1, POSITION_VERSION):
            raise _refusal("The format of the data position", position.get("version"), POSITION_VERSION)
        if rules_of(position) != self._rules:
            raise _refusal("data.rules", rules_of(position), self._rules)
        old, new = position["tokenizer"], self._tokenizer
        if old and new and old["identity"] != new["identity"]:
            raise _refusal("data.tokenizer", *(_with_hash(t["name"], t["identity"]) for t in (old, new)))
        for key, value in self._settings().items():
            if position["settings"].get(key) != value:
                raise _refusal(f"data.{key}", position["settings"].get(key), value)
        for saved, feed, part in zip(position["sources"], self._feeds, self._parts, strict=True):
            if saved["content"] != feed.content:
                was, now = saved["keys"], _reading_keys(part)
                changed = [key for key in _READING_KEYS if was.get(key, now[key]) != now[key]]
                if changed and was["path"] == now["path"]:
                    raise _refusal(f"data.{changed[0]}", was[changed[0]], now[changed[0]])
                raise _refusal(
                    f"The content of data.{'mix' if self._config.data.mix else 'path'}",
                    _with_hash(was["path"] or was["source"], saved["content"]),
                    _with_hash(now["path"] or now["source"], feed.content),
                )
            feed.restore(saved["cursor"])
        if consumed is not None:
            self._start = step, consumed
        self._remember(step)

    def give_up(self) -> None:
        for feed in self._feeds:
            feed.give_up()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _settings(self) -> dict[str, Any]:
        """What decides the order of given tokens."""
        data = self._config.data
        keys = ["packing", "shuffle", "streaming"]
        if data.streaming:
            keys += ["stream_lanes", "stream_block"]
        return {key: getattr(data, key) for key in keys} | {"mix weights": self._mixture.fractions}

    def _remember(self, step: int) -> None:
        self._cursors[step] = [feed.cursor() for feed in self._feeds]
        self._cursors.pop(step - _REMEMBERED, None)


def rules_of(position: dict[str, Any]) -> Literal[1, 2]:
    return position.get("rules", 1)


def _reading_keys(config: DataConfig) -> dict[str, Any]:
    """Kept for the wording of a refusal, and never a reason for one."""
    return {key: getattr(config, key) for key in ("path", *_READING_KEYS)}


def _with_hash(name: str, identity: str) -> str:
    return name if name == identity else f"{name} (hash {identity})"


def _refusal(what: str, old: object, new: object) -> UsageError:
    return UsageError(
        f"{what} was {old} and is now {new}, so the run cannot go on with the same batches. "
        "Restore it, or start a new run from these weights with train.init_from."
    )
