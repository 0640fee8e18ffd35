"""The validation examples of a stream, which come from its first records."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from launcher.common import progress
from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.encode.documents import Documents, array_files, read_documents, stored_arrays
from launcher.data.encode.encoder import Encoder
from launcher.data.encode.tally import Tally
from launcher.data.order.cached import tokens_key
from launcher.data.order.held_out import MAX_DEFAULT_SHARE, default_size, is_too_small
from launcher.data.read.hub import Hub
from launcher.data.read.records import Record, size_of
from launcher.data.read.sources import Source
from launcher.storage.remote import is_url

Place = tuple[int, int]  # a shard, and how many of its records come before

_SAMPLED_FROM = 5  # the default sample is drawn from this many times its size


@dataclass(frozen=True)
class Head:
    """A stated fraction is the records before `start`. The default is a sample, known by its `hashes`."""

    documents: Documents
    tally: Tally
    start: Place = (0, 0)  # where training begins
    hashes: frozenset[int] = frozenset()

    def remove_from(self, records: list[Record]) -> list[Record]:
        """Return the records that may be trained on. A long text begins anew after a part that may not."""
        if not self.hashes:
            return records
        kept, follows_gap = [], False
        for record in records:
            if not (is_held_out := _hash_record(record) in self.hashes):
                kept.append(replace(record, opens=True) if follows_gap else record)
            follows_gap = is_held_out
        return kept


def stream_head(source: Source, encoder: Encoder, config: DataConfig, cache: Cache) -> Head:
    """Read the validation examples. Those of a source on a server are cached, so a node fetches them once."""

    def read() -> Head:
        if config.eval_fraction == "auto":
            return _default_sample(source, encoder, config)
        (records, start), tally = _leading_share(source, config.eval_fraction, config), Tally()
        return Head(encoder.encode(records, tally), tally, start)

    def build(folder: Path) -> None:
        head = read()
        arrays = stored_arrays(head.documents, encoder.dtype)
        for name in array_files(encoder.columns):
            (folder / name).write_bytes(arrays[name].tobytes() if name in arrays else b"")
        (folder / "facts.json").write_text(json.dumps([vars(head.tally), head.start, *sorted(head.hashes)]))

    if not (source.commit if isinstance(source, Hub) else is_url(source.name)):
        return read()
    sizes = [config.eval_fraction, config.eval_max_tokens, config.stream_block]
    folder = cache.folder("stream-heads", [tokens_key(source, encoder, config), sizes], build)
    tally, start, *hashes = json.loads((folder / "facts.json").read_text())
    return Head(
        read_documents(folder, encoder.dtype, encoder.columns),
        Tally.from_json(tally),
        tuple(start),
        frozenset(hashes),
    )


def _default_sample(source: Source, encoder: Encoder, config: DataConfig) -> Head:
    """Take the leading records with the lowest hashes, and so every copy of a record or none."""
    copies: dict[int, list[Record]] = {}
    size = 0
    for _, record in _records(source):
        copies.setdefault(_hash_record(record), []).append(record)
        size += size_of(record.value)
        if size > _SAMPLED_FROM * config.eval_max_tokens:
            break
        if source.size and size > _SAMPLED_FROM * 2 * default_size(max(size, source.size), config):
            break
    total = (
        max(size, source.size or 0) if source.size or size <= _SAMPLED_FROM * config.eval_max_tokens else None
    )
    wanted = default_size(total, config) if total is not None else config.eval_max_tokens
    most, taken, picked = min(size * MAX_DEFAULT_SHARE, config.eval_max_tokens), 0, {}
    for key, records in sorted(copies.items()):
        cost = size_of(records[0].value) * len(records)
        if taken < wanted and taken + cost <= most:
            picked[key] = replace(records[0], opens=True)
            taken += cost
    documents = encoder.encode(list(picked.values()), tally := Tally())
    if is_too_small(documents):
        return Head(encoder.encode([], tally), tally)
    return Head(documents, tally, hashes=frozenset(picked))


def _leading_share(source: Source, fraction: float, config: DataConfig) -> tuple[list[Record], Place]:
    """Return the leading records that make up `fraction`, and the place where training begins."""
    if not fraction:
        return [], (0, 0)
    seen: list[tuple[Place, Record]] = []
    size, total = 0, None
    for place, record in _records(source):
        seen.append((place, record))
        if (size := size + size_of(record.value)) > config.eval_max_tokens:
            total = max(size, source.size or size / fraction)
            break
    budget = min(fraction * (total or size), config.eval_max_tokens)
    for count, (place, record) in enumerate(seen):
        budget -= size_of(record.value)
        if budget < 0 and (count or record.closes):  # a long text can spare its first part
            return [record for _, record in seen[:count]], place
    return [], (0, 0)


def _records(source: Source) -> Iterator[tuple[Place, Record]]:
    for shard in range(source.shards):
        for number, record in enumerate(source.read(shard)):
            progress.tick()
            yield (shard, number), record


def _hash_record(record: Record) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(record.value, default=str).encode())
