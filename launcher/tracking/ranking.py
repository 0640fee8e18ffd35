"""Ranking the jobs of a sweep, by a metric that means the same in all of them."""

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from launcher.common.errors import UsageError
from launcher.config.step import DISTILL_KEYS
from launcher.storage import journal
from launcher.storage.files import Location, write_atomically
from launcher.storage.rundir import Result, RunDirectory
from launcher.storage.sweepdir import Entry, Manifest, changed_input

_ACCURACY, _REWARD = "eval_reward_accuracy", "eval_reward"
# In the order in which sweep.objective=auto tries them.
METRICS = ("eval_loss", "eval_cross_entropy", "eval_bits_per_byte", _ACCURACY, _REWARD, "loss")
MAXIMISED = (_ACCURACY, _REWARD)
TOKENIZER_KEYS = (
    "data.tokenizer",
    "model.path",
    "model.revision",
    "data.chat_template",
    "data.special_tokens",
)
_OBJECTIVES_THAT_LOG = {
    "eval_cross_entropy": {"lm", "distill", "custom"},
    "eval_bits_per_byte": {"lm"},
    _ACCURACY: {"dpo"},
    _REWARD: {"grpo"},
}
_READING_KEYS = (
    *("data.subset", "data.revision", "data.field", "data.prompt_field", "data.completion_field"),
    *("data.text_unit", "data.encoding", "data.token_dtype", "data.eos_id", "data.eos_token"),
    *("data.columns", "data.ignore_columns", "data.ignore_files"),
)
_SOURCE_KEYS = ("data.source", "data.path", "data.mix", "data.split")
_SPLITTING_KEYS = ("data.eval_fraction", "data.eval_max_tokens", "data.eval_seed", "data.streaming")
_LOSS_KEYS = (
    *("objective.name", "objective.loss", "objective.beta", "objective.gamma", "objective.target"),
    *(f"objective.{key}" for key in DISTILL_KEYS),
    *("teacher.path", "teacher.revision", "teacher.quantize"),
)
_REWARD_KEYS = ("objective.rewards", "rollout.target")
_UNRANKED = "add sweep.objective=none to run them without a ranking"


@dataclass(frozen=True)
class RankedJob:
    """One job's line in a ranking."""

    place: int | None  # None: the job has no objective to be ranked by
    run: RunDirectory
    values: dict[str, Any]
    status: str
    step: int
    objective: float | None
    reason: str


@dataclass(frozen=True)
class Ranking:
    """The jobs of a sweep in order, with the metric that ranks them and the keys in which they differ."""

    objective: str
    keys: list[str]
    jobs: list[RankedJob]  # best first
    notes: dict[str, str]  # by a job's name: why it has no rank, though it may have ended

    @property
    def best(self) -> RankedJob | None:
        return next((job for job in self.jobs if job.place), None)

    def rows(self) -> list[list[Any]]:
        header = ["rank", self.objective, *self.keys, "status", "step", "job", "reason"]
        rows: list[list[Any]] = [header]
        for job in self.jobs:
            values, name = job.values.values(), job.run.path.name
            rows.append([job.place, job.objective, *values, job.status, job.step, name, job.reason])
        return rows

    def table(self) -> str:
        """Return the ranking as text, without the reasons: the console has already shown each failure."""
        return as_table([row[:-1] for row in self.rows()])

    def write_csv(self, path: Location) -> None:
        write_csv(path, self.rows())


@dataclass(frozen=True)
class Scoring:
    """The facts about a job that decide whether its metrics compare with another's."""

    settings: dict[str, Any]  # by dotted key
    tokenizer: str  # equal for jobs that tokenise alike
    is_validated: bool
    stopped_at: int | None = None  # by train.stop_at
    validation_tokens: int | None = None  # None if they have not been counted

    def get(self, key: str) -> Any:
        return self.settings.get(key)

    @property
    def objective(self) -> str:
        return self.get("objective.name") or "lm"


