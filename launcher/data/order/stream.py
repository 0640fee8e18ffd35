"""A source that is tokenised as it is read, in an order that does not depend on the ranks.

An epoch deals the shards, shuffled, to a fixed number of lanes. A window is the next block of each lane,
packed into sequences and shuffled. The ranks share out the lanes and exchange the tokens. A window is a
function of its cursor, so a resume on any number of ranks rebuilds one window and continues.
"""

import logging
import math
import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice
from typing import Any

import xxhash

from launcher.common import progress
from launcher.common.errors import LauncherError, UsageError
from launcher.config.data import DataConfig
from launcher.data.cache import digest
from launcher.data.order.packing import Packed, Packer, SequenceFormat, Taken, count_taken, turn_after
from launcher.data.order.shuffle import shuffled
from launcher.data.order.splitting import Examples, Excerpts, Place, StreamHead
from launcher.data.order.validation import OTHER_DATA
from launcher.data.read.hub import Hub
from launcher.data.read.records import Record
from launcher.data.read.sources import Source, ticking
from launcher.data.tokenize.documents import Documents, as_spans, complement, union
from launcher.data.tokenize.encoder import Encoder, EncodeStats, take
from launcher.data.tokenize.source_map import BlockTrace, Mark
from launcher.storage.retries import giving_up


class GroupLink:
    """Sends bytes between ranks, over a gloo group that only one thread uses."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(self, content: bytes, rank: int) -> None:
        import torch.distributed as dist

        dist.send_object_list([content], rank, self._group)

    def receive(self, rank: int) -> bytes:
        import torch.distributed as dist

        box: list[Any] = [None]
        dist.recv_object_list(box, rank, self._group)
        return box[0]


@dataclass(frozen=True)
class ReaderGroup:
    """The ranks that read a stream together.

    They form a binary tree, so that a rank has three peers at most, and receives a window once.
    """

    rank: int = 0
    size: int = 1
    per_node: int = 1
    link: GroupLink | None = None  # needed by more ranks than one

    def lanes(self, count: int, one_a_node: bool) -> list[int]:
        """Return the lanes that this rank reads.

        If ranks outnumber lanes, readers are spread over the nodes.
        """
        stride = self.per_node if one_a_node else 1
        readers = math.ceil(self.size / stride)
        stride *= max(readers // count, 1)
        return [lane for lane in range(count) if lane % readers * stride == self.rank]

    def merge(self, mine: dict[int, Any]) -> dict[int, Any]:
        """Return the union of all ranks' dictionaries. Collective."""
        if self.link is None:
            return mine
        parent = (self.rank - 1) // 2
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.size))
        for child in children:
            mine = mine | pickle.loads(self.link.receive(child))
        content = pickle.dumps(mine)
        if self.rank:
            self.link.send(content, parent)
            content = self.link.receive(parent)
        for child in children:
            self.link.send(content, child)
        return pickle.loads(content)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cursor:
    """A place in a stream: the shards that are open and how far each is read, at the start of a window."""

    first_row: int = 0  # sequences that earlier windows gave
    epoch: int = 0
    dealt: int = 0  # shards of this epoch given to a lane so far
    lanes: list[Place | None] = field(default_factory=list)
    offsets: list[tuple[int, int]] = field(default_factory=list)  # a lane, and the byte of its next record
    taken: Taken = ()  # of this window, by earlier phases


@dataclass(frozen=True)
class ShuffleBlock:
    """The next documents from one of the shards that a stream has open, and where that shard continues."""

    documents: Documents
    marks: list[Mark]
    stats: EncodeStats
    next: Place | None  # None: the shard is finished
    offset: int | None  # of the next record


Share = dict[int, ShuffleBlock | LauncherError]  # by lane


@dataclass(frozen=True)
class Stream:
    """A streamed source, with its encoder and its validation examples."""

    source: Source
    encoder: Encoder
    config: DataConfig
    head: StreamHead  # its validation examples

    @property
    def content(self) -> str:
        source, head = self.source, self.head
        reading = source.identity, source.shards, self.encoder.identity, self.config.text_unit
        return digest(*reading, head.start, *sorted(head.hashes))[:16]


