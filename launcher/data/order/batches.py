"""Choosing the global batch of each step, and saving and restoring the data position."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from launcher.common.errors import LauncherError
from launcher.common.messages import counted
from launcher.config.schema import Config
from launcher.data.order import position as stored
from launcher.data.order.packing import (
    Packed,
    Packer,
    SequenceFormat,
    Taken,
    assemble,
    count_taken,
    turn_after,
)
from launcher.data.order.position import Bookmark, Position, Start
from launcher.data.order.shuffle import DataMix, shuffled
from launcher.data.order.stream import StreamSampler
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


class CachedSampler:
    """Serves every sequence of a cached source once an epoch, in a new order each epoch."""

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
        self.epoch_size = len(self._whole)

    @property
    def is_pruned(self) -> bool:
        """Whether the sequences leave out parts of split examples, because those have no label."""
        spans, part = self._whole.spans, self._packer.part
        tokens = len(self._packer.documents) if part is None else total_length(part)
        return spans is not None and total_length(spans[:, 1:]) < tokens

    def locate(self, index: int) -> tuple[Packed, int]:
        """Return the packing that holds the source's sequence `index`, and its number there."""
        sequence, epoch = index - self._first_row - count_taken(self._taken), self._epoch
        size = len(self._first)
        if sequence < size:
            return self._first, shuffled(sequence, size, self._key, turn_after(epoch, self._taken))
        later, sequence = divmod(sequence - size, self.epoch_size)
        return self._whole, shuffled(sequence, self.epoch_size, self._key, epoch + 1 + later)

    def cursor(self) -> dict[str, Any] | None:
        """Return the JSON that `restore` takes. It is None until a phase changes the format."""
        if not (self._epoch or self._taken):
            return None
        return {"first_row": self._first_row, "epoch": self._epoch, "taken": self._taken}

    def restore(self, cursor: dict[str, Any] | None, key: str | None) -> None:
        """Resume from a cursor, or from the beginning. `key` chooses the shuffle, and None turns it off."""
        self._key = key
        self._begin(**cursor or {"first_row": 0, "epoch": 0, "taken": []})

    def change_format(self, before: SequenceFormat, index: int) -> None:
        """Repack the rest of the epoch, since the sequences before `index` had the format `before`.

        None of their tokens comes again in this epoch. Call it after `restore`.
        """
        first_row, epoch, taken = self._first_row, self._epoch, self._taken
        sequences = index - first_row - count_taken(taken)
        size = len(self._pack(before, taken, epoch))
        if sequences >= size:
            later, sequences = divmod(sequences - size, len(self._packer.pack(before)))
            first_row, epoch, taken = index - sequences, epoch + 1 + later, []
        if sequences:
            taken = [*taken, [*before, sequences]]
        if taken and not self._repack:
            first_row, epoch, taken = index, epoch + 1, []
        self._begin(first_row, epoch, taken)
        if taken and self.form.seq_len > before.seq_len:
            self._warn_of_short_pieces()

    def _begin(self, first_row: int, epoch: int, taken: Taken) -> None:
        """Enter `epoch`, which began at the index `first_row`. Earlier phases have `taken` some of it."""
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
                piece,
                counted(len(self._first), "sequence"),
            )


# The endless series of sequences that one source gives. Its `content` is a hash of what it trains on.
SequenceSampler = CachedSampler | StreamSampler


