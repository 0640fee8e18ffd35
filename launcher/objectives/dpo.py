"""`objective=dpo`: losses over pairs of a chosen and a rejected answer. docs/preferences.md defines them."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.batching.batch import Batch, BatchCounts, MicroBatch
from launcher.checkpoint.state import NamedState
from launcher.config.schema import Config
from launcher.kernels.loss import Logits
from launcher.modeling.spec import Flops
from launcher.objectives.base import Model, Objective, Tokens
from launcher.objectives.reference import REFERENCE_LOGPROB, Reference
from launcher.objectives.score_cache import ScoreCache
from launcher.tracking.metrics import Metrics

_REFERENCE = "reference_sums"  # a column with a value for each answer, and not for each label


class Preference(Objective):
    """DPO, IPO and SimPO. A sequence's documents alternate between a chosen answer and its rejected one."""

    uses_dropout = False  # the rewards compare the model with one that has none

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.run_config = config
        self.reference: Reference | None = None
        self.is_scored = False  # whether the latest batch needed no pass of the reference

    def attach(self, model: Model) -> None:
        if self.config.needs_reference:
            self.reference, self.world, keys = Reference(model), model.mesh.world, self.run_config.model
            self.scores = ScoreCache(self.world, [str(model.dtype), keys.rope_theta, keys.rope_scaling])

    def begin(self) -> None:
        if self.reference:
            self.reference.copy_model()

    def states(self) -> dict[str, NamedState]:
        return {"reference": self.reference, "reference_scores": self.scores} if self.reference else {}

    def prepare(self, batch: Batch) -> Batch:
        """Add the reference's log-probability of each answer, which is computed only once in a run."""
        if not self.reference:
            return batch
        hashes = [part.hashes for part in batch.micro_batches if part.hashes is not None]
        found = self.scores.look_up(hashes)
        self.is_scored = found is not None
        if found is None:
            found = self._score(self.reference, batch)
            self.scores.remember(hashes, found)
        if not found:  # this rank has no pipeline's last stage
            return batch
        parts = zip(batch.micro_batches, found, strict=True)
        return replace(
            batch, micro_batches=[replace(part, columns={_REFERENCE: sums}) for part, sums in parts]
        )

    def _score(self, reference: Reference, batch: Batch) -> list[Tensor]:
        sums: list[Tensor] = []

        def add_up(logits: Logits, part: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
            sums.append(part.sum_by_slot(logits.scores().logprob))
            return sums[-1].sum().float()

        reference.forward(batch, add_up)
        return sums

    def flops(self, model: Flops) -> Flops:
        return model.with_forward_pass() if self.config.needs_reference and not self.is_scored else model

    def count(self, counts: BatchCounts) -> int:
        return counts.documents // 2

    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        logprobs = logits.scores().logprob
        sums, lengths = batch.sum_by_slot(logprobs), batch.sum_by_slot(torch.ones_like(logprobs))
        if self.config.needs_reference:
            sums = sums - batch.columns[_REFERENCE]
        sums, lengths = sums.view(-1, 2), lengths.view(-1, 2)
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

    def _losses(self, sums: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and the rewards of its two answers."""
        beta = self.config.reference_weight
        if self.config.loss == "simpo":
            return -F.logsigmoid(beta * (means[:, 0] - means[:, 1]) - self.config.gamma), beta * means
        if self.config.loss == "ipo":
            return (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square(), beta * sums
        return -F.logsigmoid(beta * (sums[:, 0] - sums[:, 1])), beta * sums
