"""tasks.jsonl: the scores that benchmarks gave a run's checkpoints, a row for each time that they ran."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from launcher.common.errors import UsageError
from launcher.storage import journal
from launcher.storage.claim import refuse_links
from launcher.storage.files import write_atomically
from launcher.storage.rundir import RunDirectory

FORMAT_VERSION = 1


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
    format_version: int = FORMAT_VERSION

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
    for row in journal.rows(run.tasks_file):
        try:
            if row["format_version"] > FORMAT_VERSION:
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
    kept = [row for row in journal.rows(history.tasks_file) if row.get("step", 0) <= step]
    if kept != list(journal.rows(directory.tasks_file)):
        write_atomically(directory.tasks_file, "".join(json.dumps(row) + "\n" for row in kept))


def _known(kind: Any, row: dict[str, Any]) -> Any:
    return kind(**{field.name: row[field.name] for field in fields(kind) if field.name in row})
