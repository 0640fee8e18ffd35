"""The highest loss and norm between two rows of metrics. They are part of the progress, and so are saved."""

import math

from launcher.checkpoint.state import Progress
from launcher.tracking.sinks import Row


def note_worst(progress: Progress, result: Row) -> None:
    """A value that is not finite is the worst of all, and is held as None."""
    worst = progress.worst
    for name in ("loss", "grad_norm"):
        key, value = f"worst_{name}", result[name]
        so_far = worst.get(key, -math.inf)
        if so_far is not None and (not math.isfinite(value) or value > so_far):
            worst[key] = value if math.isfinite(value) else None
            worst[f"{key}_step"] = result["step"]


def take_worst(progress: Progress) -> Row:
    worst, progress.worst = progress.worst, {}
    return worst
