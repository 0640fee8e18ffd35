"""The held-out loss and metrics, with every token counted once on any mesh."""

from collections.abc import Callable
from typing import Any

from launcher.config.schema import Config
from launcher.data.rows import EvalRows
from launcher.errors import UsageError
from launcher.tracking.metrics import Metrics
from launcher.train.model import ShardedModel


def check_held_out(config: Config, rows: EvalRows | None) -> None:
    asked = {"eval.patience": config.eval.patience, "checkpointing.keep_best": config.checkpointing.keep_best}
    for key, value in asked.items():
        if value and not rows:
            raise UsageError(
                f"{key} goes by the held-out loss, and nothing is held out; "
                "set data.eval_path, or raise data.eval_fraction."
            )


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
