"""Token files as documents. The ids are mapped in place, and the cache holds only where documents begin."""

import json
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.data.cache import Cache, digest, stamp
from launcher.data.read.records import RecordOrigin
from launcher.data.read.token_files import Download, TokenFile, TokenFiles, indexed_starts, open_token_file
from launcher.data.sequences import Ids
from launcher.data.tokenize.cached import Tokenised
from launcher.data.tokenize.documents import Documents, lazy_array, map_array
from launcher.data.tokenize.encoder import EncodeStats
from launcher.data.tokenize.source_map import Mark

log = logging.getLogger(__name__)

_VERSION = 1  # of the cache entries below
_STEP = 1 << 22  # tokens or documents at a time, so that memory stays flat
_MAPPED_AT_ONCE = 128  # files; each map holds a file descriptor


@dataclass(frozen=True)
class EndToken:
    """The id that ends a document in a token file."""

    id: int | None
    is_default: bool = False  # the byte tokenizer's, which nobody named: it holds only if no id is above it


@dataclass(frozen=True)
class _Scan:
    """What one pass over a token file finds: its hash, its largest id and where its documents begin."""

    file: TokenFile
    folder: Path
    hash: str
    top_id: int
    top_at: int

    def starts(self, by_end_token: bool) -> Iterator[NDArray[np.int64]]:
        yield np.zeros(1, np.int64)
        if by_end_token or self.file.index:
            found = map_array(self.folder / "starts.bin", np.int64)
            yield from (found[at : at + _STEP] for at in range(0, len(found), _STEP))
        elif self.file.row_length:
            yield np.arange(self.file.row_length, self.file.length, self.file.row_length)


def map_tokens(
    source: TokenFiles, end_token: Callable[[], EndToken], data: DataConfig, seq_len: int, cache: Cache
) -> Tokenised:
    """Return token files as documents. `end_token` is called only if some file has no index."""
    name = source.name
    files = [file for path in source.paths if (file := open_token_file(path, data.token_dtype)).length]
    if not files:
        raise UsageError(f"{name} is empty; name data that has at least one token.")
    for dtype in sorted({file.dtype.name for file in files if file.is_guess}):
        log.warning("%s: read as %s ids, going by its first bytes; data.token_dtype states it", name, dtype)
    end = EndToken(None) if all(file.index for file in files) else end_token()
    scans = [_scan(file, end.id, cache, source.downloads.get(file.path)) for file in files]
    top = max(scans, key=lambda scan: scan.top_id)
    by_end_token = end.id is not None and not (end.is_default and top.top_id > end.id)

    firsts = np.cumsum([0, *(file.length for file in files)])
    key = [_VERSION, [scan.folder.name for scan in scans], by_end_token]
    folder = cache.folder("token-bounds", key, partial(_write_starts, scans, by_end_token))
    starts = map_array(folder / "starts.bin", np.int64)
    content = digest([scan.hash for scan in scans], (folder / "hash").read_text())[:16]
    mapped = lru_cache(_MAPPED_AT_ONCE)(lambda at: files[at].map())

    def read(at: int, start: int, stop: int) -> Ids:
        file = files[at]
        if source.downloads:
            source.downloads[file.path].check(file.byte_of(start), file.byte_of(stop))
        return mapped(at)[start:stop]

    if len(starts) == len(files) and not all(file.index for file in files):
        _report_no_end(name, end, data)

    def trace(token: int) -> Mark:
        at = int(firsts.searchsorted(token, "right")) - 1
        return Mark(token, RecordOrigin(str(files[at].path), "token"), token - int(firsts[at]))

    documents = Documents(_joined(firsts, read), None, starts)
    stats = EncodeStats(top_id=top.top_id, top_place=f"{top.file.path}, token {top.top_at}")
    tokenised = Tokenised(documents, content, stats, lambda: trace)
    if data.overlong != "split":
        tokenised = _shortened(tokenised, data.overlong, seq_len, cache)
    stats.labelled = len(tokenised.documents) - len(tokenised.documents.starts)
    stats.check_labelled(name)
    stats.report(name)
    return tokenised


def _report_no_end(name: str, end: EndToken, data: DataConfig) -> None:
    cause = f"the end token {end.id} parts no documents"
    if end.id is None or end.is_default:
        cause = "no end token is known"
    message = f"{name}: {cause}, so each file is one document. Name it with data.eos_id or data.tokenizer"
    if data.overlong != "split":
        raise UsageError(f"{message}, since data.overlong={data.overlong} would lose nearly all of it.")
    log.warning("%s.", message)


def _scan(file: TokenFile, end_id: int | None, cache: Cache, copy: Download | None) -> _Scan:
    if file.index:
        end_id = None
    key = [_VERSION, stamp(filter(None, [file.path, file.index])), file.dtype.str, end_id]
    folder = cache.folder("token-scans", key, partial(_write_scan, file, end_id, copy))
    return _Scan(file, folder, **json.loads((folder / "facts.json").read_text()))


