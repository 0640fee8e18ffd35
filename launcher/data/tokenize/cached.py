"""Tokenising a source into the cache, on all cores, in a way that resumes after a kill."""

import json
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache as memoised
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import xxhash
from tqdm import tqdm

from launcher.common import progress
from launcher.common.errors import LauncherError, RunError
from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest
from launcher.data.cache.integrity import blocks_of, is_plain_folder
from launcher.data.cache.store import Entry, Recipe
from launcher.data.read.formats import format_of
from launcher.data.read.records import Record
from launcher.data.read.sources import Files, Source, origin_names, read_origin, ticking
from launcher.data.sequences import Ids
from launcher.data.tokenize.documents import (
    ARRAY_FILES,
    LABELS_FILE,
    STARTS_FILE,
    TOKENS_FILE,
    Documents,
    array_files,
    column_files,
    content_hash,
    hash_documents,
    lazy_array,
    read_documents,
    stored_arrays,
)
from launcher.data.tokenize.encoder import EncodedBatch, Encoder, EncodeStats, take
from launcher.data.tokenize.source_map import (
    MARKS_FILE,
    PLACES_VERSION,
    MarkWriter,
    Trace,
    read_trace,
)
from launcher.storage.remote import is_url
from launcher.storage.upgrade import TOKENISATION_VERSION

log = logging.getLogger(__name__)

FACTS_FILE = "facts.json"

_JOURNAL = "journal.v1.json"
_BATCH = 1 << 21  # characters tokenised at a time
_RECORD_COST = 256  # characters that a short record counts for, since its objects take memory too
_LOG_EVERY, _SAVE_EVERY = 15, 2  # seconds

_Place = tuple[int, int]  # a file of the source, and how many of its records come before

T = TypeVar("T")


_ALONE_FOR = 2.0  # seconds of tokenising, about what it costs to start a worker
_WORKER_BYTES = 1 << 30  # of memory, with transformers imported

_encoder: Encoder  # a worker's

_PROBED_CHARACTERS = 1 << 20  # checked in all
_PROBED_RECORD_COST = 128  # characters that a short record counts for
_LOCAL_SAMPLES, _REMOTE_SAMPLES = 512, 16  # files that are opened, at most


@dataclass(frozen=True)
class Tokenised:
    """All tokens of a source, with their hash, their counts and their source map."""

    documents: Documents
    content: str  # a hash of the tokens, labels and document bounds
    stats: EncodeStats
    open_trace: Callable[[], Trace]


def tokenise(
    source: Source,
    encoder: Encoder,
    config: DataConfig,
    cache: Cache,
    find_released_key: Callable[[], list[Any] | None],
) -> Tokenised:
    """Return a source's tokens from the cache, and put them there first if need be.

    `find_released_key` gives the key under which an earlier release may have cached the same tokens.
    """

    def build(folder: Path) -> None:
        released_key = find_released_key()
        if released_key and _link_tokens(cache.path("tokens", released_key), folder):
            probe_stream(source, encoder)  # that release did not refuse unknown columns
        else:
            write_tokens(source, encoder, folder)

    key = tokens_key(source, encoder, config)
    large = {*array_files(encoder.columns), MARKS_FILE} - {STARTS_FILE}
    entry = cache.entry("tokens", key, Recipe(build, source.name, resumable=True, large=large))
    facts = json.loads((entry.folder / FACTS_FILE).read_text())
    content = facts.pop("content")
    stats = EncodeStats.from_json(facts)
    stats.report(source.name)

    @memoised
    def open_trace() -> Trace:
        marked = entry.folder
        if not ((marked / MARKS_FILE).exists() and entry.is_sound(MARKS_FILE)):
            log.info("The cached tokens of %s lack their lines, so it is read once more", source.name)
            marked = cache.folder("places", [PLACES_VERSION, key], mark)
        return read_trace(marked, origin_names(source))

    def mark(draft: Path) -> None:
        write_tokens(source, encoder, draft)
        for name in array_files(encoder.columns):
            (draft / name).unlink()

    return Tokenised(_checked_documents(entry, encoder), content, stats, open_trace)


