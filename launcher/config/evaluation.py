"""The `eval` group."""

from dataclasses import dataclass, field

from launcher.common.errors import UsageError
from launcher.config.types import Count, Length, Natural, RowCount


@dataclass(frozen=True)
class EvalConfig:
    """When the held-out data are scored, and which benchmarks."""

    every: Natural = 0
    """The steps between evaluations of the held-out data. With 0, only the last step is evaluated."""
    patience: Count | None = None
    """The evaluations in a row without a new best held-out loss that end the run."""

    tasks: list[str] = field(default_factory=list)
    """Benchmarks for lm-eval, each a name or a YAML file. A run scores them when it completes."""
    limit: Count | None = None
    """How many examples of each task are scored, from its first. Unset, all are."""
    fewshot: Natural | None = None
    """The solved examples before each question of a task. Unset, it is the task's own number."""
    chat: bool = False
    """Whether the questions of a task go through the chat template."""
    max_length: Length | None = None
    """The most tokens that the model reads at once for a task, for `generate` and for `eval`. Unset, it is a
    pretrained model's own limit, or else `train.seq_len`."""
    batch: RowCount = 16
    """The sequences that a rank takes at a time, for tasks and for `generate --prompts`."""

    def __post_init__(self) -> None:
        if self.patience and not self.every:
            raise UsageError("eval.patience counts evaluations; add eval.every=100, for example.")


def is_task_file(task: str) -> bool:
    """Whether an entry of `eval.tasks` is a user's file, which can name code."""
    return task.endswith((".yaml", ".yml"))
