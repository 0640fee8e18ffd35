"""A source that is tokenised as it is read, in an order that does not depend on the ranks.

An epoch deals the shards, shuffled, to a fixed number of lanes. A window is the next block of each lane,
packed into rows and shuffled. The ranks share out the lanes and exchange the tokens. A window is a function
of its cursor, so a resume on any number of ranks rebuilds one window and goes on.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice
from typing import Any

import xxhash

from launcher.config.data import DataConfig
from launcher.data.cache import digest
from launcher.data.encode.documents import Documents
from launcher.data.encode.encoder import Encoder, take
from launcher.data.encode.tally import Tally
from launcher.data.order.packing import Packed, pack
from launcher.data.order.places import BlockTrace, Mark, encode_marked
from launcher.data.order.shuffle import shuffled
from launcher.data.read.records import Record, size_of
from launcher.data.read.sources import Source
from launcher.errors import UsageError

log = logging.getLogger(__name__)

Place = tuple[int, int]  # a shard, and how many of its records come before


@dataclass(frozen=True)
class ReaderGroup:
    """The ranks that read together."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # collective


@dataclass(frozen=True)
class Cursor:
    """Where a window begins."""

    first_row: int = 0  # rows that earlier windows gave
    epoch: int = 0
    dealt: int = 0  # shards of this epoch given to a lane so far
    lanes: list[Place | None] = field(default_factory=list)


@dataclass(frozen=True)
class ShuffleBlock:
    documents: Documents
    marks: list[Mark]
    tally: Tally
    next: Place | None  # None: the shard is finished


def hold_out(source: Source, config: DataConfig) -> tuple[list[Record], Place]:
    """The leading records, which are held out, and the place where training begins."""
    if not config.eval_fraction:
        return [], (0, 0)
    seen: list[tuple[Place, Record]] = []
    size, total = 0, None
    records = (((s, n), record) for s in range(source.shards) for n, record in enumerate(source.read(s)))
    for place, record in records:
        seen.append((place, record))
        if (size := size + size_of(record.value)) > config.eval_max_tokens:
            total = max(size, source.size or size / config.eval_fraction)
            break
    budget = min(config.eval_fraction * (total or size), config.eval_max_tokens)
    for count, (place, record) in enumerate(seen):
        budget -= size_of(record.value)
        if budget < 0 and (count or record.closes):  # a long text can spare its first part
            return [record for _, record in seen[:count]], place
    return [], (0, 0)


