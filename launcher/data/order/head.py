"""The first records of a stream, which are held out."""

import json
from pathlib import Path

from launcher import progress
from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.encode.documents import ARRAY_FILES, Documents, read_documents, stored_arrays
from launcher.data.encode.encoder import Encoder
from launcher.data.encode.tally import Tally
from launcher.data.order.cached import tokens_key
from launcher.data.read.hub import Hub
from launcher.data.read.records import Record, size_of
from launcher.data.read.sources import Source
from launcher.storage.remote import is_url

Place = tuple[int, int]  # a shard, and how many of its records come before
Head = tuple[Documents, Tally, Place]  # the last is where training begins


def stream_head(source: Source, encoder: Encoder, config: DataConfig, cache: Cache) -> Head:
    """That of a source on a server is cached, so that a node fetches it once."""

    def read() -> Head:
        (records, start), tally = _hold_out(source, config), Tally()
        return encoder.encode(records, tally), tally, start

    def build(folder: Path) -> None:
        documents, tally, start = read()
        arrays = stored_arrays(documents, encoder.dtype)
        for name in ARRAY_FILES:
            (folder / name).write_bytes(arrays[name].tobytes() if name in arrays else b"")
        (folder / "facts.json").write_text(json.dumps([vars(tally), start]))

    if not (source.commit if isinstance(source, Hub) else is_url(source.name)):
        return read()
    sizes = [config.eval_fraction, config.eval_max_tokens, config.stream_block]
    folder = cache.folder("stream-heads", [tokens_key(source, encoder, config), sizes], build)
    tally, start = json.loads((folder / "facts.json").read_text())
    return read_documents(folder, encoder.dtype), Tally.from_json(tally), tuple(start)


def _hold_out(source: Source, config: DataConfig) -> tuple[list[Record], Place]:
    """The leading records, which are held out, and the place where training begins."""
    if not config.eval_fraction:
        return [], (0, 0)
    seen: list[tuple[Place, Record]] = []
    size, total = 0, None
    records = (((s, n), record) for s in range(source.shards) for n, record in enumerate(source.read(s)))
    for place, record in records:
        progress.tick()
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
