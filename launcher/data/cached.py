"""A source that is tokenised once into the cache, and then read at random."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.documents import Documents, read_documents, write_documents
from launcher.data.encoder import Encoder, Tally, describe, take
from launcher.data.order import permute
from launcher.data.packing import Packed
from launcher.data.sources import Source, read_all
from launcher.errors import UsageError

log = logging.getLogger(__name__)

_BATCH = 1 << 21  # characters tokenised at a time
_SHORTEST_CUT = 16  # tokens; a held-out part below this would measure nothing


@dataclass(frozen=True)
class Tokenised:
    documents: Documents
    content: str  # a hash of the tokens, labels and document bounds
    tally: Tally


def tokenise(source: Source, encoder: Encoder, config: DataConfig, cache: Cache) -> Tokenised:
    def batches(tally: Tally) -> Iterator[Documents]:
        log.info("Tokenising %s", source.name)
        records = read_all(source)
        with tqdm(
            desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, mininterval=2, leave=False
        ) as bar:
            while batch := take(records, _BATCH):
                documents = encoder.encode(batch, tally)
                bar.update(len(documents))
                yield documents

    def build(folder: Path) -> None:
        tally = Tally()
        content = write_documents(folder, batches(tally), encoder.dtype)
        if not tally.labelled:
            raise nothing_to_learn(source, tally)
        (folder / "facts.json").write_text(json.dumps({"content": content, **vars(tally)}))

    key = [source.identity, encoder.identity, config.text_unit, config.encoding, config.skip_bad_rows]
    folder = cache.folder("tokens", [*key, config.max_record_mb], build)
    facts = json.loads((folder / "facts.json").read_text())
    content, notes = facts.pop("content"), Counter(facts.pop("notes"))
    if notes:
        log.warning("%s: %s", source.name, describe(notes))
    return Tokenised(read_documents(folder, encoder.dtype), content, Tally(notes, **facts))


def nothing_to_learn(source: Source, tally: Tally) -> UsageError:
    return UsageError(
        f"{source.name} has no token to predict ({describe(tally.notes) or 'no row has a label'}). "
        "Check the file, the field names and train.seq_len."
    )


def held_out_start(documents: Documents, config: DataConfig) -> int:
    """Where the held-out tail begins: with a document, unless it must be cut from one long text."""
    wanted = min(int(len(documents) * config.eval_fraction), config.eval_max_tokens)
    cut = len(documents) - wanted
    first = documents.starts.searchsorted(cut)
    whole = int(documents.starts[first]) if first < len(documents.starts) else len(documents)
    is_text = documents.labels is None
    return cut if is_text and wanted >= _SHORTEST_CUT and len(documents) - whole < wanted / 2 else whole


class CachedFeed:
    """Every row once an epoch, in a new order each epoch."""

    def __init__(self, packed: Packed, content: str, key: str | None) -> None:
        self.content = content
        self._packed, self._rows, self._key = packed, len(packed), key

    def locate(self, index: int) -> tuple[Packed, int]:
        epoch, row = divmod(index, self._rows)
        return self._packed, permute(row, self._rows, f"{self._key}/{epoch}") if self._key else row

    def cursor(self) -> None:
        """The index is all there is to know."""

    def restore(self, cursor: Any) -> None:
        """As `cursor`."""

    def close(self) -> None:
        """The files are unmapped with the arrays."""


def count_longer(documents: Documents, seq_len: int) -> int:
    count = 0
    for first in range(0, len(documents.starts), 1 << 20):
        bounds = np.append(documents.starts[first : first + (1 << 20) + 1], len(documents))[: (1 << 20) + 1]
        count += int(np.count_nonzero(np.diff(bounds) > seq_len))
    return count
