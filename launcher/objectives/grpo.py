"""`objective=grpo`: the clipped policy gradient of GRPO and its variants. docs/rl.md defines them."""

from collections.abc import Callable

import torch
from torch import Tensor

from launcher.batching.batch import Batch, MicroBatch
from launcher.checkpoint.state import NamedState
from launcher.common.errors import BatchError
from launcher.config.schema import Config
from launcher.data.sequences import ValidationData
from launcher.kernels.loss import Logits
from launcher.modeling.spec import Flops
from launcher.objectives.base import Model, Tokens
from launcher.objectives.on_policy import OnPolicy
from launcher.objectives.reference import REFERENCE_LOGPROB, Reference
from launcher.rollouts.packing import ADVANTAGE, SAMPLER_LOGPROB, WEIGHT
from launcher.rollouts.source import summarise
from launcher.tracking.metrics import Metrics

# Under the weights that sampled. It is NaN until a step's first update fills it in.
_OLD_LOGPROB = "old_logprob"


class GroupPolicy(OnPolicy):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.temperature = config.rollout.temperature
        self.reference: Reference | None = None

    def attach(self, model: Model) -> None:
        super().attach(model)
        if self.config.needs_reference:
            self.reference = Reference(model, self.temperature)

    def begin(self) -> None:
        if self.reference:
            self.reference.copy_model()

    def states(self) -> dict[str, NamedState]:
        return {"reference": self.reference} if self.reference else {}

    def prepare(self, batch: Batch) -> Batch:
        device = self.policy.world.device
        batch = batch.with_column(_OLD_LOGPROB, torch.nan, device)
        return self.reference.add_logprobs(batch) if self.reference else batch

    def flops(self, model: Flops) -> Flops:
        step = Flops(*(self.config.updates * count for count in (model.per_token, model.per_pair)))
        if self.config.needs_reference:
            step = Flops(step.per_token + model.forward_per_token, step.per_pair + model.per_pair // 3)
        return step

    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        config, columns = self.config, batch.columns
        logprob, old = logits.at_temperature(self.temperature).scores().logprob, columns[_OLD_LOGPROB]
        old.copy_(old.where(~old.isnan(), logprob.detach()))
        log_ratio = logprob - old
        if config.ratio == "sequence":
            ratio = (batch.document_sum(log_ratio) / batch.document_sum(torch.ones_like(old))).exp()
        else:
            ratio = log_ratio.exp()

        advantage, low, high = columns[ADVANTAGE], 1 - config.clip_low, 1 + config.clip_high
        is_clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
        losses = -advantage * ratio.where(~is_clipped, ratio.detach().clamp(low, high))
        difference = old - columns[SAMPLER_LOGPROB]
        if config.max_correction:
            losses = losses * difference.exp().clamp(max=config.max_correction)
        if config.beta:
            gap = columns[REFERENCE_LOGPROB] - logprob
            divergence = (gap.expm1() - gap) * log_ratio.exp()
            losses = losses + config.beta * divergence
            metrics.add_mean("kl", divergence)
        losses = losses * columns[WEIGHT]
        metrics.add_mean("loss", losses)
        metrics.add_mean("clipped_share", is_clipped)
        metrics.add_mean("logprob_difference", difference.abs())
        return (factor * losses.sum(dtype=torch.float64)).float()

    def plain_loss(self, tokens: Tokens) -> Tensor:
        """Return the loss of a step's first update, in which every ratio is 1 and so none is clipped."""
        config, columns, total = self.config, tokens.columns, tokens.logprob[:0].sum()
        for number in tokens.documents.unique():
            own = tokens.documents == number
            logprob = tokens.logprob[own]
            change = logprob - logprob.detach()
            losses = (
                -columns[ADVANTAGE][own] * (change.mean() if config.ratio == "sequence" else change).exp()
            )
            if config.max_correction:
                correction = (logprob.detach() - columns[SAMPLER_LOGPROB][own]).exp()
                losses = losses * correction.clamp(max=config.max_correction)
            if config.beta:
                gap = columns[REFERENCE_LOGPROB][own] - logprob
                losses = losses + config.beta * (gap.exp() - gap - 1) * change.exp()
            total = total + (losses * columns[WEIGHT][own]).sum()
        return total

    def validate(
        self, data: ValidationData, step: int, between_batches: Callable[[], None]
    ) -> tuple[Metrics, int]:
        """Sample and score the validation prompts, with the same random numbers each time. Collective.

        The validation loss is minus the mean reward, so the best step is the one with the highest.
        """
        metrics = Metrics()
        for groups in self.validation_rollouts(data, step, between_batches):
            for group in groups:
                own = summarise([group])
                if "reward" in own.sums:  # each prompt counts once, since its samples are not independent
                    reward = own.sums.pop("reward") / own.counts["reward"]
                    metrics.add_with_error("reward", reward)
                    metrics.add("loss", -reward, 1)
                metrics.merge(own)
        metrics = metrics.gathered(self.policy.world)
        if len(data) and "reward" not in metrics.sums:
            raise BatchError(
                "Every reward is None for every validation prompt; check the columns that they read."
            )
        return metrics, int(metrics.counts.get("entropy", 0))