def tokens_key(source: Source, encoder: Encoder, config: DataConfig) -> list[Any]:
    reading = [config.text_unit, config.encoding, config.skip_bad_rows, config.max_record_mb]
    # Tokens that were cached with a column ignored must not hide its refusal from another run.
    accepted = [config.ignore_columns, config.field]
    return [TOKENISATION_VERSION, source.identity, reading, encoder.identity, accepted]


def _link_tokens(entry: Path, draft: Path) -> bool:
    """Fill a draft with hard links to the tokens of another entry. Return False if it has no sound ones."""
    try:
        facts = json.loads((entry / FACTS_FILE).read_bytes())
        if not is_plain_folder(entry) or facts["content"] != hash_documents(entry):
            return False
    except (OSError, ValueError, KeyError):
        return False
    try:
        for name in ARRAY_FILES:
            (draft / name).unlink(missing_ok=True)
            (draft / name).hardlink_to(entry / name)
    except OSError:  # the file system has no hard links
        for name in ARRAY_FILES:
            (draft / name).unlink(missing_ok=True)
        return False
    (draft / FACTS_FILE).write_text(json.dumps(facts))
    return True


def _checked_documents(entry: Entry, encoder: Encoder) -> Documents:
    """Map an entry's documents, so that each read is checked against the entry's checksums."""

    def guard(name: str, array: Ids) -> Ids:
        content = array.view(np.uint8).data

        def read(start: int, stop: int) -> Ids:
            entry.check(name, content, start * array.itemsize, stop * array.itemsize)
            return array[start:stop]

        return lazy_array(len(array), read)

    documents, labels = read_documents(entry.folder, encoder.dtype, encoder.columns), None
    if documents.labels is not None:
        labels = guard(LABELS_FILE, documents.labels)
    columns = {
        name: guard(file, documents.columns[name]) for name, file in column_files(encoder.columns).items()
    }
    return Documents(guard(TOKENS_FILE, documents.tokens), labels, documents.starts, columns)


def write_tokens(source: Source, encoder: Encoder, folder: Path) -> None:
    """Tokenise a source into `folder`, resuming from whatever an interrupted call has left there."""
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
        draft.stats.check_labelled(source.name)
        draft.finish()


