"""`objective=dpo`: losses over pairs of a chosen and a rejected answer. docs/preferences.md defines them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.batching.batch import Batch, BatchCounts, MicroBatch, sum_over_group
from launcher.checkpoint.state import NamedState
from launcher.config.schema import Config
from launcher.kernels.loss import Logits
from launcher.modeling.spec import Flops
from launcher.objectives.base import Model, Objective, Tokens
from launcher.objectives.reference import REFERENCE_LOGPROB, Reference
from launcher.tracking.metrics import Metrics


class Preference(Objective):
    """DPO, IPO and SimPO. A sequence's documents alternate between a chosen answer and its rejected one."""

    uses_dropout = False  # the rewards compare the model with one that has none

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.seq_len = config.train.seq_len
        self.reference: Reference | None = None

    def attach(self, model: Model) -> None:
        if self.config.needs_reference:
            self.reference = Reference(model)

    def begin(self) -> None:
        if self.reference:
            self.reference.copy_model()

    def states(self) -> dict[str, NamedState]:
        return {"reference": self.reference} if self.reference else {}

    def prepare(self, batch: Batch) -> Batch:
        return self.reference.add_logprobs(batch) if self.reference else batch

    def flops(self, model: Flops) -> Flops:
        return model.with_forward_pass() if self.config.needs_reference else model

    def count(self, counts: BatchCounts) -> int:
        return counts.documents // 2

    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        scores = logits.scores().logprob.double()
        if self.config.needs_reference:
            scores = scores - batch.columns[REFERENCE_LOGPROB]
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

    def plain_loss(self, tokens: Tokens) -> Tensor:
        scores, beta = tokens.logprob.double(), self.config.reference_weight
        if self.config.needs_reference:
            scores = scores - tokens.columns[REFERENCE_LOGPROB]
        answers = [scores[tokens.documents == number] for number in tokens.documents.unique()]
        total = scores[:0].sum()
        for chosen, rejected in zip(answers[::2], answers[1::2], strict=True):
            if self.config.loss == "simpo":
                total = total - F.logsigmoid(beta * (chosen.mean() - rejected.mean()) - self.config.gamma)
            elif self.config.loss == "ipo":
                total = total + (chosen.mean() - rejected.mean() - 1 / (2 * beta)) ** 2
            else:
                total = total - F.logsigmoid(beta * (chosen.sum() - rejected.sum()))
        return total.float()

    def _sum_by_answer(self, scores: Tensor, batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return the answers' sums and lengths, each (pairs, 2) and padded with zeros. Collective."""
        rows, columns = batch.tokens.shape
        room = self.seq_len + self.seq_len % 2
        slots = batch.labelled // columns * room + batch.documents % self.seq_len
        values = torch.stack([scores, torch.ones_like(scores)])
        sums = values.new_zeros(2, rows * room).index_add(1, slots, values)
        return sum_over_group(sums, batch.layout.split.group).view(2, -1, 2).unbind()

    def _losses(self, sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and the rewards of its two answers."""
        beta = self.config.reference_weight
        if self.config.loss == "simpo":
            return -F.logsigmoid(beta * (means[:, 0] - means[:, 1]) - self.config.gamma), beta * means
        if self.config.loss == "ipo":
            return (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square(), beta * sums
        return -F.logsigmoid(beta * (sums[:, 0] - sums[:, 1])), beta * sums
