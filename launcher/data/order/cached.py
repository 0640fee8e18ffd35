"""A source that is tokenised once into the cache, and then read at random."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache as memoised
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.cache.checked import checked
from launcher.data.cache.store import Entry, Recipe
from launcher.data.encode.documents import (
    ARRAY_FILES,
    LABELS_FILE,
    TOKENS_FILE,
    Documents,
    Ids,
    hash_documents,
    read_documents,
)
from launcher.data.encode.encoder import Encoder
from launcher.data.encode.tally import Tally
from launcher.data.order.packing import Packed
from launcher.data.order.places import MARKS_FILE, PLACES_VERSION, Trace, read_trace
from launcher.data.order.shuffle import shuffled
from launcher.data.order.tokenising import FACTS_FILE, write_tokens
from launcher.data.read.sources import Source, origin_names

log = logging.getLogger(__name__)

_SHORTEST_CUT = 16  # tokens; a held-out part below this would measure nothing


@dataclass(frozen=True)
class Tokenised:
    documents: Documents
    content: str  # a hash of the tokens, labels and document bounds
    tally: Tally
    open_trace: Callable[[], Trace]


def tokenise(source: Source, encoder: Encoder, config: DataConfig, cache: Cache) -> Tokenised:
    build, key = partial(write_tokens, source, encoder), tokens_key(source, encoder, config)
    large = (TOKENS_FILE, LABELS_FILE, MARKS_FILE)
    entry = cache.entry("tokens", key, Recipe(build, source.name, True, large, _matches_its_hash))
    facts = json.loads((entry.folder / FACTS_FILE).read_text())
    content = facts.pop("content")
    tally = Tally.from_json(facts)
    if tally.notes:
        log.warning("%s: %s", source.name, tally.summary())

    @memoised
    def open_trace() -> Trace:
        marked = entry.folder
        if not ((marked / MARKS_FILE).exists() and entry.is_sound(MARKS_FILE)):
            log.warning("The cached tokens of %s lack their lines, so it is read once more", source.name)
            marked = cache.folder("places", [PLACES_VERSION, key], mark)
        return read_trace(marked, origin_names(source))

    def mark(draft: Path) -> None:
        build(draft)
        for name in ARRAY_FILES:
            (draft / name).unlink()

    return Tokenised(_checked_documents(entry, encoder.dtype), content, tally, open_trace)


def tokens_key(source: Source, encoder: Encoder, config: DataConfig) -> list[Any]:
    reading = [config.text_unit, config.encoding, config.skip_bad_rows, config.max_record_mb]
    return [source.identity, reading, encoder.identity]


def _matches_its_hash(folder: Path) -> bool:
    return json.loads((folder / FACTS_FILE).read_text()).get("content") == hash_documents(folder)


def _checked_documents(entry: Entry, dtype: str) -> Documents:
    def guard(name: str, array: Ids) -> Ids:
        content, width = array.view(np.uint8).data, array.itemsize
        return checked(array, lambda start, stop: entry.check(name, content, start * width, stop * width))

    documents, labels = read_documents(entry.folder, dtype), None
    if documents.labels is not None:
        labels = guard(LABELS_FILE, documents.labels)
    return Documents(guard(TOKENS_FILE, documents.tokens), labels, documents.starts)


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

    def give_up(self) -> None:
        """It waits for no server."""

    def close(self) -> None:
        """The files are unmapped with the arrays."""
