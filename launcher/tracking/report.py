"""The `report` command: one self-contained HTML page for a run or a sweep, finished or not."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle, repeat
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator

from launcher.common.errors import UsageError
from launcher.config.mesh import DIMENSIONS
from launcher.config.parse import flatten
from launcher.storage import journal
from launcher.storage.files import Location, write_atomically
from launcher.storage.results import TaskScore, best_steps, phase_starts, read_scores, read_task_records
from launcher.storage.rollouts import read_rollouts
from launcher.storage.rundir import RunDirectory, locate, read_records, read_stored_config
from launcher.storage.secrets import without_passwords
from launcher.storage.sweepdir import Manifest
from launcher.tracking.ranking import brief, is_number, rank_jobs, status_and_step
from launcher.tracking.sinks import FIELDS

Point = tuple[float, float]  # the value and then the step, so that points compare by value
Chart = tuple[str, str | None]  # a title, and the SVG if there is anything to draw

_SPANS = 1024  # more than a chart has pixels
_GROUPS_SHOWN, _SAMPLES_SHOWN = 3, 8  # of a step's rollouts, and of each group
_SHOWN_PER_DIMENSION = 4  # of a mesh
_COLOURS = ("#0b62d6", "#e8710a", "#1a9850", "#d6336c", "#7048e8", "#0ca6b8", "#a67c00", "#7a4a2b")
_FADED = "#b8bec6"
_GREY = "#57606a"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "meshlaunch",
    "text.parse_math": False,  # a value with dollar signs in it stays text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FADED,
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
    """How to chart one metric."""

    key: str
    title: str
    unit: str | None = None  # shown with SI prefixes, on an axis from zero
    spans_decades: bool = False


_TRAINING_METRICS = (
    Metric("loss", "Loss", spans_decades=True),
    Metric("grad_norm", "Gradient norm", spans_decades=True),
    Metric("lr", "Learning rate"),
    Metric("tokens_per_s", "Throughput (tokens per second)", unit=""),
    Metric("peak_memory_bytes", "Peak memory", unit="B"),
)
_VALIDATION_METRICS = {
    "eval_loss": Metric("eval_loss", "Held-out loss", spans_decades=True),
    "eval_accuracy": Metric("eval_accuracy", "Held-out token accuracy"),
    "eval_reward": Metric("eval_reward", "Validation reward"),
}


class Series:
    """One metric over the steps of a run, in memory that does not grow with them.

    It keeps the lowest and the highest point of each span of records, so that no spike is lost.
    """

    def __init__(self) -> None:
        self.latest: Any = None
        self.spans: list[tuple[Point, Point]] = []
        self.ends: list[Point] = []  # the first point and the last
        self.width, self.count = 1, 0

    def add(self, step: float, value: Any) -> None:
        self.latest = value
        if not is_number(value):
            return
        point = (value, step)
        self.ends[1:] = [point]
        if self.count % self.width:
            low, high = self.spans[-1]
            self.spans[-1] = min(low, point), max(high, point)
        else:
            if len(self.spans) == _SPANS:
                pairs = zip(self.spans[::2], self.spans[1::2], strict=True)
                self.spans = [(min(*left, *right), max(*left, *right)) for left, right in pairs]
                self.width *= 2
            self.spans.append((point, point))
        self.count += 1

    def points(self) -> list[tuple[float, float]]:
        """Return the (step, value) pairs that are kept, in the order of the steps."""
        return sorted({(step, value) for span in (*self.spans, self.ends) for value, step in span})


@dataclass(frozen=True)
class Curve:
    """The metrics of one run, and how to draw them."""

    series: dict[str, Series]
    resumes: list[int]
    colour: str
    phases: Sequence[int] = ()  # the steps after which they began
    label: str = ""


@dataclass(frozen=True)
class Box:
    """A box in the drawing of a mesh: one rank, or the boxes along `dimension`. None stands for a gap."""

    dimension: str = ""
    inside: tuple["Box | None", ...] = ()
    rank: int = 0


def write_report(folder: Location) -> Location:
    """Write report.html into the folder of a run or a sweep, and return its path."""
    if Manifest.file(folder).exists():
        page = _sweep_page(folder)
    else:
        run, _ = locate(folder)
        folder, page = run.path, _run_page(run)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["brief"] = brief
    template = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8"))
    path = folder / "report.html"
    try:
        write_atomically(path, template.render(name=folder.resolve().name, **page))
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error.strerror}); report on a copy.") from None
    return path


def _run_page(run: RunDirectory) -> dict[str, Any]:
    curve, result = _curve(run, _COLOURS[0]), run.read_result()
    status, step = status_and_step(run)
    latest = {key: series.latest for key, series in curve.series.items()}
    launches = [(f"from step {one.get('step')}", one.get("mesh")) for one in read_records(run.starts_file)]
    config = {}
    with suppress(UsageError):
        config = flatten(without_passwords(read_stored_config(run.path)))
    facts = {"status": status, "step": step, "epoch": latest.get("epoch"), "tokens": latest.get("tokens")}
    facts |= {"loss": latest.get("loss"), "held-out loss": latest.get("eval_loss")}
    scores = read_scores(run)
    if scores:
        best = best_steps(scores)[0]
        facts |= {"best step": best, "its held-out loss": scores[best]}
        if "eval_reward" in latest:  # then the validation loss is only its negative
            facts |= {
                "held-out loss": None,
                "its held-out loss": None,
                "its validation reward": -scores[best],
            }
    facts["reward"] = latest.get("reward")
    return {
        "facts": facts,
        "reason": result and result.reason,
        **_sections([curve]),
        "groups": _sample_groups(run),
        "tasks": _task_scores([run]),
        "meshes": _meshes(launches),
        "config": config,
    }


def _sweep_page(folder: Location) -> dict[str, Any]:
    ranking = rank_jobs(folder)
    jobs = list(zip(ranking.jobs, chain(_COLOURS, repeat(_FADED)), strict=False))
    curves = [_curve(job.run, colour) for job, colour in jobs]
    scored = [(job, job.objective, colour) for job, colour in jobs if job.objective is not None]
    scatters = [
        (key, _scatter_chart(key, ranking.objective, [(job.values[key], y, c) for job, y, c in scored]))
        for key in (ranking.keys if scored else ())
    ]
    runs = [job.run for job in ranking.jobs]
    used = [(run.path.name, one.get("mesh")) for run in runs for one in read_records(run.starts_file)]
    statuses = [job.status for job in ranking.jobs]
    best = {f"best {ranking.objective}": ranking.best and ranking.best.objective}
    return {
        "facts": {"jobs": len(jobs), **{status: statuses.count(status) for status in statuses}, **best},
        "ranking": ranking,
        "jobs": jobs,
        "scatters": scatters,
        **_sections(curves),
        "tasks": _task_scores(runs),
        "meshes": _meshes(used),
    }


def _sections(curves: list[Curve]) -> dict[str, Any]:
    """Return the page's charts: of the trainer's own metrics, and of those that other code logged."""
    names = sorted({name for curve in curves for name in curve.series} - set(FIELDS))
    scored = [name for name in names if name.startswith("eval_")]
    others = [Metric(name, name) for name in names if not name.startswith(("eval_", "task/"))]
    metrics = [*_TRAINING_METRICS, *others]
    metrics.sort(key=lambda metric: metric.key.partition("/")[0] != "reward")
    return {
        "resumed": any(set(curve.resumes) - set(curve.phases) for curve in curves),
        "phased": any(curve.phases for curve in curves),
        "charts": [(metric.title, _line_chart(metric, curves)) for metric in metrics],
        "validation": _validation_charts(
            scored if "eval_reward" in scored else ["eval_loss", *scored], curves
        ),
    }


def _validation_charts(names: list[str], curves: list[Curve]) -> list[Chart]:
    """Chart the validation metrics. One run's named sets share a chart, and a sweep has one for each set."""
    sets: dict[str, list[str]] = {}
    for name in names:
        sets.setdefault(name.partition("/")[0], []).append(name)
    charts = []
    for key, members in sets.items():
        metric = _VALIDATION_METRICS.get(key, Metric(key, key))
        if len(curves) == 1 and members != [key]:
            charts.append((metric.title, _line_chart(metric, _by_set(curves[0], key, members))))
            continue
        for name in members:
            title = metric.title + name.removeprefix(key).replace("/", ": ", 1)
            charts.append((title, _line_chart(replace(metric, key=name), curves)))
    return charts