class Batches:
    """The TrainData of a run, which draws each step's sequences from its sources' samplers."""

    def __init__(
        self,
        config: Config,
        samplers: Sequence[SequenceSampler],
        tokenizer: Tokenizer | None,
        separation: dict[str, Any] | None,  # see `Separation`; it is stored with each position
        renamed: Mapping[str, str],  # today's name of each source that the stored position calls otherwise
    ) -> None:
        self._separation, self._renamed = separation, renamed
        self._config, self._samplers = config, samplers
        self._streams = [sampler for sampler in samplers if isinstance(sampler, StreamSampler)]
        self._parts, self._weights = zip(*config.data.parts(), strict=True)
        self._mix = DataMix(self._weights)
        self._tokenizer = tokenizer and {"name": tokenizer_name(config), "identity": tokenizer.identity}
        self._cursors: dict[int, list[Any]] = {}
        self._at = 0, 0  # a step, and the sequences consumed by its end
        self._first_row = 0  # the sequences consumed as the phase began
        self._starts = [Start(number) for number in range(len(samplers))]
        self._resting: list[Bookmark] = []  # sources of earlier phases, which may come back
        self._splits: list[dict[str, Any]] = []  # of earlier phases
        self._failure: LauncherError | None = None
        for sampler, start in zip(samplers, self._starts, strict=True):
            sampler.restore(None, self._key(start.order))
        self._remember(0)

    def batch(self, step: int, sequences: range) -> Sequences:
        if self._failure:  # the loader runs ahead, and the samplers stand in the middle of the failed step
            raise self._failure
        try:
            return assemble(self.locate(step, sequences), self._config.train.seq_len)
        except LauncherError as error:
            self._failure = error
            raise

    def locate(self, step: int, sequences: range) -> list[tuple[Packed, int]]:
        """Return where the given sequences of a step lie, each as a packing and its number there."""
        train, (start, consumed) = self._config.train, self._at
        first = consumed + train.rows_between(start, step - 1) - self._first_row
        places = {}
        # Every rank follows a stream past every sequence.
        for sequence in range(train.batch_at(step)) if self._config.data.streaming else sequences:
            source, index = self._mix.deal(first + sequence)
            places[sequence] = self._samplers[source].locate(self._starts[source].index + index)
        self._remember(step)
        return [places[sequence] for sequence in sequences]

    def position(self, step: int) -> Position:
        if self._config.data.streaming:
            return self._position(self._cursors[step])
        return self._position([sampler.cursor() for sampler in self._samplers])

    def seek(self, step: int, position: Position, consumed: int | None = None) -> bool:
        now = self._position([None] * len(self._samplers))
        if consumed is None:
            consumed = self._config.train.rows_between(0, step)
        position = rename_sources(position, self._renamed)
        stored.check_same_tokenizer(position, now)
        change = stored.first_change(position, now, self._sources_key)
        is_outdated = stored.is_outdated(position)
        is_same = change is None
        if is_same:
            self._resume(position)
            if is_outdated:  # a cached source's content is a hash of its tokens, and a stream's is not
                is_same = all(stream.has_same_tokens() for stream in self._streams)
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
        for stream in self._streams:
            stream.give_up()

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _resume(self, position: Position) -> None:
        self._first_row, self._starts = position["first_row"], stored.starts_of(position)
        self._resting = [Bookmark(**bookmark) for bookmark in position["resting"]]
        self._splits = position["splits"]
        for sampler, start, source in zip(self._samplers, self._starts, position["sources"], strict=True):
            sampler.restore(source["cursor"], self._key(start.order))

    def _begin_phase(self, position: Position, now: Position, consumed: int) -> None:
        """Begin a new phase, in which each source that the run has had resumes from its bookmark."""
        self._first_row, self._starts, self._splits = consumed, [], stored.splits_of(position)
        self._resting = stored.bookmarks_of(position, consumed)
        unused_order, is_outdated = len(self._resting), stored.is_outdated(position)
        for sampler, source in zip(self._samplers, now["sources"], strict=True):
            name = source["keys"]["path"] or source["keys"]["source"]
            bookmark = next((mark for mark in self._resting if mark.content == sampler.content), None)
            if bookmark:
                stored.check_same_order(bookmark, now["settings"])
                log.info("%s resumes after %s", name, counted(bookmark.index, "sequence"))
                self._resting.remove(bookmark)
                start = Start(bookmark.order, bookmark.index)
                sampler.restore(bookmark.cursor, self._key(start.order))
                if is_outdated and isinstance(sampler, StreamSampler) and not sampler.has_same_tokens():
                    sampler.restart_window(bookmark.index)
                elif bookmark.form != sampler.form:
                    sampler.change_format(bookmark.form, bookmark.index)
            else:
                stored.warn_of_lost_place(position, source, self._sources_key, now["seq_len"])
                start, unused_order = Start(unused_order), unused_order + 1
                sampler.restore(None, self._key(start.order))
            self._starts.append(replace(start, cursor=sampler.cursor()))

    def _position(self, cursors: list[Any]) -> Position:
        data = self._config.data
        packings = {sampler.form.packing for sampler in self._samplers}
        ordering = ["shuffle", "streaming"]
        if data.streaming:
            ordering += ["stream_lanes", "stream_block"]
        sources = zip(self._samplers, cursors, self._parts, self._starts, strict=True)
        return {
            "version": POSITION_VERSION,
            "tokenisation": TOKENISATION_VERSION,
            "tokenizer": self._tokenizer,
            "settings": {"packing": packings.pop() if len(packings) == 1 else "auto"}
            | {key: getattr(data, key) for key in ordering}
            | {"mix weights": self._mix.fractions},
            "seq_len": self._config.train.seq_len,
            "weights": list(self._weights),
            "first_row": self._first_row,
            "sources": [
                {
                    "content": sampler.content,
                    "cursor": cursor,
                    "keys": stored.reading_keys(part),
                    "first": asdict(start),
                    "packing": sampler.form.packing,
                }
                for sampler, cursor, part, start in sources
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
        self._cursors[step] = [sampler.cursor() for sampler in self._samplers]
        self._cursors.pop(step - _REMEMBERED, None)
