"""The held-out loss and metrics, with every token counted once on any mesh."""

import math
from collections.abc import Callable
from typing import Any

from launcher.config.schema import Config
from launcher.data.rows import EvalRows
from launcher.errors import UsageError
from launcher.tracking.metrics import Metrics
from launcher.train.model import ShardedModel

_BITS_PER_BYTE = "bits_per_byte"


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
    """Return the validation metrics, and under `eval_loss/NAME` those of each named set. Collective."""
    overall, tokens = Metrics(), 0
    named: dict[str, float] = {}
    for name, part, is_counted in rows.sets():
        metrics, labelled = _score(model, part, between_batches)
        if name:
            named |= {f"eval_{metric}/{name}": mean for metric, mean in _means(metrics).items()}
        if is_counted:
            tokens += labelled
            for metric, total in metrics.sums.items():
                overall.add(metric, total, metrics.counts[metric])
    means = _means(overall)
    scores = {"eval_loss": means.pop("loss", 0.0), "eval_tokens": tokens}
    return scores | {f"eval_{name}": mean for name, mean in means.items()} | named


def _means(metrics: Metrics) -> dict[str, float]:
    """Return the means by name, without bits per byte if the bytes are unknown (NaN) or there are none."""
    means = dict(sorted(metrics.means().items()))
    if not metrics.counts.get(_BITS_PER_BYTE, 0) > 0:
        means.pop(_BITS_PER_BYTE, None)
    return means


def _score(model: ShardedModel, rows: EvalRows, between_batches: Callable[[], None]) -> tuple[Metrics, int]:
    """Evaluate in global batches. Return the metrics and the number of labelled tokens."""
    slicer, world = model.slicer, model.mesh.world
    metrics, tokens, own_bytes = Metrics(), 0, 0.0
    for first in range(0, len(rows), slicer.global_batch):
        if first:
            between_batches()
        mine = rows.take(range(first + slicer.rows.start, min(first + slicer.rows.stop, len(rows))))
        batch = slicer.cut(mine, world.host_group)
        model.score(batch, metrics)
        tokens += batch.totals.labelled
        own_bytes += rows.scored_bytes(mine)
    metrics = metrics.gathered(world)
    if tokens and model.objective.is_log_likelihood:
        # The ranks of a CP, TP or pipeline group take the same sequences, which must count once.
        bytes_by_share = dict(world.gather((slicer.rows, own_bytes)))
        metrics.add(_BITS_PER_BYTE, metrics.sums["loss"] / math.log(2), sum(bytes_by_share.values()))
    return metrics, tokens
