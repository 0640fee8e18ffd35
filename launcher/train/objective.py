"""What a run minimises. The step knows an objective by this protocol alone."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from launcher.config.schema import Config
from launcher.parallel.mesh import Mesh
from launcher.tracking.metrics import Metrics
from launcher.train.batches import MicroBatch, Totals
from launcher.train.custom_objective import CustomObjective
from launcher.train.loss import Logits
from launcher.train.preference import Preference


class Objective(Protocol):
    def count(self, totals: Totals) -> int:
        """How many things of a global batch the loss is a mean over."""

    def __call__(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        """`factor` × the loss, summed over this micro-batch. Adds `loss` and its own names to `metrics`."""


@dataclass(frozen=True)
class LanguageModeling:
    z_loss: float = 0

    def count(self, totals: Totals) -> int:
        return totals.labelled

    def __call__(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        if not torch.is_grad_enabled():  # the held-out loss stays the cross-entropy
            scores, hits = logits.scores_and_hits()
            metrics.add_mean("loss", -scores.logprob)
            metrics.add_mean("accuracy", hits)
            return -factor * scores.logprob.sum()
        loss, scores = logits.cross_entropy(factor, self.z_loss)
        losses = -scores.logprob
        if self.z_loss:
            penalties = self.z_loss * scores.logsumexp.square()
            metrics.add_mean("cross_entropy", losses)
            metrics.add_mean("z_loss", penalties)
            losses = losses + penalties
        metrics.add_mean("loss", losses)
        return loss


def build_objective(config: Config, mesh: Mesh) -> Objective:
    if config.objective.name == "custom":
        objective = CustomObjective(config.objective)
        objective.check(mesh.device, cuts_documents=mesh.shape.cp > 1)
        return objective
    if config.objective.name == "dpo":
        return Preference(config.objective, config.train.seq_len)
    return LanguageModeling(config.objective.z_loss)
