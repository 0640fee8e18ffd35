"""tasks.jsonl: the scores that benchmarks gave a run's checkpoints, a row for each time that they ran."""

import fcntl
import json
import os
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from launcher.common import progress
from launcher.common.errors import LauncherError, Unavailable, UsageError
from launcher.storage import journal
from launcher.storage.files import Location, write_atomically
from launcher.storage.lock import Lease
from launcher.storage.remote import LeaseLost
from launcher.storage.rundir import Result, RunDirectory, read_records, refuse_links

Scores = dict[int, float]

TASKS_VERSION = 1


def record_failure(
    run: RunDirectory, error: LauncherError, earlier: Result | None = None, reached: Result | None = None
) -> None:
    """`earlier` is the result that was there before this start, and `reached` says how far the run got.

    A run removes its old result when it starts to train. So if `earlier` is still there, it is still true.
    """
    if isinstance(error, LeaseLost):
        return
    with suppress(OSError, Unavailable, LeaseLost):  # a full disk or an outage must not hide the cause
        if Lease(run.path).is_anothers():  # a successor has begun by the time that a launcher tells
            return
        run.path.mkdir(parents=True, exist_ok=True)
        with _one_at_a_time(run.path):
            stored = run.read_result()
            if stored and (stored == earlier or stored.precedence >= error.precedence):
                return
            reached = reached or _last_logged(run)
            if isinstance(error, Unavailable):
                reached = replace(reached, status="stopped", preempted=True)
            run.write_result(
                replace(reached, reason=str(error), precedence=int(error.precedence), failed_at=time.time())
            )


@contextmanager
def _one_at_a_time(folder: Location) -> Iterator[None]:
    """Lock the folder, if its file system can. A rank's death makes several processes report at once."""
    with ExitStack() as stack:
        if isinstance(folder, Path):
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _last_logged(run: RunDirectory) -> Result:
    last: dict[str, Any] = {}
    for row in journal.records(run.metrics_file):
        if "loss" in row:
            last = row
    start = [{}, *read_records(run.starts_file)][-1]
    return Result("failed", last.get("step", 0), last.get("loss"), mesh=start.get("mesh", {}))


def phase_starts(run: RunDirectory) -> list[int]:
    """For each phase after the first, the step after which it began."""
    return [{}, *read_records(run.starts_file)][-1].get("phases", [])


def ranking_starts(run: RunDirectory) -> list[int]:
    """Return the steps after which a new phase, other validation data or another objective began."""
    last = [{}, *read_records(run.starts_file)][-1]
    return sorted({*last.get("phases", []), *last.get("rankings", [])})


def read_scores(run: RunDirectory) -> Scores:
    """Return the validation losses that compare with that of the newest checkpoint."""
    rankings = scores_by_ranking(run)
    if saved := run.checkpoints():
        return rankings[bisect_left(ranking_starts(run), max(saved))]
    return rankings[-1]


def scores_by_ranking(run: RunDirectory) -> list[Scores]:
    """Return the finite validation losses, in groups of those that compare with each other."""
    starts = ranking_starts(run)
    scores: list[Scores] = [{} for _ in range(len(starts) + 1)]
    for line in journal.lines(run.metrics_file):
        progress.tick()
        if b'"eval_loss"' in line:  # which spares parsing the rows of training
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                scores[bisect_left(starts, row["step"])][row["step"]] = float(row["eval_loss"])
    return scores


def best_steps(scores: Scores) -> list[int]:
    """The best first, and of equal ones the earliest."""
    return sorted(scores, key=lambda step: (scores[step], step))


def evaluations_since_best(scores: Scores, every: int) -> int:
    """Of those at multiples of `every`, so that where a run was stopped makes no difference."""
    regular = {step: loss for step, loss in scores.items() if step % every == 0}
    return sum(step > best for best in best_steps(regular)[:1] for step in regular)


@dataclass(frozen=True)
class TaskScore:
    task: str  # or a group of tasks
    metric: str  # followed by `/FILTER` where the task has named filters
    value: float | None  # None if it is not finite
    stderr: float | None = None
    samples: int | None = None
    fewshot: int | None = None
    higher_is_better: bool | None = None

    @property
    def name(self) -> str:
        return f"task/{self.task}/{self.metric}"


@dataclass(frozen=True)
class TaskRecord:
    step: int
    time: float
    by: Literal["eval", "training"]  # the scores of the latter are in metrics.jsonl too
    settings: dict[str, Any]  # tasks, limit, fewshot, chat and max_length of the `eval` group
    lm_eval: str  # its version
    scores: list[TaskScore]
    format_version: int = TASKS_VERSION

    def metrics(self) -> dict[str, float | None]:
        """As a row of metrics.jsonl has them."""
        row = {}
        for score in self.scores:
            row[score.name] = score.value
            if score.stderr is not None:
                row[f"{score.name}_stderr"] = score.stderr
        return row


def read_task_records(run: RunDirectory) -> list[TaskRecord]:
    """Oldest first, less any that is damaged."""
    records = []
    for row in journal.records(run.tasks_file):
        try:
            if row["format_version"] > TASKS_VERSION:
                raise UsageError(f"{run.tasks_file} is of a newer format; upgrade meshlaunch to read it.")
            scores = [_known(TaskScore, score) for score in row["scores"]]
            records.append(_known(TaskRecord, row | {"scores": scores}))
        except (KeyError, TypeError):
            continue
    return records


def add_task_record(run: RunDirectory, record: TaskRecord) -> None:
    refuse_links(run.tasks_file)
    with closing(journal.open_journal(run.tasks_file)) as file:
        file.write(json.dumps(asdict(record)) + "\n")
        journal.flush(run.tasks_file)


def adopt_task_records(directory: RunDirectory, history: RunDirectory, step: int) -> None:
    """Leave `directory` with the records of `history` up to `step`, since later steps are taken anew."""
    kept = [row for row in journal.records(history.tasks_file) if row.get("step", 0) <= step]
    if kept != list(journal.records(directory.tasks_file)):
        write_atomically(directory.tasks_file, "".join(json.dumps(row) + "\n" for row in kept))


def _known(kind: Any, row: dict[str, Any]) -> Any:
    return kind(**{field.name: row[field.name] for field in fields(kind) if field.name in row})
