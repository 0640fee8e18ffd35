"""`report DIR`: one self-contained page for a run or a sweep, finished or not."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle, repeat
from pathlib import Path
from typing import Any

import jinja2

from launcher.common.errors import UsageError
from launcher.config.mesh import DIMENSIONS
from launcher.config.parse import flatten
from launcher.storage import journal
from launcher.storage.files import Location, write_atomically
from launcher.storage.results import TaskScore, best_steps, phase_starts, read_scores, read_task_records
from launcher.storage.rundir import RunDirectory, locate, read_records, read_stored_config
from launcher.storage.secrets import without_passwords
from launcher.storage.sweepdir import Manifest
from launcher.tracking.report_charts import (
    COLOURS,
    FADED,
    HELD_OUT,
    METRICS,
    Curve,
    Metric,
    against_key,
    over_steps,
)
from launcher.tracking.report_series import Series
from launcher.tracking.report_sweep import brief, is_number, progress, rank_jobs
from launcher.tracking.sinks import FIELDS

_SHOWN_PER_DIMENSION = 4

Chart = tuple[str, str | None]  # a title, and the SVG if there is anything to draw


@dataclass(frozen=True)
class Box:
    """A part of the mesh: its parts along `dimension`, or one rank. None stands for parts left out."""

    dimension: str = ""
    inside: tuple["Box | None", ...] = ()
    rank: int = 0


def write_report(folder: Location) -> Location:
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
    curve, result = _curve(run, COLOURS[0]), run.read_result()
    status, step = progress(run)
    latest = {key: series.latest for key, series in curve.series.items()}
    starts = [(f"from step {row.get('step')}", row.get("mesh")) for row in read_records(run.starts_file)]
    config = {}
    with suppress(UsageError):
        config = flatten(without_passwords(read_stored_config(run.path)))
    facts = {"status": status, "step": step, "epoch": latest.get("epoch"), "tokens": latest.get("tokens")}
    facts |= {"loss": latest.get("loss"), "held-out loss": latest.get("eval_loss")}
    if scores := read_scores(run):
        best = best_steps(scores)[0]
        facts |= {"best step": best, "its held-out loss": scores[best]}
    return {
        "facts": facts,
        "reason": result and result.reason,
        **_sections([curve]),
        "tasks": _task_scores([run]),
        "meshes": _meshes(starts),
        "config": config,
    }


def _sweep_page(folder: Location) -> dict[str, Any]:
    ranking = rank_jobs(folder)
    jobs = list(zip(ranking.jobs, chain(COLOURS, repeat(FADED)), strict=False))
    curves = [_curve(job.run, colour) for job, colour in jobs]
    scored = [(job, job.objective, colour) for job, colour in jobs if job.objective is not None]
    scatters = [
        (key, against_key(key, ranking.objective, [(job.values[key], y, c) for job, y, c in scored]))
        for key in (ranking.keys if scored else ())
    ]
    used = [
        (job.run.path.name, row.get("mesh")) for job, _ in jobs for row in read_records(job.run.starts_file)
    ]
    statuses = [job.status for job in ranking.jobs]
    best = {f"best {ranking.objective}": ranking.best and ranking.best.objective}
    return {
        "facts": {"jobs": len(jobs), **{status: statuses.count(status) for status in statuses}, **best},
        "ranking": ranking,
        "jobs": jobs,
        "scatters": scatters,
        **_sections(curves),
        "tasks": _task_scores([job.run for job in ranking.jobs]),
        "meshes": _meshes(used),
    }


def _sections(curves: list[Curve]) -> dict[str, Any]:
    """The trainer's own metrics, and then each that the objective or a user's code logged."""
    names = sorted({name for curve in curves for name in curve.series} - set(FIELDS))
    scored = [name for name in names if name.startswith("eval_")]
    others = [Metric(name, name) for name in names if not name.startswith(("eval_", "task/"))]
    return {
        "resumed": any(set(curve.resumes) - set(curve.phases) for curve in curves),
        "phased": any(curve.phases for curve in curves),
        "charts": [(metric.title, over_steps(metric, curves)) for metric in (*METRICS, *others)],
        "held_out": _held_out_charts(["eval_loss", *scored], curves),
    }


def _held_out_charts(names: list[str], curves: list[Curve]) -> list[Chart]:
    """A run's named sets share the chart of their metric. In a sweep the colours are the jobs'."""
    sets: dict[str, list[str]] = {}
    for name in names:
        sets.setdefault(name.partition("/")[0], []).append(name)
    charts = []
    for key, members in sets.items():
        metric = HELD_OUT.get(key, Metric(key, key))
        if len(curves) == 1 and members != [key]:
            charts.append((metric.title, over_steps(metric, _by_set(curves[0], key, members))))
            continue
        for name in members:
            title = metric.title + name.removeprefix(key).replace("/", ": ", 1)
            charts.append((title, over_steps(replace(metric, key=name), curves)))
    return charts


def _by_set(curve: Curve, key: str, names: list[str]) -> list[Curve]:
    lines = [
        Curve({key: curve.series.get(name, Series())}, [], colour, (), name.partition("/")[2] or "overall")
        for name, colour in zip(names, cycle(COLOURS))
    ]
    return [replace(lines[0], resumes=curve.resumes, phases=curve.phases), *lines[1:]]


def _task_scores(runs: list[RunDirectory]) -> list[tuple[str, int, TaskScore]]:
    return [
        (run.path.name, record.step, score)
        for run in runs
        for record in read_task_records(run)
        for score in record.scores
    ]


def _curve(run: RunDirectory, colour: str) -> Curve:
    series: defaultdict[str, Series] = defaultdict(Series)
    for row in journal.records(run.metrics_file):
        if is_number(row.get("step")):
            for name, value in row.items():
                series[name].add(row["step"], value)
    resumes = [step for row in read_records(run.starts_file) if is_number(step := row.get("step")) and step]
    return Curve(dict(series), resumes, colour, phase_starts(run))


def _meshes(uses: list[tuple[str, Any]]) -> list[tuple[dict[str, int], Box, list[str]]]:
    """Each different mesh once: its degrees above one, its drawing, and who used it."""
    users: dict[tuple[tuple[str, int], ...], dict[str, None]] = {}
    for user, mesh in uses:
        if isinstance(mesh, dict):
            degrees = tuple((name, n) for name in DIMENSIONS if type(n := mesh.get(name)) is int and n > 1)
            users.setdefault(degrees, {})[user] = None
    return [(dict(degrees), _box(degrees), list(names)) for degrees, names in users.items()]


def _box(degrees: tuple[tuple[str, int], ...], first_rank: int = 0) -> Box:
    if not degrees:
        return Box(rank=first_rank)
    (name, size), inner = degrees[0], degrees[1:]
    stride = math.prod(degree for _, degree in inner)
    shown = range(size) if size <= _SHOWN_PER_DIMENSION else (0, 1, None, size - 1)
    return Box(name, tuple(None if i is None else _box(inner, first_rank + i * stride) for i in shown))
