"""The `sweep` keys."""

from dataclasses import dataclass
from typing import Literal

from launcher.config.types import Count


@dataclass(frozen=True)
class SweepConfig:
    objective: Literal["eval_loss", "loss"] = "eval_loss"  # what ranks the jobs; lower is better
    parallel: Count | None = None  # jobs at a time; None: as many as there are devices for
    max_jobs: Count = 256  # a larger sweep is refused before it starts
