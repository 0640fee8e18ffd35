"""The held-out loss, with every token counted once on any mesh."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from launcher.data.rows import EvalRows
from launcher.train.model import ShardedModel


@dataclass(frozen=True)
class Evaluation:
    eval_loss: float
    eval_tokens: int


def evaluate_rows(
    model: ShardedModel, rows: EvalRows, on_batch: Callable[[], None] = lambda: None
) -> Evaluation:
    """In global batches like those of training, the last filled up with unlabelled rows. Collective."""
    slicer, world = model.slicer, model.mesh.world
    loss, tokens = torch.zeros((), dtype=torch.float64, device=world.device), 0
    for first in range(0, len(rows), slicer.global_batch):
        mine = range(first + slicer.rows.start, min(first + slicer.rows.stop, len(rows)))
        batch = slicer.cut(rows.take(mine), world.host_group)
        loss += model.score(batch)
        tokens += batch.labelled
        on_batch()
    dist.all_reduce(loss)
    return Evaluation(loss.item() / max(1, tokens), tokens)