class StreamedFeed:
    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        config: DataConfig,
        readers: ReaderGroup,
        start: Place,  # the records before it are held out
        key: str | None,  # chooses the shuffle; None: no shuffle
        seq_len: int,
        vocab_size: int | None,
    ) -> None:
        self.content = digest(source.identity, source.shards, encoder.identity, config.text_unit, start)[:16]
        self._source, self._encoder, self._config, self._readers = source, encoder, config, readers
        self._start, self._key, self._seq_len, self._vocab_size = start, key, seq_len, vocab_size
        self._shards = source.shards - start[0]
        self._reader = ThreadPoolExecutor(1, "stream")
        self._open: dict[Place, tuple[list[Record], Iterator[Record]]] = {}  # the reader thread's alone
        self._tally = Tally()
        self.restore(None)

    def locate(self, index: int) -> tuple[Packed, int]:
        """Collective: every rank locates every row, in order."""
        while self._window is None or index >= self._next.first_row:
            self._advance()
        first = self._cursor.first_row
        return self._window, shuffled(index - first, len(self._window), self._key, f"window/{first}")

    def cursor(self) -> dict[str, Any]:
        lanes = [lane and list(lane) for lane in self._cursor.lanes]
        return {**vars(self._cursor), "lanes": lanes, "check": self._check}

    def restore(self, cursor: dict[str, Any] | None) -> None:
        self._check: str | None = None
        if cursor is None:
            self._cursor = self._deal(Cursor(lanes=[None] * self._config.stream_lanes))
        else:
            lanes = [lane and tuple(lane) for lane in cursor["lanes"]]
            self._cursor = Cursor(cursor["first_row"], cursor["epoch"], cursor["dealt"], lanes)
            self._check = cursor["check"]
        self._resumed = self._check is not None
        self._next = self._cursor
        self._window: Packed | None = None
        self._ahead: Future[dict[int, ShuffleBlock] | UsageError] | None = None

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._open.clear()
        self._report()

    def _advance(self) -> None:
        cursor = self._next
        blocks = self._exchange(self._ahead or self._reader.submit(self._read, cursor))
        for block in blocks.values():
            block.tally.check_vocabulary(self._vocab_size)
            self._tally.labelled += block.tally.labelled
            if cursor.epoch == 0:  # later epochs would count the same rows again
                self._tally.notes += block.tally.notes
        documents = Documents.join([block.documents for block in blocks.values()])

        check = xxhash.xxh3_64_hexdigest(documents.tokens.data)
        if self._window is None and self._check not in (None, check):
            raise UsageError(
                f"data.path: {self._source.name} has changed where the run stopped (its hash there was "
                f"{self._check} and is {check}). Restore it, or start a new run with train.init_from."
            )
        firsts = [0, *accumulate(len(block.documents) for block in blocks.values())]
        trace = BlockTrace(firsts[:-1], [block.marks for block in blocks.values()])
        self._window = replace(
            pack(documents, self._seq_len, self._config.packing, not self._config.first_rules),
            open_trace=lambda: trace,
        )
        self._cursor, self._check = cursor, check

        lanes = [place and blocks[lane].next for lane, place in enumerate(cursor.lanes)]
        self._next = self._deal(replace(cursor, first_row=cursor.first_row + len(self._window), lanes=lanes))
        self._ahead = self._reader.submit(self._read, self._next)
        if self._next.epoch > cursor.epoch:
            if not self._resumed:  # else the labels may all lie before the resume
                self._tally.check_labelled(self._source.name)
            self._report()

    def _exchange(self, mine: Future[dict[int, ShuffleBlock] | UsageError]) -> dict[int, ShuffleBlock]:
        """The block of each busy lane, in order. Collective."""
        blocks: dict[int, ShuffleBlock] = {}
        for share in self._readers.gather(mine.result()):
            if isinstance(share, UsageError):
                raise share
            blocks |= share
        return dict(sorted(blocks.items()))

    def _deal(self, cursor: Cursor) -> Cursor:
        """Give each idle lane the next shard. An epoch ends when every lane has run dry."""
        if cursor.dealt == self._shards and not any(cursor.lanes):
            cursor = replace(cursor, epoch=cursor.epoch + 1, dealt=0)
        lanes, dealt = list(cursor.lanes), cursor.dealt
        for lane, place in enumerate(lanes):
            if place is None and dealt < self._shards:
                shard = self._start[0] + shuffled(dealt, self._shards, self._key, cursor.epoch)
                lanes[lane] = max((shard, 0), self._start)  # the first shard may begin with held-out records
                dealt += 1
        return replace(cursor, dealt=dealt, lanes=lanes)

    def _read(self, cursor: Cursor) -> dict[int, ShuffleBlock] | UsageError:
        """This rank's blocks. An error is returned, so that the exchange takes it to every rank."""
        mine = range(self._readers.rank, len(cursor.lanes), self._readers.size)
        try:
            return {lane: self._read_block(place) for lane in mine if (place := cursor.lanes[lane])}
        except UsageError as error:
            return error

    def _read_block(self, place: Place) -> ShuffleBlock:
        shard, done = place
        if place in self._open:
            peeked, records = self._open.pop(place)
        else:
            peeked, records = [], islice(self._source.read(shard), done, None)
        batch, tally = take(chain(peeked, records), self._config.stream_block), Tally()
        after = None
        if peeked := list(islice(records, 1)):
            after = (shard, done + len(batch))
            self._open[after] = peeked, records
        documents, marks = encode_marked(self._encoder, batch, tally)
        # A block's neighbour in the window is another lane's, so a text cut by the block begins anew.
        return ShuffleBlock(documents.tail(0), marks, tally, after)

    def _report(self) -> None:
        if self._tally.notes:
            log.warning("%s, as far as it was read: %s", self._source.name, self._tally.summary())
            self._tally.notes.clear()
