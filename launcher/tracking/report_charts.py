"""The report's charts, as SVG to put straight into the page."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator

from launcher.tracking.report_series import Series
from launcher.tracking.report_sweep import brief, is_number

COLOURS = ("#0b62d6", "#e8710a", "#1a9850", "#d6336c", "#7048e8", "#0ca6b8", "#a67c00", "#7a4a2b")
FADED = "#b8bec6"
_GREY = "#57606a"

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "meshlaunch",
    "text.parse_math": False,  # a value with dollar signs in it stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FADED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "axes.labelcolor": _GREY,
}


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    unit: str | None = None  # shown with SI prefixes, on an axis from zero
    spans_decades: bool = False


METRICS = (
    Metric("loss", "Loss", spans_decades=True),
    Metric("grad_norm", "Gradient norm", spans_decades=True),
    Metric("lr", "Learning rate"),
    Metric("tokens_per_s", "Throughput (tokens per second)", unit=""),
    Metric("peak_memory_bytes", "Peak memory", unit="B"),
)
HELD_OUT = {
    "eval_loss": Metric("eval_loss", "Held-out loss", spans_decades=True),
    "eval_accuracy": Metric("eval_accuracy", "Held-out token accuracy"),
}


@dataclass(frozen=True)
class Curve:
    series: dict[str, Series]
    resumes: list[int]
    colour: str
    phases: Sequence[int] = ()  # the steps after which they began
    label: str = ""


def over_steps(metric: Metric, curves: Sequence[Curve]) -> str | None:
    """The curves overlaid, the first on top. None if there is no point."""
    series = [curve.series.get(metric.key, Series()).points() for curve in curves]
    if not (values := [value for points in series for _, value in points]):
        return None
    legend = {}
    with _axes() as axes:
        for curve, points in reversed(list(zip(curves, series, strict=True))):
            if points:
                marker = "o" if len(points) < 16 else ""
                (line,) = axes.plot(*zip(*points, strict=True), c=curve.colour, lw=1.4, marker=marker, ms=3.5)
                if curve.label:
                    legend[curve.label] = line
            if worst := curve.series.get(f"worst_{metric.key}", Series()).points():
                axes.plot(*zip(*worst, strict=True), ".", c=curve.colour, ms=3.5, alpha=0.35, gid="worst")
            _mark_starts(axes, curve)
        if legend:
            axes.legend(list(legend.values())[::-1], list(legend)[::-1], frameon=False, fontsize=8)
        axes.set_xlabel("step")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if metric.spans_decades and _is_wide(values, 20):  # or one diverged job flattens all the others
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(_tick))
        if metric.unit is not None:
            axes.set_ylim(0, 1.1 * max(values) or 1)
            axes.yaxis.set_major_formatter(EngFormatter(metric.unit))
        return _svg(axes)


def against_key(key: str, objective: str, points: Sequence[tuple[Any, float, str]]) -> str:
    """One dot for each (value, objective, colour): on a number line if every value is a number."""
    values, scores, colours = zip(*reversed(points), strict=True)
    with _axes() as axes:
        if all(map(is_number, values)):
            places = list(values)
            if _is_wide(values, 9):
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter(FuncFormatter(_tick))
            if len(ticks := sorted(set(values))) <= 6 and all(float(f"{v:.3g}") == v for v in ticks):
                axes.set_xticks(ticks, [brief(tick) for tick in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            names = sorted({brief(value) for value in values})
            places = [names.index(brief(value)) for value in values]
            labels = [name if len(name) <= 24 else f"…{name[-23:]}" for name in names]
            axes.set_xticks(range(len(names)), labels, rotation=20 if len("".join(labels)) > 50 else 0)
            axes.set_xlim(-0.5, len(names) - 0.5)
        axes.scatter(places, scores, c=colours, s=42)
        axes.set(xlabel=key, ylabel=objective)
        return _svg(axes)


def _mark_starts(axes: Axes, curve: Curve) -> None:
    for step in sorted(set(curve.resumes) - set(curve.phases)):
        axes.axvline(step, color=curve.colour, lw=0.9, ls="--", alpha=0.7, gid="resume")
    for number, step in enumerate(curve.phases, 2):
        axes.axvline(step, color=_GREY, lw=0.9, gid="phase")
        axes.text(step, 1.01, str(number), transform=axes.get_xaxis_transform(), color=_GREY, ha="center")


@contextmanager
def _axes() -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(4.4, 2.7), layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    if axes.get_yscale() == "log":
        axes.yaxis.set_minor_locator(NullLocator())
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _is_wide(values: Sequence[float], ratio: float) -> bool:
    return min(values) > 0 and max(values) > ratio * min(values)


def _tick(value: float, _: int) -> str:
    return f"{value:g}"
