"""The held-out loss and metrics, with every token counted once on any mesh."""

from collections.abc import Callable
from typing import Any

from launcher.data.rows import EvalRows
from launcher.storage import journal
from launcher.storage.rundir import RunDirectory
from launcher.tracking.metrics import Metrics
from launcher.train.model import ShardedModel


def evaluate_rows(
    model: ShardedModel, rows: EvalRows, between_batches: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """In global batches like those of training, the last filled up with unlabelled rows. Collective."""
    slicer, world = model.slicer, model.mesh.world
    metrics, tokens = Metrics(), 0
    for first in range(0, len(rows), slicer.global_batch):
        if first:
            between_batches()
        mine = range(first + slicer.rows.start, min(first + slicer.rows.stop, len(rows)))
        batch = slicer.cut(rows.take(mine), world.host_group)
        model.score(batch, metrics)
        tokens += batch.totals.labelled
    means = metrics.gathered(world).means()
    scores = {"eval_loss": means.pop("loss", 0.0), "eval_tokens": tokens}
    return scores | {f"eval_{name}": mean for name, mean in sorted(means.items())}


def recorded_eval_loss(directory: RunDirectory, step: int) -> float | None:
    rows = (row for row in journal.rows(directory.metrics_file) if row.get("step") == step)
    return next((row["eval_loss"] for row in rows if "eval_loss" in row), None)