class StreamSampler:
    """Serves the sequences of a stream, window by window. Its methods are those of CachedSampler."""

    def __init__(
        self,
        stream: Stream,
        readers: ReaderGroup,
        form: SequenceFormat,
        vocab_size: int | None,
        validation: Excerpts,  # examples that are left out wherever they occur
    ) -> None:
        source, config, start = stream.source, stream.config, stream.head.start
        self.content, self.form = stream.content, form
        self._source, self._encoder, self._config, self._readers = source, stream.encoder, config, readers
        self._head, self._start = stream.head, start
        self._vocab_size, self._validation = vocab_size, validation
        self._shards = source.shards - start[0]
        self._lanes = readers.lanes(config.stream_lanes, isinstance(source, Hub) and not source.is_local)
        self._giving_up = threading.Event()
        self._reader = ThreadPoolExecutor(1, "stream", giving_up.set, (self._giving_up,))
        self._open: dict[Place, tuple[list[Record], Iterator[Record]]] = {}  # the reader thread's alone
        self._stats = EncodeStats()
        self._next = Cursor()
        self._ahead: Future[Share] | None = None  # the blocks at `_next`

    def locate(self, index: int) -> tuple[Packed, int]:
        """Return the window that holds sequence `index`, and its number there.

        Collective: every rank locates every sequence, in order.
        """
        while self._window is None or index >= self._next.first_row:
            self._advance()
        first, taken = self._cursor.first_row, self._cursor.taken
        sequence, turn = index - first - count_taken(taken), turn_after(f"window/{first}", taken)
        return self._window, shuffled(sequence, len(self._window), self._key, turn)

    def cursor(self) -> dict[str, Any]:
        lanes = [lane and list(lane) for lane in self._cursor.lanes]
        offsets = list(map(list, self._cursor.offsets))
        cursor = {**vars(self._cursor), "lanes": lanes, "offsets": offsets, "check": self._check}
        for key in ("offsets", "taken"):
            if not cursor[key]:
                del cursor[key]
        if len(self._copies):
            cursor["copies"] = self._copies.tolist()
        return cursor

    def restore(self, cursor: dict[str, Any] | None, key: str | None) -> None:
        self._key = key
        self._check: str | None = None
        if cursor is None:
            self._cursor = self._deal(Cursor(lanes=[None] * self._config.stream_lanes))
        else:
            lanes = [lane and tuple(lane) for lane in cursor["lanes"]]
            offsets = list(map(tuple, cursor.get("offsets", [])))
            place = cursor["first_row"], cursor["epoch"], cursor["dealt"]
            self._cursor = Cursor(*place, lanes, offsets, cursor.get("taken", ()))
            self._check = cursor["check"]
        self._copies = as_spans((cursor or {}).get("copies", ()))  # of validation examples, in this window
        self._epoch_ended_at: int | None = None  # a sequence
        self._resumed = self._check is not None
        if self._cursor.lanes != self._next.lanes:
            self._ahead = None
        self._next = self._cursor
        self._window: Packed | None = None

    def change_format(self, before: SequenceFormat, index: int) -> None:
        taken = self._cursor.taken
        sequences = index - self._cursor.first_row - count_taken(taken)
        if sequences:
            self._next = self._cursor = replace(self._cursor, taken=[*taken, [*before, sequences]])

    def has_same_tokens(self) -> bool:
        """Return False if the restored window's tokens are not those it was saved with. Collective."""
        if self._check is None:
            return True
        blocks = self._next_blocks()
        return self._check == _hash_window(Documents.join([block.documents for block in blocks.values()]))

    def restart_window(self, index: int) -> None:
        """Serve the restored window again from its beginning, as the sequence `index` and on."""
        self._next = self._cursor = replace(self._cursor, first_row=index, taken=())
        self._check, self._copies, self._resumed = None, as_spans(), False

    def give_up(self) -> None:
        self._giving_up.set()

    def close(self) -> None:
        self.give_up()
        self._reader.shutdown(cancel_futures=True)
        self._open.clear()
        self._report()

    def _advance(self) -> None:
        """Build the next window, and start reading the one after it."""
        cursor = self._next
        blocks = self._next_blocks()
        for block in blocks.values():
            block.stats.check_vocabulary(self._vocab_size)
            self._stats.labelled += block.stats.labelled
            if cursor.epoch == 0:  # later epochs would count the same sequences again
                self._stats.notes += block.stats.notes
        documents = Documents.join([block.documents for block in blocks.values()])

        check = _hash_window(documents)
        if self._window is None and self._check not in (None, check):
            raise UsageError(
                f"data.path: {self._source.name} has changed where the run stopped (its hash there was "
                f"{self._check} and is {check}). Restore it, or start a new run with train.init_from."
            )
        firsts = [0, *accumulate(len(block.documents) for block in blocks.values())]
        trace = BlockTrace(firsts[:-1], [block.marks for block in blocks.values()])
        if (
            self._window is not None or not self._resumed
        ):  # a resumed window must have the sequences that it had
            self._copies = union(Examples(documents).find(self._validation)[0])
        part = complement(self._copies, len(documents)) if len(self._copies) else None
        packer = Packer(documents, part=part)
        self._window = packer.pack(self.form, cursor.taken, self._key, f"window/{cursor.first_row}")
        if self._readers.size == 1:
            self._window = replace(self._window, open_trace=lambda: trace)
        self._cursor, self._check = cursor, check

        lanes = [place and blocks[lane].next for lane, place in enumerate(cursor.lanes)]
        offsets = [(lane, block.offset) for lane, block in blocks.items() if block.offset]
        first_row = cursor.first_row + count_taken(cursor.taken) + len(self._window)
        self._next = self._deal(replace(cursor, first_row=first_row, lanes=lanes, offsets=offsets, taken=()))
        self._ahead = self._reader.submit(self._read, self._next)
        if self._next.epoch > cursor.epoch:
            if not self._resumed:  # else the labels may all lie before the resume
                self._stats.check_labelled(self._source.name)
            if first_row == self._epoch_ended_at:
                raise UsageError(
                    f"Every example of {self._source.name} is a validation example. {OTHER_DATA}"
                )
            self._epoch_ended_at = first_row
            self._report()

    def _next_blocks(self) -> dict[int, ShuffleBlock]:
        """Return the next window's block of each busy lane, in order. Collective."""
        self._ahead = self._ahead or self._reader.submit(self._read, self._next)
        blocks = {}
        for lane, block in sorted(self._readers.merge(self._ahead.result()).items()):
            if isinstance(block, LauncherError):
                raise block
            blocks[lane] = block
        progress.tick()
        return blocks

    def _deal(self, cursor: Cursor) -> Cursor:
        """Give each idle lane the next shard. An epoch ends when every lane has run dry."""
        if cursor.dealt == self._shards and not any(cursor.lanes):
            cursor = replace(cursor, epoch=cursor.epoch + 1, dealt=0)
        lanes, dealt = list(cursor.lanes), cursor.dealt
        for lane, place in enumerate(lanes):
            if place is None and dealt < self._shards:
                shard = self._start[0] + shuffled(dealt, self._shards, self._key, cursor.epoch)
                lanes[lane] = max(
                    (shard, 0), self._start
                )  # the first shard may begin with validation records
                dealt += 1
        return replace(cursor, dealt=dealt, lanes=lanes)

    def _read(self, cursor: Cursor) -> Share:
        """Read this rank's blocks. An error is returned, so that the exchange takes it to every rank."""
        share: Share = {}
        for lane in self._lanes:
            place = cursor.lanes[lane]
            if place:
                try:
                    share[lane] = self._read_block(place, dict(cursor.offsets).get(lane))
                except LauncherError as error:
                    return {lane: error}
        return share

    def _read_block(self, place: Place, offset: int | None) -> ShuffleBlock:
        shard, done = place
        if place in self._open:
            peeked, records = self._open.pop(place)
        elif isinstance(self._source, Hub):
            peeked, records = [], ticking(self._source.read(shard, done, offset))
        else:
            peeked, records = [], islice(ticking(self._source.read(shard)), done, None)
        batch = take(chain(peeked, records), self._config.stream_block)
        after = offset = None
        peeked = list(islice(records, 1))
        if peeked:
            after, offset = (shard, done + len(batch)), peeked[0].offset
            self._open[after] = peeked, records
        documents, marks, stats = self._encoder.encode(self._head.remove_from(batch))
        if self._readers.size > 1:  # only a preview reads them, and that is one process
            marks = []
        # A block's neighbour in the window is another lane's, so a text cut by the block begins anew.
        return ShuffleBlock(documents.tail(0), marks, stats, after, offset)

    def _report(self) -> None:
        if self._stats.notes:
            self._stats.report(f"{self._source.name}, as far as it was read")
            self._stats.notes.clear()


def _hash_window(documents: Documents) -> str:
    return xxhash.xxh3_64_hexdigest(documents.tokens.data)