def _write_scan(file: TokenFile, end_id: int | None, copy: Download | None, folder: Path) -> None:
    log.info("Reading %s", file.path)
    ids, content = file.map(), xxhash.xxh3_128(file.dtype.str.encode())
    facts: dict[str, Any] = {"top_id": -1, "top_at": 0}
    last = 0

    def write(starts: NDArray[np.int64]) -> None:
        nonlocal last
        progress.tick()
        starts = np.unique(starts[(starts > last) & (starts < file.length)])  # an index has empty documents
        out.write(starts.astype(np.int64).tobytes())
        last = int(starts.max(initial=last))

    with (folder / "starts.bin").open("wb") as out:
        for at in range(0, file.length, _STEP):
            progress.tick()
            if copy:
                copy.check(file.byte_of(at), file.byte_of(at + _STEP))
            chunk = ids[at : at + _STEP]
            content.update(chunk.view(np.uint8).data)
            if file.dtype.kind == "i" and chunk.min() < 0:
                raise UsageError(
                    f"{file.path}, token {at + chunk.argmin()}: the id {chunk.min()} is outside every "
                    "vocabulary. A token file has no labels and no padding; for those, use "
                    "records with input_ids."
                )
            if chunk.max() > facts["top_id"]:
                facts = {"top_id": int(chunk.max()), "top_at": at + int(chunk.argmax())}
            if end_id is not None:
                ends = chunk == end_id
                if file.row_length:
                    ends[(-1 - at) % file.row_length :: file.row_length] = True
                write(np.flatnonzero(ends) + at + 1)
        if file.index:
            for starts in indexed_starts(file):
                write(starts)
    (folder / "facts.json").write_text(json.dumps({"hash": content.hexdigest(), **facts}))


def _write_starts(scans: Sequence[_Scan], by_end_token: bool, folder: Path) -> None:
    content, first = xxhash.xxh3_128(), 0
    with (folder / "starts.bin").open("wb") as out:
        for scan in scans:
            for starts in scan.starts(by_end_token):
                packed = (starts + first).tobytes()
                out.write(packed)
                content.update(packed)
                progress.tick()
            first += scan.file.length
    (folder / "hash").write_text(content.hexdigest())


def _shortened(whole: Tokenised, overlong: str, seq_len: int, cache: Cache) -> Tokenised:
    """Apply data.overlong, and return the kept documents as views of the same files."""
    documents, key = whole.documents, [_VERSION, whole.content, overlong, seq_len]
    folder = cache.folder("token-excerpts", key, partial(_write_excerpts, documents, overlong, seq_len))
    sources, bounds = (map_array(folder / name, np.int64) for name in ("sources.bin", "bounds.bin"))
    count = int((folder / "overlong").read_text())
    if count:
        fate = "skipped" if overlong == "drop" else "truncated"
        whole.stats.notes[f"{fate}: longer than train.seq_len"] = count

    def excerpt(at: int, start: int, stop: int) -> Ids:
        return documents.tokens[sources[at] + start : sources[at] + stop]

    def trace(token: int) -> Mark:
        at = int(bounds.searchsorted(token, "right")) - 1
        return whole.open_trace()(int(sources[at] + token - bounds[at]))._replace(token=token)

    kept = Documents(_joined(bounds, excerpt), None, bounds[:-1])
    return Tokenised(kept, digest(key)[:16], whole.stats, lambda: trace)


def _write_excerpts(documents: Documents, overlong: str, seq_len: int, folder: Path) -> None:
    with (folder / "sources.bin").open("wb") as sources, (folder / "bounds.bin").open("wb") as bounds:
        bounds.write(np.zeros(1, np.int64).tobytes())
        total = 0
        for at in range(0, len(documents.starts), _STEP):
            edges = np.append(documents.starts[at : at + _STEP + 1], len(documents))[: _STEP + 1]
            starts, lengths = edges[:-1], np.diff(edges)
            if overlong == "drop":
                starts, lengths = starts[lengths <= seq_len], lengths[lengths <= seq_len]
            lengths = np.minimum(lengths, seq_len)
            sources.write(starts.tobytes())
            bounds.write((total + np.cumsum(lengths)).tobytes())
            total += int(lengths.sum())
            progress.tick()
    (folder / "overlong").write_text(str(documents.count_longer(seq_len)))


def _joined(bounds: NDArray[np.int64], piece: Callable[[int, int, int], Ids]) -> Ids:
    """Return many arrays as one lazy array. The nth lies between `bounds[n]` and `bounds[n + 1]`.

    `piece(n, start, stop)` gives a slice of the nth.
    """

    def read(start: int, stop: int) -> Ids:
        joined = np.empty(stop - start, np.int64)
        for number in range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop)):
            first = int(bounds[number])
            low, high = max(start, first), min(stop, int(bounds[number + 1]))
            joined[low - start : high - start] = piece(number, low - first, high - first)
        return joined

    return lazy_array(int(bounds[-1]), read)
