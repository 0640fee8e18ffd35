"""Finding a run's loss spikes, and the layers in which it went wrong."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.storage import journal
from launcher.storage.rundir import RunDirectory
from launcher.tracking.curves import Numbers, Series, rounded
from launcher.tracking.ranking import is_number

QUANTITIES = {
    "activation_rms": "activation RMS",
    "grad_norm": "gradient norm",
    "update_ratio": "update ratio",
}
_WINDOW = 16  # records, whose median is the usual loss
_SPREADS = 8  # median absolute deviations above that median, by which a spike stands out
_LEAST_RISE = 0.1  # of that median
_MOST_SPIKES = 5
_BLOW_UP = 10  # times the usual value
_COLUMNS = 200


@dataclass(frozen=True)
class Spike:
    step: int
    loss: float | None  # None if it was not finite
    usual: float | None


@dataclass(frozen=True)
class BlowUp:
    layer: str
    quantity: str
    step: int
    factor: float  # over its usual value


def find_spikes(series: dict[str, Series]) -> list[Spike]:
    """Return the highest few jumps of the training loss, in the order of their steps."""
    loss, worst, where = (series.get(name) for name in ("loss", "worst_loss", "worst_loss_step"))
    if loss is None:
        return []
    peaks = loss
    spikes = []
    if worst and where:  # these cover the steps between two records
        is_finite = np.isin(where.steps, worst.steps)
        spikes = [Spike(int(step), None, None) for step in where.values[~is_finite][:1]]
        peaks = Series(where.values[is_finite], worst.values[np.isin(worst.steps, where.steps)])
    # Each peak is compared with the last full window of records before it, or early on with all of them.
    ends = np.concatenate([np.arange(1, _WINDOW), np.arange(_WINDOW, len(loss.steps) + 1, _WINDOW)])
    ends = ends[ends <= len(loss.steps)]
    early = [np.resize(loss.values[:end], _WINDOW) for end in ends[: _WINDOW - 1]]
    late = loss.values[: len(loss.values) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    windows = np.concatenate([np.array(early).reshape(-1, _WINDOW), late])
    medians = np.median(windows, axis=1)
    spreads = np.median(np.abs(windows - medians[:, None]), axis=1)
    before = loss.steps[ends - 1].searchsorted(peaks.steps) - 1
    rises = peaks.values - medians[before]
    is_spike = (before >= 2) & (rises > np.maximum(_SPREADS * spreads, _LEAST_RISE * np.abs(medians))[before])
    firsts = np.flatnonzero(is_spike & ~np.append(False, is_spike[:-1]))  # of each run of high records
    for index in firsts[np.argsort(-rises[firsts])][:_MOST_SPIKES]:
        spikes.append(
            Spike(int(peaks.steps[index]), float(peaks.values[index]), float(medians[before[index]]))
        )
    return sorted(spikes, key=lambda spike: spike.step)


@dataclass(frozen=True)
class LayerHistory:
    """One quantity of layers.jsonl. A value that was not finite is infinite."""

    layers: list[str]
    steps: Numbers
    values: Numbers  # (steps, layers)

    def drawn(self, share: float) -> dict[str, Any]:
        """Return the powers of ten to draw, which are the highest of each span of steps."""
        count = min(len(self.steps), max(20, int(share * _COLUMNS)))
        firsts = np.linspace(0, len(self.steps), count, endpoint=False).astype(int)
        highest = np.fmax.reduceat(self.values, firsts)
        ceiling = 10 * np.max(highest[np.isfinite(highest)], initial=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            powers = np.log10(np.minimum(highest, ceiling)).round(2)
        rows = [[power if math.isfinite(power) else None for power in row] for row in powers.T.tolist()]
        return {"layers": self.layers, "steps": rounded(self.steps[firsts], 12), "powers": rows}


def read_layers(run: RunDirectory) -> dict[str, LayerHistory]:
    names: dict[str, list[str]] = {}
    rows: dict[str, list[Numbers]] = {}
    for record in journal.records(run.layers_file):
        for quantity in QUANTITIES if is_number(record.get("step")) else ():
            values = record.get(quantity)
            if isinstance(values, dict) and values:
                found = (values.get(name, 0) for name in names.setdefault(quantity, list(values)))
                row = [record["step"], *(value if is_number(value) else math.inf for value in found)]
                rows.setdefault(quantity, []).append(np.array(row, np.float64))
    tables = {quantity: np.stack(own) for quantity, own in rows.items()}
    return {name: LayerHistory(names[name], table[:, 0], table[:, 1:]) for name, table in tables.items()}


def find_blow_ups(histories: dict[str, LayerHistory]) -> list[BlowUp]:
    """Return, for each quantity, the layer in which it first rose tenfold over its recent values.

    A block hands large activations on to the later ones, so of those that rise together the first is named.
    """
    found = []
    for quantity in ("activation_rms", "grad_norm"):
        history = histories.get(quantity)
        if history is None:
            continue
        values = history.values
        for index in range(1, len(values)):
            if (index - 1) % _WINDOW == 0:
                usual = np.median(values[max(0, index - _WINDOW) : index], axis=0)
                usual[usual == 0] = np.nan
            with np.errstate(invalid="ignore"):
                factors = np.nan_to_num(values[index] / usual, nan=0, posinf=np.inf)
            if (factors > _BLOW_UP).any():
                layer = np.argmax(factors > _BLOW_UP if quantity == "activation_rms" else factors)
                found.append(
                    BlowUp(
                        history.layers[layer], QUANTITIES[quantity], int(history.steps[index]), factors[layer]
                    )
                )
                break
    return found