def _by_set(curve: Curve, key: str, names: list[str]) -> list[Curve]:
    """Split a run's curve into one for each of its validation sets."""
    lines = [
        Curve({key: curve.series.get(name, Series())}, [], colour, (), name.partition("/")[2] or "overall")
        for name, colour in zip(names, cycle(_COLOURS))
    ]
    return [replace(lines[0], resumes=curve.resumes, phases=curve.phases), *lines[1:]]


def _sample_groups(run: RunDirectory) -> list[tuple[int, list[dict[str, Any]]]]:
    """Return the step and the samples of a few groups, from the latest and the earliest saved rollouts."""
    steps, groups = list(run.rollout_files()), []
    for step in dict.fromkeys(steps[-1:] + steps[:1]):
        with suppress(UsageError):  # a running job may have replaced the file
            samples = read_rollouts(run, step)
            for place in range(_GROUPS_SHOWN):
                if group := [sample for sample in samples if sample.get("place") == place]:
                    groups.append((step, group[:_SAMPLES_SHOWN]))
    return groups


def _task_scores(runs: list[RunDirectory]) -> list[tuple[str, int, TaskScore]]:
    return [
        (run.path.name, record.step, score)
        for run in runs
        for record in read_task_records(run)
        for score in record.scores
    ]


def _curve(run: RunDirectory, colour: str) -> Curve:
    series: defaultdict[str, Series] = defaultdict(Series)
    for record in journal.records(run.metrics_file):
        if is_number(record.get("step")):
            for name, value in record.items():
                series[name].add(record["step"], value)
    first_steps = [launch.get("step") for launch in read_records(run.starts_file)]
    resumes: list[Any] = [step for step in first_steps if is_number(step) and step]
    return Curve(dict(series), resumes, colour, phase_starts(run))


