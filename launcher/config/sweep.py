"""The `sweep` keys."""

from dataclasses import dataclass
from typing import Literal

from launcher.config.types import Count


@dataclass(frozen=True)
class SweepConfig:
    objective: Literal["eval_loss", "loss"] = "eval_loss"
    """The metric that ranks the jobs, lowest first. Without held-out data, `loss` is used."""
    parallel: Count | None = None
    """The number of jobs that run at a time. With null, as many run as there are devices for."""
    max_jobs: Count = 256
    """A sweep with more jobs than this is refused before it starts."""
