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
    """The scores of the held-out rows, and under `eval_loss/NAME` those of each named set. Collective."""
    overall, tokens = Metrics(), 0
    named: dict[str, float] = {}
    for name, part, is_counted in rows.sets():
        metrics, labelled = _score(model, part, between_batches)
        if name:
            named |= {f"eval_{metric}/{name}": mean for metric, mean in sorted(metrics.means().items())}
        if is_counted:
            tokens += labelled
            for metric, total in metrics.sums.items():
                overall.add(metric, total, metrics.counts[metric])
    means = overall.means()
    scores = {"eval_loss": means.pop("loss", 0.0), "eval_tokens": tokens}
    return scores | {f"eval_{name}": mean for name, mean in sorted(means.items())} | named


def _score(model: ShardedModel, rows: EvalRows, between_batches: Callable[[], None]) -> tuple[Metrics, int]:
    """And the labelled tokens. In global batches like those of training, the last filled up with padding."""
    slicer, world = model.slicer, model.mesh.world
    metrics, tokens = Metrics(), 0
    for first in range(0, len(rows), slicer.global_batch):
        if first:
            between_batches()
        mine = range(first + slicer.rows.start, min(first + slicer.rows.stop, len(rows)))
        batch = slicer.cut(rows.take(mine), world.host_group)
        model.score(batch, metrics)
        tokens += batch.totals.labelled
    return metrics.gathered(world), tokens