@dataclass(frozen=True)
class Outcome:
    """The result and the last metrics of one job of a sweep."""

    run: RunDirectory
    result: Result | None
    scoring: Scoring | None  # None unless it reached its end: a loss from half-way does not compare
    metrics: dict[str, Any]  # of its last step
    changed: str | None  # an input that was edited after the job had read it

    def value(self, metric: str) -> float | None:
        value = self.metrics.get(metric)
        return value if is_number(value) else None


def rank_jobs(folder: Location) -> Ranking:
    """List the jobs that compare with the last command's, best first, and then the others in their order."""
    manifest = Manifest.read(folder)
    if manifest.objective not in ("auto", "none", *METRICS):
        raise UsageError(f"{Manifest.file(folder)} is damaged (its objective); restore it from a copy.")
    outcomes = [outcome_of(folder, manifest, entry) for entry in manifest.jobs]
    metric, notes = _comparable_jobs(manifest, outcomes)
    keys = list(dict.fromkeys(key for job in manifest.jobs for key in job.values))

    jobs = []
    for entry, outcome in zip(manifest.jobs, outcomes, strict=True):
        known = {**manifest.common, **entry.settings, **entry.values}
        values = {key: known.get(key) for key in keys}
        is_ranked = outcome.scoring and entry.name not in notes and manifest.objective != "none"
        value = outcome.value(metric) if is_ranked else None
        reason = notes.get(entry.name) or (outcome.result and outcome.result.reason) or ""
        jobs.append(RankedJob(None, outcome.run, values, *status_and_step(outcome.run), value, reason))
    ranked = [job for job in jobs if job.objective is not None]
    ranked.sort(key=attrgetter("objective"), reverse=metric in MAXIMISED)
    placed = [replace(job, place=place) for place, job in enumerate(ranked, 1)]
    return Ranking(metric, keys, [*placed, *(job for job in jobs if job.objective is None)], notes)


def outcome_of(folder: Location, manifest: Manifest, entry: Entry) -> Outcome:
    run = RunDirectory(folder / entry.name)
    result, changed = run.read_result(), changed_input(entry.inputs, manifest.inputs)
    if result is None or result.exit_status:
        return Outcome(run, result, None, {}, changed)
    metrics: dict[str, Any] = {}
    for record in journal.records(run.metrics_file, having="eval_loss"):
        if record.get("step") == result.step:
            metrics = record
    metrics |= {"eval_loss": result.eval_loss, "loss": result.loss}
    scoring = replace(
        scoring_of(entry, manifest.jobs),
        is_validated=result.eval_loss is not None,
        stopped_at=result.step if result.status == "stopped" else None,
        validation_tokens=metrics["eval_tokens"] if is_number(metrics.get("eval_tokens")) else None,
    )
    if scoring.objective == "lm":
        metrics["eval_cross_entropy"] = result.eval_loss
    return Outcome(run, result, scoring, metrics, changed)


def scoring_of(entry: Entry, others: Sequence[Entry] = ()) -> Scoring:
    """Describe a job from its settings alone. If it has no hash of its tokenizer, use a similar job's."""

    def names(job: Entry) -> str:
        return json.dumps([job.settings.get(key) or None for key in TOKENIZER_KEYS])

    settings = entry.settings
    alike = (job.tokenizer for job in (entry, *others) if job.tokenizer and names(job) == names(entry))
    is_named = any(settings.get(f"data.eval_{name}") for name in ("path", "split", "sets"))
    return Scoring(settings, next(alike, names(entry)), is_named or settings.get("data.eval_fraction") != 0)


