"""Writing a source's tokens into a folder, so that the work goes on where a kill has stopped it."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash
from tqdm import tqdm

from launcher.common import progress
from launcher.data.cache import digest
from launcher.data.cache.sums import blocks_of
from launcher.data.encode.documents import array_files, content_hash, stored_arrays
from launcher.data.encode.encoder import Encoder, take
from launcher.data.encode.tally import Tally
from launcher.data.order.places import MARKS_FILE, MarkWriter
from launcher.data.order.workers import Encoded, encode_all
from launcher.data.read.records import Record
from launcher.data.read.sources import Source, origin_names, read_origin

log = logging.getLogger(__name__)

FACTS_FILE = "facts.json"

_JOURNAL = "journal.v1.json"
_BATCH = 1 << 21  # characters tokenised at a time
_RECORD_COST = 256  # characters that a short record counts for, since its objects take memory too
_LOG_EVERY, _SAVE_EVERY = 15, 2  # seconds

Place = tuple[int, int]  # a file of the source, and how many of its records come before


def write_tokens(source: Source, encoder: Encoder, folder: Path) -> None:
    """Shows a counter on a terminal, and logs a line now and then."""
    with ExitStack() as stack:
        draft = stack.enter_context(closing(_Draft(folder, origin_names(source), encoder)))
        if draft.tokens:
            log.info("Tokenising %s, after the %s tokens that are done", source.name, f"{draft.tokens:,}")
        else:
            log.info("Tokenising %s", source.name)
        bar = stack.enter_context(
            tqdm(initial=draft.tokens, unit=" tokens", unit_scale=True, delay=1, leave=False, disable=None)
        )
        results: Any = encode_all(encoder, _batches(source, draft.place))
        logged = saved = time.monotonic()
        for (place, last), encoded in stack.enter_context(closing(results)):
            draft.add(encoded, place)
            progress.tick()
            bar.update(draft.tokens - bar.n)
            if time.monotonic() - saved >= _SAVE_EVERY:
                draft.save()
                saved = time.monotonic()
            if time.monotonic() - logged > _LOG_EVERY:
                bar.clear()
                log.info("Tokenised %s tokens, up to %s", f"{draft.tokens:,}", last.place)
                logged = time.monotonic()
        draft.tally.check_labelled(source.name)
        draft.finish()


def _batches(source: Source, start: Place) -> Iterator[tuple[tuple[Place, Record], list[Record]]]:
    """Each with the place after it and its last record. Files before `start` are not opened."""
    place = start

    def read() -> Iterator[Record]:
        nonlocal place
        first, done = start
        for origin in range(first, len(origin_names(source))):
            for count, record in islice(enumerate(read_origin(source, origin), 1), done, None):
                place = origin, count
                yield record
            done = 0

    records = read()
    while batch := take(records, _BATCH, _RECORD_COST):
        yield (place, batch[-1]), batch


class _Draft:
    """The files as far as they are written. A journal says how much of them can be trusted."""

    def __init__(self, folder: Path, names: list[str], encoder: Encoder) -> None:
        self._folder, self._dtype, self._arrays = folder, encoder.dtype, array_files(encoder.columns)
        self._files = {name: (folder / name).open("ab") for name in (*self._arrays, MARKS_FILE)}
        try:
            journal = self._read_journal()
        except (OSError, ValueError, LookupError, TypeError):
            journal = {"place": [0, 0], "tokens": 0, "tally": vars(Tally()), "origins": []}
            self._cut(dict.fromkeys(self._files, 0))
        self.place: Place = tuple(journal["place"])
        self.tokens: int = journal["tokens"]
        self.tally = Tally.from_json(journal["tally"])
        self._marks = MarkWriter(names, journal["origins"])

    def add(self, encoded: Encoded, place: Place) -> None:
        documents, marks, tally = encoded
        arrays = stored_arrays(documents, self._dtype, self.tokens)
        for name, array in (arrays | {MARKS_FILE: self._marks.rows(marks, self.tokens)}).items():
            self._files[name].write(content := array.tobytes())
            self._hashes[name].update(content)
        self.place, self.tokens = place, self.tokens + len(documents)
        self.tally.add(tally)

    def save(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        journal = {
            "place": self.place,
            "tokens": self.tokens,
            "tally": vars(self.tally),
            "origins": self._marks.origins,
            "sizes": {name: file.tell() for name, file in self._files.items()},
        }
        aside = self._folder / f"{_JOURNAL}.tmp"
        aside.write_text(json.dumps([journal, self._seal(journal)]))
        aside.replace(self._folder / _JOURNAL)

    def finish(self) -> None:
        self._marks.finish(self._folder)
        content = content_hash(self._hashes[name] for name in self._arrays)
        (self._folder / FACTS_FILE).write_text(json.dumps({"content": content, **vars(self.tally)}))

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _read_journal(self) -> dict[str, Any]:
        journal, seal = json.loads((self._folder / _JOURNAL).read_bytes())
        self._cut(journal["sizes"])
        if self._seal(journal) != seal:
            raise ValueError("the files or the journal are damaged")
        return journal

    def _cut(self, sizes: dict[str, int]) -> None:
        self._hashes = {name: xxhash.xxh3_128() for name in self._files}
        for name, file in self._files.items():
            file.truncate(min(sizes[name], file.seek(0, os.SEEK_END)))
            file.seek(0, os.SEEK_END)
            for block in blocks_of(self._folder / name):
                self._hashes[name].update(block)

    def _seal(self, journal: dict[str, Any]) -> str:
        return digest(journal, [content.hexdigest() for content in self._hashes.values()])
