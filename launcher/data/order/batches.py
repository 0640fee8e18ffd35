"""The global batch of each step, and the position from which a run goes on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Protocol

from launcher.common.errors import LauncherError
from launcher.common.messages import counted
from launcher.config.schema import Config
from launcher.data.order import position as stored
from launcher.data.order.packing import Packed, Packer, SequenceFormat, Taken, assemble, rows_in, turn_after
from launcher.data.order.position import Bookmark, Position, Start
from launcher.data.order.shuffle import Mixture, shuffled
from launcher.data.sequences import Sequences
from launcher.data.tokenize.documents import total_length
from launcher.data.tokenize.source_map import Trace
from launcher.data.tokenize.tokenizer import Tokenizer, tokenizer_name
from launcher.storage.upgrade import POSITION_VERSION, TOKENISATION_VERSION, rename_sources

log = logging.getLogger(__name__)

_REMEMBERED = 256  # steps: far more than a loader runs ahead
_CORRECTED = (
    "The data give other tokens than they did in the release that began this run: either the way they are "
    "read has been corrected (see CHANGELOG.md), or they were edited. After step %d the run continues with "
    "today's tokens, as a new phase."
)


class SequenceSampler(Protocol):
    """The endless sequence of rows that one source gives."""

    content: str  # a hash of what it is trained on
    form: SequenceFormat

    def locate(self, index: int) -> tuple[Packed, int]: ...

    def cursor(self) -> Any:
        """JSON from which `restore` can go on after the last row located."""

    def restore(self, cursor: Any, key: str | None) -> None:
        """With no cursor, from the beginning. `key` chooses the shuffle, and None is no shuffle."""

    def reform(self, before: SequenceFormat, index: int) -> None:
        """After `restore`: the rows before `index` had another form, and none of their tokens comes again."""

    def has_same_tokens(self) -> bool:
        """After `restore`: return False if the tokens at the cursor are not those that it was stored with."""

    def restart_window(self, index: int) -> None:
        """After `restore`: begin the examples at the cursor anew, as the row `index`."""

    def give_up(self) -> None:
        """Wait no longer for a server that is down. Any thread may call it."""

    def close(self) -> None: ...


class Batches:
    def __init__(
        self,
        config: Config,
        feeds: Sequence[SequenceSampler],
        tokenizer: Tokenizer | None,
        separation: dict[str, Any] | None,  # see overlap.py; it is stored with each position
        renamed: Mapping[str, str],  # today's name of each source that the stored position calls otherwise
    ) -> None:
        self._separation, self._renamed = separation, renamed
        self._config, self._feeds = config, feeds
        self._parts, self._weights = zip(*config.data.parts(), strict=True)
        self._mixture = Mixture(self._weights)
        self._tokenizer = tokenizer and {"name": tokenizer_name(config), "identity": tokenizer.identity}
        self._cursors: dict[int, list[Any]] = {}
        self._at = 0, 0  # a step, and the rows consumed by its end
        self._first_row = 0  # the rows consumed as the phase began
        self._starts = [Start(number) for number in range(len(feeds))]
        self._resting: list[Bookmark] = []  # sources of earlier phases, which may come back
        self._splits: list[dict[str, Any]] = []  # of earlier phases
        self._failure: LauncherError | None = None
        for feed, start in zip(feeds, self._starts, strict=True):
            feed.restore(None, self._key(start.order))
        self._remember(0)

    def batch(self, step: int, rows: range) -> Sequences:
        if self._failure:  # the loader runs ahead, and the feeds stand in the middle of the step that failed
            raise self._failure
        try:
            return assemble(self.locate(step, rows), self._config.train.seq_len)
        except LauncherError as error:
            self._failure = error
            raise

    def locate(self, step: int, rows: range) -> list[tuple[Packed, int]]:
        train, (start, consumed) = self._config.train, self._at
        first, places = consumed + train.rows_between(start, step - 1) - self._first_row, {}
        # Every rank follows a stream past every row.
        for row in range(train.batch_at(step)) if self._config.data.streaming else rows:
            source, index = self._mixture.deal(first + row)
            places[row] = self._feeds[source].locate(self._starts[source].index + index)
        self._remember(step)
        return [places[row] for row in rows]

    def position(self, step: int) -> Position:
        if self._config.data.streaming:
            return self._position(self._cursors[step])
        return self._position([feed.cursor() for feed in self._feeds])

    def seek(self, step: int, position: Position, consumed: int | None = None) -> bool:
        now = self._position([None] * len(self._feeds))
        if consumed is None:
            consumed = self._config.train.rows_between(0, step)
        position = rename_sources(position, self._renamed)
        stored.check_same_tokens(position, now)
        change = stored.first_change(position, now, self._sources_key)
        is_outdated = stored.is_outdated(position)
        if change is None:
            self._go_on(position)
        is_same = change is None and (not is_outdated or all(feed.has_same_tokens() for feed in self._feeds))
        if not is_same:
            if is_outdated and stored.has_same_inputs(position, now):
                log.warning(_CORRECTED, step)
            elif not self._config.train.new_phase:
                raise stored.needs_a_phase(change or "A stream's tokens have changed")
            self._begin_phase(position, now, consumed)
        self._at = step, consumed
        self._remember(step)
        return not is_same

    def give_up(self) -> None:
        for feed in self._feeds:
            feed.give_up()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _go_on(self, position: Position) -> None:
        self._first_row, self._starts = position["first_row"], stored.starts_of(position)
        self._resting = [Bookmark(**bookmark) for bookmark in position["resting"]]
        self._splits = position["splits"]
        for feed, start, source in zip(self._feeds, self._starts, position["sources"], strict=True):
            feed.restore(source["cursor"], self._key(start.order))

    def _begin_phase(self, position: Position, now: Position, consumed: int) -> None:
        """A source is known by its content, and goes on from its bookmark if it has one."""
        self._first_row, self._starts, self._splits = consumed, [], stored.splits_of(position)
        self._resting = stored.bookmarks_of(position, consumed)
        unused_order = len(self._resting)
        for feed, source in zip(self._feeds, now["sources"], strict=True):
            name = source["keys"]["path"] or source["keys"]["source"]
            if bookmark := next((mark for mark in self._resting if mark.content == feed.content), None):
                stored.check_same_order(bookmark, now["settings"])
                log.info("%s goes on after its %s", name, counted(bookmark.index, "row"))
                self._resting.remove(bookmark)
                start = Start(bookmark.order, bookmark.index)
                feed.restore(bookmark.cursor, self._key(start.order))
                if stored.is_outdated(position) and not feed.has_same_tokens():
                    feed.restart_window(bookmark.index)
                elif bookmark.form != feed.form:
                    feed.reform(bookmark.form, bookmark.index)
            else:
                stored.warn_of_lost_place(position, source, self._sources_key, now["seq_len"])
                start, unused_order = Start(unused_order), unused_order + 1
                feed.restore(None, self._key(start.order))
            self._starts.append(replace(start, cursor=feed.cursor()))

    def _position(self, cursors: list[Any]) -> Position:
        data = self._config.data
        packings = {feed.form.packing for feed in self._feeds}
        ordering = ["shuffle", "streaming"]
        if data.streaming:
            ordering += ["stream_lanes", "stream_block"]
        sources = zip(self._feeds, cursors, self._parts, self._starts, strict=True)
        return {
            "version": POSITION_VERSION,
            "tokenisation": TOKENISATION_VERSION,
            "tokenizer": self._tokenizer,
            "settings": {"packing": packings.pop() if len(packings) == 1 else "auto"}
            | {key: getattr(data, key) for key in ordering}
            | {"mix weights": self._mixture.fractions},
            "seq_len": self._config.train.seq_len,
            "weights": list(self._weights),
            "first_row": self._first_row,
            "sources": [
                {
                    "content": feed.content,
                    "cursor": cursor,
                    "keys": stored.reading_keys(part),
                    "first": asdict(start),
                    "packing": feed.form.packing,
                }
                for feed, cursor, part, start in sources
            ],
            "resting": list(map(asdict, self._resting)),
            "splits": self._splits,
            "separation": self._separation,
        }

    @property
    def _sources_key(self) -> str:
        return "data.mix" if self._config.data.mix else "data.path"

    def _key(self, order: int) -> str | None:
        if self._config.data.shuffle:
            return f"{self._config.seed}/{order}"
        return None

    def _remember(self, step: int) -> None:
        self._cursors[step] = [feed.cursor() for feed in self._feeds]
        self._cursors.pop(step - _REMEMBERED, None)


class CachedSampler:
    """Every row once an epoch, in a new order each epoch."""

    def __init__(
        self,
        packer: Packer,
        form: SequenceFormat,
        content: str,
        open_trace: Callable[[], Trace],
        repack: bool,
    ) -> None:
        self.content = content
        self._packer, self.form, self._open_trace, self._repack = packer, form, open_trace, repack
        self._whole = replace(packer.pack(form), open_trace=open_trace)
        self.rows = len(self._whole)

    @property
    def is_pruned(self) -> bool:
        """Whether the rows leave out parts of split examples, because those have no label."""
        spans, part = self._whole.spans, self._packer.part
        tokens = len(self._packer.documents) if part is None else total_length(part)
        return spans is not None and total_length(spans[:, 1:]) < tokens

    def locate(self, index: int) -> tuple[Packed, int]:
        row, epoch = index - self._first_row - rows_in(self._taken), self._epoch
        if row < (size := len(self._first)):
            return self._first, shuffled(row, size, self._key, turn_after(epoch, self._taken))
        later, row = divmod(row - size, self.rows)
        return self._whole, shuffled(row, self.rows, self._key, epoch + 1 + later)

    def cursor(self) -> dict[str, Any] | None:
        """None until a phase changes the form of the rows, since the index then says all."""
        if not (self._epoch or self._taken):
            return None
        return {"first_row": self._first_row, "epoch": self._epoch, "taken": self._taken}

    def restore(self, cursor: dict[str, Any] | None, key: str | None) -> None:
        self._key = key
        self._begin(**cursor or {"first_row": 0, "epoch": 0, "taken": []})

    def reform(self, before: SequenceFormat, index: int) -> None:
        first_row, epoch, taken = self._first_row, self._epoch, self._taken
        rows = index - first_row - rows_in(taken)
        if rows >= (size := len(self._pack(before, taken, epoch))):
            later, rows = divmod(rows - size, len(self._packer.pack(before)))
            first_row, epoch, taken = index - rows, epoch + 1 + later, []
        if rows:
            taken = [*taken, [*before, rows]]
        if taken and not self._repack:
            first_row, epoch, taken = index, epoch + 1, []
        self._begin(first_row, epoch, taken)
        if taken and self.form.seq_len > before.seq_len:
            self._warn_of_short_pieces()

    def has_same_tokens(self) -> bool:
        return True  # `content` is a hash of them

    def restart_window(self, index: int) -> None:
        self._begin(index, self._epoch + 1, [])

    def give_up(self) -> None:
        """It waits for no server."""

    def close(self) -> None:
        """The files are unmapped with the arrays."""

    def _begin(self, first_row: int, epoch: int, taken: Taken) -> None:
        """`epoch` began at the index `first_row`, and earlier phases have `taken` some of it."""
        self._first_row, self._epoch, self._taken, self._first = first_row, epoch, taken, self._whole
        if taken:
            self._first = replace(self._pack(self.form, taken, epoch), open_trace=self._open_trace)

    def _pack(self, form: SequenceFormat, taken: Taken, epoch: int) -> Packed:
        if taken:
            return self._packer.pack(form, taken, self._key, epoch)
        return self._packer.pack(form)

    def _warn_of_short_pieces(self) -> None:
        spans, documents = self._first.spans, self._whole.documents
        assert spans is not None
        piece = (spans[:, 2].sum() - spans[:, 1].sum()) / max(len(spans), 1)
        if 0 < piece < min(self.form.seq_len, len(documents) / len(documents.starts)) / 2:
            log.warning(
                "The unseen rest of this epoch lies in pieces of %d tokens on average, so its %s teach "
                "little of a longer context. To begin the next epoch instead, add data.repack=false.",
                *(piece, counted(len(self._first), "row")),
            )