def _batches(source: Source, start: _Place) -> Iterator[tuple[tuple[_Place, Record], list[Record]]]:
    """Yield batches of records from `start` on, each tagged with the place after it and its last record."""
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
    """The token files while they are written. A journal records how much of them can be trusted."""

    def __init__(self, folder: Path, names: list[str], encoder: Encoder) -> None:
        self._folder, self._dtype, self._arrays = folder, encoder.dtype, array_files(encoder.columns)
        self._files = {name: (folder / name).open("ab") for name in (*self._arrays, MARKS_FILE)}
        try:
            journal = self._read_journal()
        except (OSError, ValueError, LookupError, TypeError):
            journal = {"place": [0, 0], "tokens": 0, "tally": vars(EncodeStats()), "origins": []}
            self._cut(dict.fromkeys(self._files, 0))
        self.place: _Place = tuple(journal["place"])
        self.tokens: int = journal["tokens"]
        self.stats = EncodeStats.from_json(journal["tally"])
        self._marks = MarkWriter(names, journal["origins"])

    def add(self, encoded: EncodedBatch, place: _Place) -> None:
        documents, marks, stats = encoded
        arrays = stored_arrays(documents, self._dtype, self.tokens)
        for name, array in (arrays | {MARKS_FILE: self._marks.rows(marks, self.tokens)}).items():
            content = array.tobytes()
            self._files[name].write(content)
            self._hashes[name].update(content)
        self.place, self.tokens = place, self.tokens + len(documents)
        self.stats.add(stats)

    def save(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        journal = {
            "place": self.place,
            "tokens": self.tokens,
            "tally": vars(self.stats),
            "origins": self._marks.origins,
            "sizes": {name: file.tell() for name, file in self._files.items()},
        }
        aside = self._folder / f"{_JOURNAL}.tmp"
        aside.write_text(json.dumps([journal, self._seal(journal)]))
        aside.replace(self._folder / _JOURNAL)

    def finish(self) -> None:
        self._marks.finish(self._folder)
        content = content_hash(self._hashes[name] for name in self._arrays)
        (self._folder / FACTS_FILE).write_text(json.dumps({"content": content, **vars(self.stats)}))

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


def encode_all(
    encoder: Encoder, batches: Iterator[tuple[T, list[Record]]]
) -> Iterator[tuple[T, EncodedBatch]]:
    """Encode tagged batches, and yield the results in order. Workers start only if it takes long."""
    spent = 0.0
    for tag, records in batches:
        began = time.monotonic()
        encoded = encoder.encode(records)
        spent += time.monotonic() - began
        yield tag, encoded
        count = worker_count() if spent > _ALONE_FOR else 1
        if count > 1:
            yield from _on_workers(encoder, batches, count)


def worker_count() -> int:
    """Return how many workers fit the free memory and the cores that the scheduler or container allows."""
    import loky

    return min(loky.cpu_count(), psutil.virtual_memory().available // _WORKER_BYTES)


def _on_workers(
    encoder: Encoder, batches: Iterator[tuple[T, list[Record]]], count: int
) -> Iterator[tuple[T, EncodedBatch]]:
    # Not multiprocessing: a fork is unsafe beside torch's threads, and a spawn runs the user's script again.
    import loky

    alone = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(count, initializer=_start, initargs=(encoder, os.getpid()), env=alone)
    pending: deque[tuple[T, Future[EncodedBatch]]] = deque()

    def finish(left: int) -> Iterator[tuple[T, EncodedBatch]]:
        while len(pending) > left:
            tag, future = pending.popleft()
            with progress.working():
                encoded = future.result()
            yield tag, encoded

    try:
        while True:
            try:
                tag, records = next(batches)
            except StopIteration:
                break
            except LauncherError:
                yield from finish(0)  # they are kept, and a fault in one of them comes first
                raise
            pending.append((tag, pool.submit(_work, records)))
            yield from finish(2 * count)
        yield from finish(0)
    except BrokenExecutor:
        raise RunError(
            "A tokenising process was killed, perhaps for want of memory. The same command resumes from "
            "here; LOKY_MAX_CPU_COUNT=N starts fewer processes."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(stop, signal.SIG_IGN)  # a scheduler signals every process, and the parent decides
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _work(records: list[Record]) -> EncodedBatch:
    return _encoder.encode(records)


def probe_stream(source: Source, encoder: Encoder) -> None:
    """Check a sample of a stream's records before training, since the rest is read only as the run goes."""
    samples = _samples(source)
    share = _PROBED_CHARACTERS // max(len(samples), 1)
    while samples:  # each file is closed before the next is opened
        encoder.check(take(ticking(samples.pop(0)), share, _PROBED_RECORD_COST))


def _samples(source: Source) -> list[Iterator[Record]]:
    """Return readers that begin at places spread over the source, since its files can differ."""
    if not isinstance(source, Files):  # the shards of a hub dataset have the same columns
        return [source.read(0)]
    most = _REMOTE_SAMPLES if is_url(source.name) else _LOCAL_SAMPLES
    files = [file for file in source.files if format_of(file) != "text"]
    samples = [source.read_file(files[number], None) for number in _spread(len(files), most)]
    if files and source.shards > len(source.files):  # a large file can change its layout on the way
        samples += map(source.read, _spread(source.shards, most // 8))
    return samples


def _spread(count: int, most: int) -> list[int]:
    """Return at most `most` numbers below `count`, evenly spaced, with the first and the last among them."""
    return sorted({step * (count - 1) // (most - 1) for step in range(most)}) if count else []
