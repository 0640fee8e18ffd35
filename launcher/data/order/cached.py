"""A source that is tokenised once into the cache, and then read at random."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache as memoised
from pathlib import Path
from typing import Any

import numpy as np

from launcher.common.messages import counted
from launcher.config.data import DataConfig
from launcher.data.cache import Cache
from launcher.data.cache.checked import checked
from launcher.data.cache.private import is_plain_folder
from launcher.data.cache.store import Entry, Recipe
from launcher.data.encode.documents import (
    ARRAY_FILES,
    LABELS_FILE,
    STARTS_FILE,
    TOKENS_FILE,
    Documents,
    Ids,
    array_files,
    column_files,
    hash_documents,
    read_documents,
)
from launcher.data.encode.encoder import Encoder
from launcher.data.encode.probe import probe_stream
from launcher.data.encode.tally import Tally
from launcher.data.order.packing import Packed
from launcher.data.order.places import MARKS_FILE, PLACES_VERSION, Trace, read_trace
from launcher.data.order.rest import Packer, RowForm, Taken, rows_in, turn_after
from launcher.data.order.shuffle import shuffled
from launcher.data.order.spans import total_length
from launcher.data.order.tokenising import FACTS_FILE, write_tokens
from launcher.data.read.sources import Source, origin_names
from launcher.storage.upgrade import TOKENISATION_VERSION

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokenised:
    documents: Documents
    content: str  # a hash of the tokens, labels and document bounds
    tally: Tally
    open_trace: Callable[[], Trace]


def tokenise(
    source: Source,
    encoder: Encoder,
    config: DataConfig,
    cache: Cache,
    find_released_key: Callable[[], list[Any] | None] = lambda: None,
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
    entry = cache.entry("tokens", key, Recipe(build, source.name, True, large))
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
        write_tokens(source, encoder, draft)
        for name in array_files(encoder.columns):
            (draft / name).unlink()

    return Tokenised(_checked_documents(entry, encoder), content, tally, open_trace)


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
    def guard(name: str, array: Ids) -> Ids:
        content, width = array.view(np.uint8).data, array.itemsize
        return checked(array, lambda start, stop: entry.check(name, content, start * width, stop * width))

    documents, labels = read_documents(entry.folder, encoder.dtype, encoder.columns), None
    if documents.labels is not None:
        labels = guard(LABELS_FILE, documents.labels)
    columns = {
        name: guard(file, documents.columns[name]) for name, file in column_files(encoder.columns).items()
    }
    return Documents(guard(TOKENS_FILE, documents.tokens), labels, documents.starts, columns)


class CachedFeed:
    """Every row once an epoch, in a new order each epoch."""

    def __init__(
        self, packer: Packer, form: RowForm, content: str, open_trace: Callable[[], Trace], repack: bool
    ) -> None:
        self.content = content
        self._packer, self.form, self._open_trace, self._repack = packer, form, open_trace, repack
        self._whole = replace(packer.pack(form), open_trace=open_trace)
        self.rows = len(self._whole)

    @property
    def is_pruned(self) -> bool:
        """Whether the rows leave out parts of split examples, because those have no label."""
        spans, part = self._whole.spans, self._packer.part
        tokens = len(self._packer.documents) if part is None else total_length(part)
        return spans is not None and total_length(spans[:, 1:]) < tokens

    def locate(self, index: int) -> tuple[Packed, int]:
        row, epoch = index - self._first_row - rows_in(self._taken), self._epoch
        if row < (size := len(self._first)):
            return self._first, shuffled(row, size, self._key, turn_after(epoch, self._taken))
        later, row = divmod(row - size, self.rows)
        return self._whole, shuffled(row, self.rows, self._key, epoch + 1 + later)

    def cursor(self) -> dict[str, Any] | None:
        """None until a phase changes the form of the rows, since the index then says all."""
        if not (self._epoch or self._taken):
            return None
        return {"first_row": self._first_row, "epoch": self._epoch, "taken": self._taken}

    def restore(self, cursor: dict[str, Any] | None, key: str | None) -> None:
        self._key = key
        self._begin(**cursor or {"first_row": 0, "epoch": 0, "taken": []})

    def reform(self, before: RowForm, index: int) -> None:
        first_row, epoch, taken = self._first_row, self._epoch, self._taken
        rows = index - first_row - rows_in(taken)
        if rows >= (size := len(self._pack(before, taken, epoch))):
            later, rows = divmod(rows - size, len(self._packer.pack(before)))
            first_row, epoch, taken = index - rows, epoch + 1 + later, []
        if rows:
            taken = [*taken, [*before, rows]]
        if taken and not self._repack:
            first_row, epoch, taken = index, epoch + 1, []
        self._begin(first_row, epoch, taken)
        if taken and self.form.seq_len > before.seq_len:
            self._warn_of_short_pieces()

    def has_same_tokens(self) -> bool:
        return True  # `content` is a hash of them

    def restart_window(self, index: int) -> None:
        self._begin(index, self._epoch + 1, [])

    def give_up(self) -> None:
        """It waits for no server."""

    def close(self) -> None:
        """The files are unmapped with the arrays."""

    def _begin(self, first_row: int, epoch: int, taken: Taken) -> None:
        """`epoch` began at the index `first_row`, and earlier phases have `taken` some of it."""
        self._first_row, self._epoch, self._taken, self._first = first_row, epoch, taken, self._whole
        if taken:
            self._first = replace(self._pack(self.form, taken, epoch), open_trace=self._open_trace)

    def _pack(self, form: RowForm, taken: Taken, epoch: int) -> Packed:
        if taken:
            return self._packer.pack(form, taken, self._key, epoch)
        return self._packer.pack(form)

    def _warn_of_short_pieces(self) -> None:
        spans, documents = self._first.spans, self._whole.documents
        assert spans is not None
        piece = (spans[:, 2].sum() - spans[:, 1].sum()) / max(len(spans), 1)
        if 0 < piece < min(self.form.seq_len, len(documents) / len(documents.starts)) / 2:
            log.warning(
                "The unseen rest of this epoch lies in pieces of %d tokens on average, so its %s teach "
                "little of a longer context. To begin the next epoch instead, add data.repack=false.",
                *(piece, counted(len(self._first), "row")),
            )
