"""The `sweep` keys."""

from dataclasses import dataclass
from typing import Literal

from launcher.config.types import Count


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
