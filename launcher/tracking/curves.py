"""Reading a run's metrics as curves of bounded size, however long the run is."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from launcher.storage import journal
from launcher.storage.files import Location
from launcher.tracking.ranking import is_number

Numbers = NDArray[np.float64]

SPANS = 400  # about a chart's width in pixels


@dataclass(frozen=True)
class Series:
    """The finite values of one metric, and their steps."""

    steps: Numbers
    values: Numbers

    def drawn(self) -> dict[str, list[Any]]:
        """Return the points to draw, with the lowest and the highest of each span, so that no spike is lost.

        If points are left out, the spans' means come too, since smoothing the extremes would be biased.
        """
        count = len(self.steps)
        if count <= 2 * SPANS:
            return {"steps": rounded(self.steps, 12), "values": rounded(self.values)}
        spans = np.array_split(np.arange(count), SPANS)
        ends = [span[pick(self.values[span])] for span in spans for pick in (np.argmin, np.argmax)]
        kept = np.unique([0, *ends, count - 1])
        return {
            "steps": rounded(self.steps[kept], 12),
            "values": rounded(self.values[kept]),
            "meanSteps": rounded(self.steps[[span[len(span) // 2] for span in spans]], 12),
            "means": rounded(np.array([self.values[span].mean() for span in spans])),
        }


def read_series(path: Location) -> dict[str, Series]:
    """Return each numeric metric of a metrics.jsonl. Damaged lines are passed over."""
    parts: dict[str, list[tuple[Numbers, Numbers]]] = {}
    for block in journal.blocks_of_lines(path):
        columns = dict(_columns(block))
        steps = columns.pop("step", None)
        for name, values in columns.items() if steps is not None else ():
            assert steps is not None
            is_kept = np.isfinite(steps) & np.isfinite(values)
            if is_kept.any():
                parts.setdefault(name, []).append((steps[is_kept], values[is_kept]))
    return {name: Series(*map(np.concatenate, zip(*own, strict=True))) for name, own in parts.items()}


def _columns(block: bytes) -> Iterator[tuple[str, Numbers]]:
    try:
        table = pyarrow.json.read_json(io.BytesIO(block))
    except pa.ArrowException:  # a damaged line, or a name whose values differ in type
        records = []
        for line in block.splitlines():
            with suppress(ValueError, AttributeError, OverflowError, RecursionError):
                records.append({name: value for name, value in json.loads(line).items() if is_number(value)})
        for name in {name for record in records for name in record}:
            yield name, np.array([record.get(name, np.nan) for record in records], np.float64)
        return
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            yield name, column.cast(pa.float64(), safe=False).to_numpy()


def axes_of(series: dict[str, Series]) -> dict[str, dict[str, list[Any]]]:
    """Return, for each x axis but the step, points between which it follows from the step."""
    axes = {
        name: series[key]
        for name, key in {"tokens": "tokens", "flops": "total_flops"}.items()
        if key in series
    }
    if "tokens" in series and "tokens_per_s" in series:
        tokens, speed = series["tokens"], series["tokens_per_s"]
        steps, first, second = np.intersect1d(tokens.steps, speed.steps, return_indices=True)
        seconds = np.diff(tokens.values[first], prepend=0) / np.maximum(speed.values[second], 1e-9)
        axes["hours"] = Series(steps, seconds.cumsum() / 3600)
    found = {}
    for name, axis in axes.items():
        kept = np.unique(np.linspace(0, len(axis.steps) - 1, min(len(axis.steps), SPANS)).astype(int))
        found[name] = {
            "steps": [0, *rounded(axis.steps[kept], 12)],
            "values": [0, *rounded(axis.values[kept], 7)],
        }
    return found


def rounded(values: Numbers, digits: int = 5) -> list[Any]:
    """Return numbers that are short in JSON."""
    numbers = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [int(number) if number.is_integer() and abs(number) < 1e9 else number for number in numbers]
