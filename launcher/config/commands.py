"""The keys of evaluation, sweeps, and the `plan` and `verify` subcommands."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from launcher.common.errors import UsageError
from launcher.config.types import Count, Devices, Fraction, Layers, Length, Natural, Positive, RowCount


@dataclass(frozen=True)
class EvalConfig:
    """When the validation data are scored, and which benchmarks are run."""

    every: Natural = 0
    """The number of steps between evaluations on the validation data. With 0, only the last step is
    evaluated."""
    patience: Count | None = None
    """Early stopping: the run ends after this many consecutive evaluations without a new best validation
    loss."""

    tasks: list[str] = field(default_factory=list)
    """Benchmarks for lm-eval, each a name or a YAML file. A run scores them when it completes."""
    limit: Count | None = None
    """The number of examples to score from the start of each task. With null, all are scored."""
    fewshot: Natural | None = None
    """The number of solved examples before each question of a task. With null, it is the task's own
    number."""
    chat: bool = False
    """Whether the questions of a task go through the chat template."""
    max_length: Length | None = None
    """The maximum number of tokens that the model reads at once for a task, for `generate` and for `eval`.
    With null, it is a pretrained model's own limit, or else `train.seq_len`."""
    batch: RowCount = 16
    """The batch size of each rank, in sequences, for tasks and for `generate --prompts`."""
    tasks_every: Natural = 0
    """The number of steps between scorings of `eval.tasks` during training. With 0, they are scored only
    at the end."""

    def __post_init__(self) -> None:
        if self.tasks_every and not self.tasks:
            raise UsageError("eval.tasks_every needs benchmarks; name some in eval.tasks, or set it to 0.")
        if self.patience and not self.every:
            raise UsageError("eval.patience counts evaluations; add eval.every=100, for example.")


def is_task_file(task: str) -> bool:
    """Return True if an entry of `eval.tasks` is a user's file, which can name code."""
    return task.endswith((".yaml", ".yml"))


@dataclass(frozen=True)
class SweepConfig:
    objective: Literal[
        "auto",
        "eval_loss",
        "eval_cross_entropy",
        "eval_bits_per_byte",
        "eval_reward_accuracy",
        "eval_reward",
        "loss",
        "none",
    ] = "auto"
    """The metric that ranks the jobs. `auto` takes the first of these that is comparable across all jobs, and
    a sweep that has none is refused. Without validation data, `loss` replaces `eval_loss`. `none` runs the
    jobs without ranking them."""
    parallel: Count | None = None
    """The number of jobs that run at a time. With null, as many run as there are devices for."""
    max_jobs: Count = 256
    """A sweep with more jobs than this is refused before it starts."""


@dataclass(frozen=True)
class PlanConfig:
    world: Devices | None = None
    """The total number of devices. With null, it is `run.nproc`, or else one node."""
    device: str | None = None
    """The kind of device, such as `h100`, `a100` or `cpu`. With null, it is what this machine has."""
    memory_gib: Positive | None = None
    """The memory of one device, in GiB. With null, it is that device's own. `mesh=auto` also uses it."""
    per_node: Devices | None = None
    """The number of devices in a node. With null, it is what is usual for that device."""
    host_memory_gib: Positive = 1024
    """The host memory of a node that offload and asynchronous saves may fill, in GiB. `mesh=auto` also uses
    it."""
    reserve: Fraction = 0.1
    """The fraction of a device's memory that is kept free of tensors. `mesh=auto` also uses it."""
    top: Count = 10
    """The number of entries to list."""
    json: str | None = None
    """A file to which the list is written as JSON."""
    dry_run: bool = False
    """Whether to run one training step of the first entry, on fake tensors and fake ranks at full scale."""


@dataclass(frozen=True)
class VerifyConfig:
    steps: Annotated[int, Ge(2), Le(10_000)] = 3
    """The number of steps to compare. The last is repeated after a resume."""
    layers: Layers | None = None
    """How many of the model's first blocks to keep. With null, the model is cut only if one process cannot
    hold it."""
