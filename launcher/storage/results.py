"""The results that a run stores: its failure, its validation losses and its benchmark scores."""

import fcntl
import json
import os
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from launcher.common.errors import LauncherError, Unavailable, UsageError
from launcher.storage import journal
from launcher.storage.files import Location, digest, refuse_links, write_atomically
from launcher.storage.lock import Lease
from launcher.storage.remote import LeaseLost
from launcher.storage.rundir import Result, RunDirectory, from_known_fields

Scores = dict[int, float]
Answer = dict[str, Any]  # of the model, to one example of a benchmark

TASKS_VERSION = WALL_TIME_VERSION = 1


def record_failure(
    run: RunDirectory, error: LauncherError, earlier: Result | None = None, reached: Result | None = None
) -> None:
    """Write a failure to result.json, unless that holds a better account of it.

    Any rank may call it, and so may the processes that outlive the ranks. The account with the highest
    `Precedence` stays, and of equal ones the first. `reached` says how far the run got. `earlier` is the
    result from before this launch. A run removes that when it starts to train, so if it is still there, it is
    still true.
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
    for record in journal.records(run.metrics_file, having="loss"):
        last = record
    return Result("failed", last.get("step", 0), last.get("loss"), mesh=run.last_start().get("mesh", {}))


def phase_starts(run: RunDirectory) -> list[int]:
    """Return the step after which each phase but the first began."""
    return run.last_start().get("phases", [])


def ranking_starts(run: RunDirectory) -> list[int]:
    """Return the steps after which a new phase, other validation data or another objective began."""
    last = run.last_start()
    return sorted({*last.get("phases", []), *last.get("rankings", [])})


def read_scores(run: RunDirectory) -> Scores:
    """Return the validation losses by step that are comparable with that of the newest checkpoint.

    They come from metrics.jsonl, which a resume cuts and a branch copies.
    """
    rankings = scores_by_ranking(run)
    saved = run.checkpoints()
    if saved:
        return rankings[bisect_left(ranking_starts(run), max(saved))]
    return rankings[-1]


def scores_by_ranking(run: RunDirectory) -> list[Scores]:
    """Return the finite validation losses, in groups of those that compare with each other."""
    starts = ranking_starts(run)
    scores: list[Scores] = [{} for _ in range(len(starts) + 1)]
    for record in journal.records(run.metrics_file, having="eval_loss"):
        with suppress(ValueError, KeyError, TypeError):
            scores[bisect_left(starts, record["step"])][record["step"]] = float(record["eval_loss"])
    return scores


def best_steps(scores: Scores) -> list[int]:
    """Return the steps from the lowest loss to the highest. Of equal ones, the earliest comes first."""
    return sorted(scores, key=lambda step: (scores[step], step))


def evaluations_since_best(scores: Scores, every: int) -> int:
    """Return how many evaluations have followed the best one.

    Only those at multiples of `every` count, so that it makes no difference where a run was stopped.
    """
    regular = {step: loss for step, loss in scores.items() if step % every == 0}
    if not regular:
        return 0
    best = best_steps(regular)[0]
    return sum(step > best for step in regular)


@dataclass(frozen=True)
class TaskScore:
    """One metric of one benchmark task."""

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
    """A line of tasks.jsonl: the scores that one run of the benchmarks gave a checkpoint."""

    step: int
    time: float
    by: Literal["eval", "training"]  # the scores of the latter are in metrics.jsonl too
    settings: dict[str, Any]  # tasks, limit, fewshot, chat and max_length of the `eval` group
    lm_eval: str  # its version
    scores: list[TaskScore]
    format_version: int = TASKS_VERSION
    answers: str | None = None  # the file in task_answers/ that holds the model's answers

    def metrics(self) -> dict[str, float | None]:
        """Return the scores under their names in metrics.jsonl."""
        record = {}
        for score in self.scores:
            record[score.name] = score.value
            if score.stderr is not None:
                record[f"{score.name}_stderr"] = score.stderr
        return record


def read_task_records(run: RunDirectory) -> list[TaskRecord]:
    """Return the records of tasks.jsonl, oldest first, without any that is damaged."""
    records = []
    for record in journal.records(run.tasks_file):
        try:
            if record["format_version"] > TASKS_VERSION:
                raise UsageError(f"{run.tasks_file} is of a newer format; upgrade meshlaunch to read it.")
            scores = [from_known_fields(TaskScore, score) for score in record["scores"]]
            records.append(from_known_fields(TaskRecord, record | {"scores": scores}))
        except (KeyError, TypeError):
            continue
    return records


def add_task_record(run: RunDirectory, record: TaskRecord, answers: Sequence[Answer] = ()) -> None:
    refuse_links(run.tasks_file, run.answers_dir)
    if answers:
        record = replace(
            record, answers=f"step_{record.step:08d}_{digest(record.by, record.settings)[:8]}.jsonl"
        )
        lines = (json.dumps({"version": TASKS_VERSION, **answer}, default=str) + "\n" for answer in answers)
        run.answers_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(run.answers_dir / str(record.answers), "".join(lines))
    with closing(journal.open_journal(run.tasks_file)) as file:
        file.write(json.dumps(asdict(record)) + "\n")
        journal.flush(run.tasks_file)


def adopt_task_records(directory: RunDirectory, history: RunDirectory, step: int) -> None:
    """Give `directory` the records of `history` up to `step`, since later steps are trained anew."""
    kept = [record for record in journal.records(history.tasks_file) if record.get("step", 0) <= step]
    if kept != list(journal.records(directory.tasks_file)):
        write_atomically(directory.tasks_file, "".join(json.dumps(record) + "\n" for record in kept))


def write_wall_time(run: RunDirectory, began: float, seconds: dict[str, float]) -> None:
    """Store the seconds of each activity in the launch that `began` then."""
    launches = _timed_launches(run) | {str(began): {name: round(value, 3) for name, value in seconds.items()}}
    write_atomically(
        run.wall_time_file, json.dumps({"version": WALL_TIME_VERSION, "launches": launches}) + "\n"
    )


def read_wall_time(run: RunDirectory) -> dict[str, float]:
    """Return the seconds of each activity, summed over the run's launches."""
    totals: dict[str, float] = {}
    for seconds in _timed_launches(run).values():
        for name, value in seconds.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def _timed_launches(run: RunDirectory) -> dict[str, dict[str, float]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(run.wall_time_file.read_bytes())["launches"])
    return {}
