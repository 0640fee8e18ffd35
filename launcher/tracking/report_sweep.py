"""The ranking of a sweep's jobs, as a table and as summary.csv."""

import csv
import io
import math
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from launcher.storage import journal
from launcher.storage.files import Location
from launcher.storage.rundir import Result, RunDirectory, write_atomically
from launcher.storage.sweepdir import Manifest


@dataclass(frozen=True)
class Standing:
    place: int | None  # None: the job has no objective to be ranked by
    run: RunDirectory
    values: dict[str, Any]
    status: str
    step: int
    objective: float | None
    reason: str


@dataclass(frozen=True)
class Ranking:
    objective: str
    keys: list[str]
    jobs: list[Standing]  # best first

    @property
    def best(self) -> Standing | None:
        return next((job for job in self.jobs if job.place), None)

    def rows(self) -> list[list[Any]]:
        header = ["rank", self.objective, *self.keys, "status", "step", "job", "reason"]
        body = [
            [
                job.place,
                job.objective,
                *job.values.values(),
                job.status,
                job.step,
                job.run.path.name,
                job.reason,
            ]
            for job in self.jobs
        ]
        return [header, *body]

    def table(self) -> str:
        """For the console, where each failure has already been told in full."""
        rows = [[brief(cell) for cell in row[:-1]] for row in self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def write_csv(self, path: Location) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([_inert(cell) for cell in row] for row in self.rows())
        write_atomically(path, text.getvalue())


def rank_jobs(folder: Location) -> Ranking:
    """Jobs that reached their end, lowest objective first; then the others, in the order of the sweep."""
    manifest = Manifest.read(folder)
    runs = [RunDirectory(folder / job.name) for job in manifest.jobs]
    results = [run.read_result() for run in runs]
    ended = [result for result in results if result and result.exit_status == 0]
    objective = manifest.objective
    if ended and all(result.eval_loss is None for result in ended):
        objective = "loss"
    keys = list(dict.fromkeys(key for job in manifest.jobs for key in job.values))

    standings = []
    for job, run, result in zip(manifest.jobs, runs, results, strict=True):
        known = {**manifest.common, **job.settings, **job.values}
        values, reason = {key: known.get(key) for key in keys}, (result and result.reason) or ""
        standings.append(Standing(None, run, values, *progress(run), objective_of(result, objective), reason))
    ranked = sorted((job for job in standings if job.objective is not None), key=attrgetter("objective"))
    placed = [replace(job, place=place) for place, job in enumerate(ranked, 1)]
    return Ranking(objective, keys, [*placed, *(job for job in standings if job.objective is None)])


def objective_of(result: Result | None, objective: str) -> float | None:
    """None unless the job reached its end: a loss from half-way does not compare."""
    if result and result.exit_status == 0 and is_number(value := getattr(result, objective)):
        return value
    return None


def progress(run: RunDirectory) -> tuple[str, int]:
    """The status and the last step, also of a run that has written no result."""
    if result := run.read_result():
        return result.status, result.step
    steps = (row["step"] for row in journal.rows(run.metrics_file) if is_number(row.get("step")))
    return "unfinished" if run.config_file.exists() else "waiting", max(steps, default=0)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def brief(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.5g}"
    return "".join(letter if letter.isprintable() else " " for letter in str(value))


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
