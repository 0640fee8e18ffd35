"""`objective=lm`: next-token cross-entropy, with an optional z-loss."""

import torch
from torch import Tensor

from launcher.batching.batch import MicroBatch
from launcher.kernels.loss import Logits
from launcher.objectives.base import Objective, Tokens
from launcher.tracking.metrics import Metrics


class LanguageModeling(Objective):
    is_log_likelihood = True

    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        if not torch.is_grad_enabled():  # the validation loss stays the cross-entropy
            scores, hits = logits.scores_and_hits()
            metrics.add_mean("loss", -scores.logprob)
            metrics.add_mean("accuracy", hits)
            return -factor * scores.logprob.sum()
        z_loss = self.config.z_loss
        loss, scores = logits.cross_entropy(factor, z_loss)
        losses = -scores.logprob
        if z_loss:
            penalties = z_loss * scores.logsumexp.square()
            metrics.add_mean("cross_entropy", losses)
            metrics.add_mean("z_loss", penalties)
            losses = losses + penalties
        metrics.add_mean("loss", losses)
        return loss

    def plain_loss(self, tokens: Tokens) -> Tensor:
        return (self.config.z_loss * tokens.logsumexp.square() - tokens.logprob).sum()
