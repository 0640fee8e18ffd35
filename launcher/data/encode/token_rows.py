"""Examples that are token ids already, with the columns that mask or divide them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from launcher.data.encode.column_names import TOKEN_MASKS
from launcher.data.encode.columns import Columns
from launcher.data.encode.documents import Ids, Values
from launcher.data.encode.fields import Skip, as_integers
from launcher.data.read.records import BadRecord
from launcher.data.rows import IGNORE


@dataclass(frozen=True)
class Labelled:
    ids: Ids
    labels: Ids  # unshifted
    lengths: tuple[int, ...] = ()  # of its documents, if it holds several
    columns: Mapping[str, Values] = field(default_factory=dict)  # one value for each token

    def documents(self) -> Iterator[tuple[Ids, Ids, dict[str, Values]]]:
        for start, stop in pairwise(np.cumsum([0, *(self.lengths or [len(self.ids)])])):
            columns = {name: values[start:stop] for name, values in self.columns.items()}
            yield self.ids[start:stop], self.labels[start:stop], columns


def read_labelled(ids: Ids, columns: Columns, per_token: Mapping[str, Values]) -> Labelled:
    """Return the ids with their labels, less any padding. Raises BadRecord or Skip."""

    def column(name: str, default: Ids) -> Ids:
        value = columns.get(name)
        array = default if value is None else as_integers(value, name)
        if len(array) != len(ids):
            raise BadRecord(f"it has {len(ids)} input_ids and {len(array)} {name}")
        return array

    ones = np.ones_like(ids)
    labels = column("labels", ids)
    for name in TOKEN_MASKS:
        labels = np.where(column(name, ones), labels, IGNORE)
    attention = column("attention_mask", ones)
    real = attention != 0
    for name, values in per_token.items():
        if len(values) != len(ids):
            raise BadRecord(f"it has {len(ids)} input_ids and {len(values)} {name}")
    row = Labelled(
        ids[real], labels[real], columns={name: values[real] for name, values in per_token.items()}
    )
    _check_ids(row)

    # Packed examples are told by positions that start again, or by a mask that numbers them.
    positions = column("position_ids", np.arange(len(ids)))[real]
    starts = np.flatnonzero((np.diff(positions) <= 0) | (np.diff(attention[real]) != 0)) + 1
    lengths = np.diff([0, *starts, len(row.ids)])
    if (stated := columns.get("seq_lengths")) is not None:  # as trl packs rows
        lengths = as_integers(stated, "seq_lengths")
    if lengths.sum() != len(row.ids) or lengths.min(initial=0) < 0:
        raise BadRecord(f"it has {len(row.ids)} input_ids, and its seq_lengths add up to {lengths.sum()}")
    return replace(row, lengths=tuple(lengths))


def _check_ids(row: Labelled) -> None:
    if not len(row.ids):
        raise Skip("empty")
    for array in (row.ids, row.labels[row.labels != IGNORE]):
        if len(outside := array[(array < 0) | (array >= 2**31)]):
            raise BadRecord(f"the id {outside[0]} is outside every vocabulary (only a label may be {IGNORE})")