def _comparable_jobs(manifest: Manifest, outcomes: Sequence[Outcome]) -> tuple[str, dict[str, str]]:
    """Return the metric to rank by, and the reason for each job that it cannot rank."""
    notes = {job.run.path.name: f"Not ranked: {job.changed} has changed." for job in outcomes if job.changed}
    ended = {job.run.path.name: (job, job.scoring) for job in outcomes if job.scoring and not job.changed}
    fallback = manifest.objective if manifest.objective in METRICS else "eval_loss"
    if not ended or manifest.objective == "none":
        return fallback, notes
    everyone = [scoring for _, scoring in ended.values()]
    with suppress(UsageError):
        metric = choose_metric(everyone, manifest.objective)
        if all(job.value(metric) is not None for job, _ in ended.values()):
            return metric, notes

    latest = [scoring for name, (_, scoring) in ended.items() if name in manifest.latest] or everyone
    furthest = max(scoring.stopped_at or math.inf for scoring in latest)
    group = [scoring for scoring in latest if (scoring.stopped_at or math.inf) == furthest]
    try:
        metric = choose_metric(group, manifest.objective)
    except UsageError as error:
        return fallback, notes | dict.fromkeys(ended, str(error))
    for name, (job, scoring) in ended.items():
        cause = obstacle([*group, scoring], metric)
        if cause:
            notes[name] = f"Not ranked with the others, because {cause}."
        elif job.value(metric) is None:
            notes[name] = f"Not ranked: it has no {metric}."
    return metric, notes


def status_and_step(run: RunDirectory) -> tuple[str, int]:
    """Return a run's status and last step, even if it has written no result."""
    result = run.read_result()
    if result:
        return result.status, result.step
    step = journal.last_record(run.metrics_file, having="step").get("step")
    return "unfinished" if run.config_file.exists() else "waiting", step if isinstance(step, int) else 0


def is_number(value: Any) -> bool:
    """Return True for a finite int or float, and False for a bool."""
    return type(value) in (int, float) and math.isfinite(value)


def brief(value: Any) -> str:
    """Format a value for a cell of a table."""
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer() and 1e5 <= value < 1e15:
        return f"{value:,.0f}"
    if isinstance(value, float):
        return f"{value:.5g}"
    return "".join(letter if letter.isprintable() else " " for letter in str(value))


