"""Steps that are not trained on: those that the config lists, and those with a spike of the gradient."""

import math
import statistics

from launcher.checkpoint.state import Checkpoint, Progress
from launcher.config.schema import Config, TrainConfig
from launcher.errors import UsageError

_RECENT = 32  # norms
_FEWEST = 8  # of them, to judge by


def norm_limit(train: TrainConfig, progress: Progress) -> float:
    """For the next step. It follows from earlier steps alone, so the device can apply it by itself."""
    if train.skip_norm_ratio is None or len(progress.recent_norms) < _FEWEST:
        return math.inf
    return train.skip_norm_ratio * statistics.median(progress.recent_norms)


def remember_norm(progress: Progress, norm: float) -> None:
    """Also of a spike: one barely moves the median, and a lasting rise must become the new level."""
    if 0 < norm < math.inf:  # a batch with no label has no gradient
        progress.recent_norms = [*progress.recent_norms, norm][-_RECENT:]


def check_past_skips(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse to record as skipped a step that has been trained on."""
    added = set(config.train.skip_steps) - set(checkpoint.config["train"].get("skip_steps", ()))
    if added and (first := min(added)) <= checkpoint.progress.step:
        raise UsageError(
            f"train.skip_steps lists step {first}, and {checkpoint.path} is past it. "
            "To skip it, resume from an earlier checkpoint."
        )
