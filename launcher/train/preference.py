"""`objective=dpo`: losses over pairs of a chosen and a rejected answer. docs/preferences.md defines them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.config.step import ObjectiveConfig
from launcher.tracking.metrics import Metrics
from launcher.train.batches import MicroBatch, Totals
from launcher.train.loss import Logits
from launcher.train.sums import sum_over_group


@dataclass(frozen=True)
class Preference:
    """A row's documents alternate: a chosen answer, then its rejected one, each after the prompt."""

    config: ObjectiveConfig
    seq_len: int

    def count(self, totals: Totals) -> int:
        return totals.documents // 2

    def __call__(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        scores = logits.scores().logprob.double()
        if self.config.needs_reference:
            assert batch.reference is not None
            scores = scores - batch.reference
        sums, lengths = self._sum_by_answer(scores, batch)
        losses, rewards = self._losses(sums, sums / lengths.clamp(min=1))

        # Every rank of a CP group now has every pair of its rows, and counts an equal share of each.
        shares = (lengths[:, 0] > 0).double() / batch.layout.split.ranks
        chosen, rejected = rewards.unbind(1)
        logged = {
            "loss": losses,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "reward_margin": chosen - rejected,
            "reward_accuracy": chosen > rejected,
        }
        for name, values in logged.items():
            metrics.add(name, (values.detach() * shares).sum(), shares.sum())
        return (factor * (losses * shares).sum()).float()

    def _sum_by_answer(self, scores: Tensor, batch: MicroBatch) -> tuple[Tensor, ...]:
        """Sums and lengths, each (pairs, 2), with zeros where a row has fewer pairs. Collective under CP."""
        rows, columns = batch.tokens.shape
        room = self.seq_len + self.seq_len % 2
        slots = batch.labelled // columns * room + batch.documents % self.seq_len
        values = torch.stack([scores, torch.ones_like(scores)])
        sums = values.new_zeros(2, rows * room).index_add(1, slots, values)
        return sum_over_group(sums, batch.layout.split.group).view(2, -1, 2).unbind()

    def _losses(self, sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and the rewards of its two answers."""
        beta = self.config.beta
        if self.config.loss == "simpo":
            return -F.logsigmoid(beta * (means[:, 0] - means[:, 1]) - self.config.gamma), beta * means
        if self.config.loss == "ipo":
            return (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square(), beta * sums
        return -F.logsigmoid(beta * (sums[:, 0] - sums[:, 1])), beta * sums


class ReferenceScores:
    """Stands in for the objective while the reference's weights are in the model."""

    def count(self, totals: Totals) -> int:
        return totals.labelled

    def __call__(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        assert batch.reference is not None
        return batch.reference.copy_(logits.scores().logprob).sum()