def as_table(rows: list[list[Any]]) -> str:
    texts = [list(map(brief, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)


def write_csv(path: Location, rows: list[list[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_text, row) for row in rows)
    write_atomically(path, text.getvalue())


def spreadsheet_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def choose_metric(jobs: Sequence[Scoring], wanted: str) -> str:
    """Return the metric that ranks these jobs under `sweep.objective=wanted`, or raise UsageError."""
    usual = "eval_loss" if any(job.is_validated for job in jobs) else "loss"
    usable = [metric for metric in METRICS if metric != "loss" or usual == "loss"]
    usable = [metric for metric in usable if not obstacle(jobs, metric)]
    if wanted == "auto" and usable:
        return usable[0]
    metric = usual if wanted in ("auto", "eval_loss") else wanted
    cause = obstacle(jobs, metric)
    if not cause:
        return metric
    fix = f"Set sweep.objective={usable[0]}" if usable else _suggest_fix(jobs)
    raise UsageError(f"The jobs cannot be ranked by {metric}, because {cause}. {fix}, or {_UNRANKED}.")


def obstacle(jobs: Sequence[Scoring], metric: str) -> str | None:
    """Return the reason why `metric` does not compare among these jobs, or None if it does."""
    if len({job.stopped_at for job in jobs}) > 1:
        return "train.stop_at ends them at different steps"
    key = _first_differing(jobs, _data_keys(jobs, metric), with_weights=metric == "loss")
    if key:
        return f"they differ in {key}, and so in the data that are scored"
    if metric != "loss" and not all(job.is_validated for job in jobs):
        return "not all of them have validation data"
    objectives = {job.objective for job in jobs}
    unlogged = objectives - _OBJECTIVES_THAT_LOG.get(metric, objectives)
    if unlogged:
        return f"objective={min(unlogged)} does not log it"
    if "grpo" in objectives and metric in ("eval_loss", "loss"):
        return "objective=grpo is judged by its validation reward"
    if metric == _REWARD and (key := _first_differing(jobs, _REWARD_KEYS)):
        return f"they differ in {key}, and so in what their reward means"
    key = _first_differing(jobs, _loss_keys(jobs))
    if key and metric in ("eval_loss", "loss"):
        return f"they differ in {key}, and so in what their loss means"
    if len({job.tokenizer for job in jobs}) > 1:
        key = _first_differing(jobs, (*TOKENIZER_KEYS, "data.template_args")) or "data.tokenizer"
        if metric not in ("eval_bits_per_byte", *MAXIMISED):
            return f"they differ in {key}, and a loss per token depends on the tokenizer"
        if _splits_training_data(jobs):
            return f"they differ in {key}, and each tokenizer holds out other examples"
    counts = {(job.tokenizer, job.validation_tokens) for job in jobs if job.validation_tokens is not None}
    if metric not in ("loss", _REWARD) and len(counts) > len(dict(counts)):
        return "they are scored on different tokens, as when train.seq_len cuts some examples short"
    return None


def _suggest_fix(jobs: Sequence[Scoring]) -> str:
    """Return the advice that would make these jobs comparable."""
    if len({job.stopped_at for job in jobs}) > 1:
        return "Give all jobs the same train.stop_at"
    cutting = _first_differing(jobs, ("train.seq_len", "data.overlong", "data.packing"))
    uncounted = [replace(job, validation_tokens=None) for job in jobs]
    if cutting and any(not obstacle(uncounted, metric) for metric in METRICS):
        return f"Give all jobs the same {cutting}, or a data.eval_path whose examples fit into all of them"
    shared = dict.fromkeys((*_READING_KEYS, "data.eval_split"))
    shared["data.eval_path"] = "the same file"
    validated = [Scoring(job.settings | shared, job.tokenizer, is_validated=True) for job in jobs]
    is_unnamed = not all(job.get("data.eval_path") for job in jobs)
    if is_unnamed and any(not obstacle(validated, metric) for metric in METRICS):
        return "Give all jobs the same validation data with data.eval_path"
    return "Give all jobs the same value of that key"


def _splits_training_data(jobs: Sequence[Scoring]) -> bool:
    """Return True if a job's validation data are a part of its training data."""
    return any(
        not (job.get("data.eval_path") or job.get("data.eval_split") or job.get("data.eval_fraction") == 0)
        for job in jobs
    )


def _data_keys(jobs: Sequence[Scoring], metric: str) -> list[str]:
    """Return the keys that decide on which data `metric` is measured."""
    keys = list(_READING_KEYS)
    if metric == "loss":
        return [*_SOURCE_KEYS, *keys]
    keys += ["data.eval_path", "data.eval_split"]
    if _splits_training_data(jobs):
        return [*keys, *_SOURCE_KEYS, *_SPLITTING_KEYS]
    if any(job.get("data.eval_path") for job in jobs):
        return keys
    return [*keys, *(_SOURCE_KEYS if any(job.get("data.eval_split") for job in jobs) else ["data.eval_sets"])]


def _loss_keys(jobs: Sequence[Scoring]) -> list[str]:
    """Return the keys that decide what the loss means."""
    keys = [*_LOSS_KEYS, *sorted({key for job in jobs for key in job.settings if "objective.args." in key})]
    if any(job.objective == "dpo" and job.get("objective.loss") != "simpo" for job in jobs):
        keys += ["model.path", "train.init_from"]  # the reference model
    return keys


def _first_differing(
    jobs: Sequence[Scoring], keys: Iterable[str], *, with_weights: bool = True
) -> str | None:
    """Return the first key whose values differ among the jobs.

    `with_weights=False` ignores the weights of a data mix, which do not change its validation data.
    """

    def values(job: Scoring, key: str) -> str:
        value = job.get(key)
        if key == "data.mix" and not with_weights and isinstance(value, list):
            value = [part | {"weight": None} if isinstance(part, dict) else part for part in value]
        if key in ("data.template_args", "data.columns"):
            value = {name: item for name, item in job.settings.items() if name.startswith(key)}
        return json.dumps(value, sort_keys=True)

    return next((key for key in keys if len({values(job, key) for job in jobs}) > 1), None)