def _meshes(uses: list[tuple[str, Any]]) -> list[tuple[dict[str, int], Box, list[str]]]:
    """Return each distinct mesh once, with its degrees above 1, its drawing, and who used it."""
    users: dict[tuple[tuple[str, int], ...], dict[str, None]] = {}
    for user, mesh in uses:
        if isinstance(mesh, dict):
            degrees = tuple((d, mesh[d]) for d in DIMENSIONS if type(mesh.get(d)) is int and mesh[d] > 1)
            users.setdefault(degrees, {})[user] = None
    return [(dict(degrees), _box(degrees), list(names)) for degrees, names in users.items()]


def _box(degrees: tuple[tuple[str, int], ...], first_rank: int = 0) -> Box:
    if not degrees:
        return Box(rank=first_rank)
    (name, size), inner = degrees[0], degrees[1:]
    stride = math.prod(degree for _, degree in inner)
    shown = range(size) if size <= _SHOWN_PER_DIMENSION else (0, 1, None, size - 1)
    return Box(name, tuple(None if i is None else _box(inner, first_rank + i * stride) for i in shown))


def _line_chart(metric: Metric, curves: Sequence[Curve]) -> str | None:
    """Return an SVG of a metric over the steps, with the first curve on top. None if it has no points."""
    series = [curve.series.get(metric.key, Series()).points() for curve in curves]
    values = [value for points in series for _, value in points]
    if not values:
        return None
    legend = {}
    with _axes() as axes:
        for curve, points in reversed(list(zip(curves, series, strict=True))):
            if points:
                marker = "o" if len(points) < 16 else ""
                (line,) = axes.plot(*zip(*points, strict=True), c=curve.colour, lw=1.4, marker=marker, ms=3.5)
                if curve.label:
                    legend[curve.label] = line
            worst = curve.series.get(f"worst_{metric.key}", Series()).points()
            if worst:
                axes.plot(*zip(*worst, strict=True), ".", c=curve.colour, ms=3.5, alpha=0.35, gid="worst")
            _mark_resumes_and_phases(axes, curve)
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


def _scatter_chart(key: str, objective: str, points: Sequence[tuple[Any, float, str]]) -> str:
    """Return an SVG of a sweep's metric against one swept key. Each point is (value, metric, colour)."""
    values, scores, colours = zip(*reversed(points), strict=True)
    with _axes() as axes:
        if all(map(is_number, values)):
            places = list(values)
            if _is_wide(values, 9):
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter(FuncFormatter(_tick))
            ticks = sorted(set(values))
            if len(ticks) <= 6 and all(float(f"{v:.3g}") == v for v in ticks):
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


def _mark_resumes_and_phases(axes: Axes, curve: Curve) -> None:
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
