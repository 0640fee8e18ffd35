"""Which metric means the same in all the jobs of a sweep, and so can rank them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from launcher.common.errors import UsageError

# In the order in which sweep.objective=auto tries them. All but the accuracy are better when lower.
METRICS = ("eval_loss", "eval_cross_entropy", "eval_bits_per_byte", "eval_reward_accuracy", "loss")
ACCURACY = "eval_reward_accuracy"
TOKENIZER_KEYS = (
    "data.tokenizer",
    "model.path",
    "model.revision",
    "data.chat_template",
    "data.special_tokens",
)

_OBJECTIVES_THAT_LOG = {
    "eval_cross_entropy": {"lm", "custom"},
    "eval_bits_per_byte": {"lm"},
    ACCURACY: {"dpo"},
}
_READING_KEYS = (
    *("data.subset", "data.revision", "data.field", "data.prompt_field", "data.completion_field"),
    *("data.text_unit", "data.encoding", "data.token_dtype", "data.eos_id", "data.eos_token"),
    *("data.columns", "data.ignore_columns", "data.ignore_files"),
)
_SOURCE_KEYS = ("data.source", "data.path", "data.mix", "data.split")
_HOLD_OUT_KEYS = ("data.eval_fraction", "data.eval_max_tokens", "data.eval_seed", "data.streaming")
_LOSS_KEYS = ("objective.name", "objective.loss", "objective.beta", "objective.gamma", "objective.target")
_UNRANKED = "add sweep.objective=none to run them without a ranking"


@dataclass(frozen=True)
class Scoring:
    """What decides the meaning of one job's metrics."""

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
    cure = f"Set sweep.objective={usable[0]}" if usable else _cure(jobs)
    raise UsageError(f"The jobs cannot be ranked by {metric}, because {cause}. {cure}, or {_UNRANKED}.")


def obstacle(jobs: Sequence[Scoring], metric: str) -> str | None:
    """Return the reason why `metric` does not compare among these jobs, or None if it does."""
    if len({job.stopped_at for job in jobs}) > 1:
        return "train.stop_at ends them at different steps"
    if key := _first_differing(jobs, _data_keys(jobs, metric), with_weights=metric == "loss"):
        return f"they differ in {key}, and so in the data that are scored"
    if metric != "loss" and not all(job.is_validated for job in jobs):
        return "not all of them have validation data"
    objectives = {job.objective for job in jobs}
    if unlogged := objectives - _OBJECTIVES_THAT_LOG.get(metric, objectives):
        return f"objective={min(unlogged)} does not log it"
    if metric in ("eval_loss", "loss") and (key := _first_differing(jobs, _loss_keys(jobs))):
        return f"they differ in {key}, and so in what their loss means"
    if len({job.tokenizer for job in jobs}) > 1:
        key = _first_differing(jobs, (*TOKENIZER_KEYS, "data.template_args")) or "data.tokenizer"
        if metric not in ("eval_bits_per_byte", ACCURACY):
            return f"they differ in {key}, and a loss per token depends on the tokenizer"
        if _holds_out(jobs):
            return f"they differ in {key}, and each tokenizer holds out other examples"
    counts = {(job.tokenizer, job.validation_tokens) for job in jobs if job.validation_tokens is not None}
    if metric != "loss" and len(counts) > len(dict(counts)):
        return "they are scored on different tokens, as when train.seq_len cuts some examples short"
    return None


def _cure(jobs: Sequence[Scoring]) -> str:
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


def _holds_out(jobs: Sequence[Scoring]) -> bool:
    """Return True if a job's validation data are a part of its training data."""
    return any(
        not (job.get("data.eval_path") or job.get("data.eval_split") or job.get("data.eval_fraction") == 0)
        for job in jobs
    )


def _data_keys(jobs: Sequence[Scoring], metric: str) -> list[str]:
    keys = list(_READING_KEYS)
    if metric == "loss":
        return [*_SOURCE_KEYS, *keys]
    keys += ["data.eval_path", "data.eval_split"]
    if _holds_out(jobs):
        return [*keys, *_SOURCE_KEYS, *_HOLD_OUT_KEYS]
    if any(job.get("data.eval_path") for job in jobs):
        return keys
    return [*keys, *(_SOURCE_KEYS if any(job.get("data.eval_split") for job in jobs) else ["data.eval_sets"])]


def _loss_keys(jobs: Sequence[Scoring]) -> list[str]:
    keys = [*_LOSS_KEYS, *sorted({key for job in jobs for key in job.settings if "objective.args." in key})]
    if any(job.objective == "dpo" and job.get("objective.loss") != "simpo" for job in jobs):
        keys += ["model.path", "train.init_from"]  # the reference model
    return keys


def _first_differing(
    jobs: Sequence[Scoring], keys: Iterable[str], *, with_weights: bool = True
) -> str | None:
    """Return the first key whose values differ. The weights of a mix do not change what it holds out."""

    def values(job: Scoring, key: str) -> str:
        value = job.get(key)
        if key == "data.mix" and not with_weights and isinstance(value, list):
            value = [part | {"weight": None} if isinstance(part, dict) else part for part in value]
        if key in ("data.template_args", "data.columns"):
            value = {name: item for name, item in job.settings.items() if name.startswith(key)}
        return json.dumps(value, sort_keys=True)

    return next((key for key in keys if len({values(job, key) for job in jobs}) > 1), None)
