"""The keys of the `plan` and `verify` commands. A training run ignores them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Le

from launcher.common.errors import UsageError
from launcher.config.types import Count, Devices, Fraction, Layers, Length, Natural, Positive, RowCount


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


@dataclass(frozen=True)
class SweepConfig:
    objective: Literal[
        "auto",
        "eval_loss",
        "eval_cross_entropy",
        "eval_bits_per_byte",
        "eval_reward_accuracy",
        "loss",
        "none",
    ] = "auto"
    """The metric that ranks the jobs. `auto` takes the first of these that means the same in every job, and a
    sweep that has none is refused. Without validation data, `loss` stands in for `eval_loss`. `none` runs the
    jobs without ranking them."""
    parallel: Count | None = None
    """The number of jobs that run at a time. With null, as many run as there are devices for."""
    max_jobs: Count = 256
    """A sweep with more jobs than this is refused before it starts."""


@dataclass(frozen=True)
class PlanConfig:
    world: Devices | None = None
    """The number of devices in all. With null, it is `run.nproc`, or else one node."""
    device: str | None = None
    """The kind of device, such as `h100`, `a100` or `cpu`. With null, it is what this machine has."""
    memory_gib: Positive | None = None
    """The memory of one device, in GiB. With null, it is that device's own. `mesh=auto` goes by it too."""
    per_node: Devices | None = None
    """The number of devices in a node. With null, it is what is usual for that device."""
    host_memory_gib: Positive = 1024
    """The host memory of a node that offload and asynchronous saves may fill, in GiB. `mesh=auto` goes by it
    too."""
    reserve: Fraction = 0.1
    """The share of a device's memory that tensors may not take. `mesh=auto` goes by it too."""
    top: Count = 10
    """The number of entries to list."""
    json: str | None = None
    """A file to which the list is written as JSON."""
    dry_run: bool = False
    """Whether to take a training step of the first entry, on fake tensors and fake ranks at full scale."""


@dataclass(frozen=True)
class VerifyConfig:
    steps: Annotated[int, Ge(2), Le(10_000)] = 3
    """The number of steps to compare. The last is taken again after a resume."""
    layers: Layers | None = None
    """How many of the model's first blocks to keep. With null, the model is cut only if one process cannot
    hold it."""
