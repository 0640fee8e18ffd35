"""A source that is tokenised once into the cache, and then read at random."""

import json
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache as memoised
from pathlib import Path
from typing import Any

from tqdm import tqdm

from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.encode.documents import Documents, read_documents, write_documents
from launcher.data.encode.encoder import Encoder, take
from launcher.data.encode.tally import Tally
from launcher.data.order.packing import Packed
from launcher.data.order.places import (
    MARKS_FILE,
    PLACES_VERSION,
    MarkWriter,
    Trace,
    encode_marked,
    read_trace,
)
from launcher.data.order.shuffle import shuffled
from launcher.data.read.sources import Source, origin_names, read_all

log = logging.getLogger(__name__)

_BATCH = 1 << 21  # characters tokenised at a time
_LOG_EVERY = 15  # seconds
_SHORTEST_CUT = 16  # tokens; a held-out part below this would measure nothing


@dataclass(frozen=True)
class Tokenised:
    documents: Documents
    content: str  # a hash of the tokens, labels and document bounds
    tally: Tally
    open_trace: Callable[[], Trace]


def tokenise(source: Source, encoder: Encoder, config: DataConfig, cache: Cache) -> Tokenised:
    def build(folder: Path) -> None:
        tally = Tally()
        content = write_documents(folder, _batches(source, encoder, tally, folder), encoder.dtype)
        tally.check_labelled(source.name)
        (folder / "facts.json").write_text(json.dumps({"content": content, **vars(tally)}))

    reading = [config.text_unit, config.encoding, config.skip_bad_rows, config.max_record_mb]
    key = [source.identity, reading, encoder.identity]
    folder = cache.folder("tokens", key, build)
    facts = json.loads((folder / "facts.json").read_text())
    content = facts.pop("content")
    tally = Tally(Counter(facts.pop("notes")), **facts)
    if tally.notes:
        log.warning("%s: %s", source.name, tally.summary())

    @memoised
    def open_trace() -> Trace:
        marked = folder
        if not (folder / MARKS_FILE).exists():  # an entry of an earlier version, which is left as it is
            log.warning("The cached tokens of %s lack their lines, so it is read once more", source.name)
            marked = cache.folder("places", [PLACES_VERSION, key], mark)
        return read_trace(marked, origin_names(source))

    def mark(draft: Path) -> None:
        deque(_batches(source, encoder, Tally(), draft), maxlen=0)

    return Tokenised(read_documents(folder, encoder.dtype), content, tally, open_trace)


def _batches(source: Source, encoder: Encoder, tally: Tally, folder: Path) -> Iterator[Documents]:
    """Writes their marks into `folder`. Shows a counter on a terminal, and logs a line now and then."""
    log.info("Tokenising %s", source.name)
    records, tokens, logged = read_all(source), 0, time.monotonic()
    with (
        tqdm(unit=" tokens", unit_scale=True, delay=1, leave=False, disable=None) as bar,
        (folder / MARKS_FILE).open("wb") as file,
    ):
        writer = MarkWriter(file, origin_names(source))
        while batch := take(records, _BATCH):
            documents, marks = encode_marked(encoder, batch, tally)
            writer.write(marks, tokens)
            yield documents
            tokens += len(documents)
            bar.update(len(documents))
            if time.monotonic() - logged > _LOG_EVERY:
                bar.clear()
                log.info("Tokenised %s tokens, up to %s", f"{tokens:,}", batch[-1].place)
                logged = time.monotonic()
        writer.finish(folder)


def held_out_start(documents: Documents, config: DataConfig) -> int:
    """Where the held-out tail begins: with a document, unless it must be cut from one long text."""
    wanted = min(int(len(documents) * config.eval_fraction), config.eval_max_tokens)
    cut = len(documents) - wanted
    later = documents.starts[documents.starts.searchsorted(cut) :]
    whole = int(next(iter(later), len(documents)))
    is_text = documents.labels is None
    if is_text and wanted >= _SHORTEST_CUT and len(documents) - whole < wanted / 2:
        return cut
    return whole


class CachedFeed:
    """Every row once an epoch, in a new order each epoch."""

    def __init__(self, packed: Packed, content: str, key: str | None) -> None:
        self.content = content
        self._packed, self._rows, self._key = packed, len(packed), key

    def locate(self, index: int) -> tuple[Packed, int]:
        epoch, row = divmod(index, self._rows)
        return self._packed, shuffled(row, self._rows, self._key, epoch)

    def cursor(self) -> None:
        """The index is all there is to know."""

    def restore(self, cursor: Any) -> None:
        """As `cursor`."""

    def close(self) -> None:
        """The files are unmapped with the arrays."""
