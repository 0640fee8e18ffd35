"""The held-out loss and metrics, with every token counted once on any mesh."""

from collections.abc import Callable
from typing import Any

from launcher.data.rows import EvalRows
from launcher.tracking.metrics import Metrics
from launcher.train.model import ShardedModel


def evaluate_rows(
    model: ShardedModel, rows: EvalRows, on_batch: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """In global batches like those of training, the last filled up with unlabelled rows. Collective."""
    slicer, world = model.slicer, model.mesh.world
    metrics, tokens = Metrics(), 0
    for first in range(0, len(rows), slicer.global_batch):
        mine = range(first + slicer.rows.start, min(first + slicer.rows.stop, len(rows)))
        batch = slicer.cut(rows.take(mine), world.host_group)
        model.score(batch, metrics)
        tokens += batch.totals.labelled
        on_batch()
    means = metrics.gathered(world).means()
    scores = {"eval_loss": means.pop("loss", 0.0), "eval_tokens": tokens}
    return scores | {f"eval_{name}": mean for name, mean in sorted(means.items())}
