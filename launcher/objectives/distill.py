"""`objective=distill`: matching a teacher's next-token distributions. docs/distillation.md defines it."""

from collections.abc import Callable

import torch
from torch import Tensor

from launcher.batching.batch import Batch, MicroBatch
from launcher.checkpoint.state import NamedState
from launcher.config.schema import Config
from launcher.data.sequences import ValidationData
from launcher.kernels.divergence import Divergence
from launcher.kernels.loss import Logits
from launcher.modeling.lora.updates import base_linear
from launcher.modeling.spec import ModelSpec
from launcher.objectives.base import LOGITS, TEACHER_LOGITS, Model, Objective, Tokens
from launcher.objectives.on_policy import OnPolicy
from launcher.parallel.plan import find
from launcher.parallel.tensor import own_token_ids
from launcher.rollouts.source import batch_of_rollouts, gather_groups, summarise
from launcher.tracking.metrics import Metrics


class Distillation(Objective):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        keys = self.config
        self.divergence = Divergence(keys.divergence, keys.temperature, keys.teacher_share, keys.ce_weight)

    def before_sharding(self, spec: ModelSpec) -> None:
        head = base_linear(find(spec.network, spec.plan.head))
        self.vocab_size = head.out_features if head else None

    def attach(self, model: Model) -> None:
        assert model.teacher
        self.model, self.teacher = model, model.teacher

    def load_frozen_weights(self) -> None:
        mesh, ids = self.model.mesh, range(0)
        if mesh.pp.get_local_rank() == mesh.shape.pp - 1:
            ids = own_token_ids(self.vocab_size or self.teacher.teacher.shared_ids, mesh.tp)
        self.teacher.load_weights(ids)

    def states(self) -> dict[str, NamedState]:
        return {"teacher": self.teacher}

    def prepare(self, batch: Batch) -> Batch:
        return self.teacher.add_hidden_states(batch)

    def loss(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        loss, divergences, cross_entropies = self.divergence(logits, self.teacher.logits(batch), factor)
        metrics.add_mean("loss", divergences + self.config.ce_weight * cross_entropies)
        if self.config.ce_weight:
            metrics.add_mean("divergence", divergences)
        if self.config.ce_weight or not (torch.is_grad_enabled() or self.config.on_policy):
            metrics.add_mean("cross_entropy", cross_entropies)
        return loss

    def plain_loss(self, tokens: Tokens) -> Tensor:
        config, both = self.config, [tokens.columns[LOGITS], tokens.columns[TEACHER_LOGITS]]
        shared = min(logits.shape[1] for logits in both)
        student, teacher = ((logits[:, :shared].double() / config.temperature).softmax(1) for logits in both)
        if config.divergence == "forward_kl":
            total = _kl(teacher, student)
        elif config.divergence == "reverse_kl":
            total = _kl(student, teacher)
        else:
            share = config.teacher_share
            mixture = share * teacher + (1 - share) * student
            total = share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)
        return total.float() - config.ce_weight * tokens.logprob.sum()


class OnPolicyDistillation(OnPolicy, Distillation):
    """The teacher scores completions that the student has sampled."""

    def validate(
        self, data: ValidationData, step: int, between_batches: Callable[[], None]
    ) -> tuple[Metrics, int]:
        model, world = self.model, self.policy.world
        metrics, tokens = Metrics(), 0
        for own in self.validation_rollouts(data, step, between_batches):
            metrics.merge(summarise(own))
            groups = gather_groups(own, world)
            at_once = max(1, self.run_config.train.largest_batch // self.run_config.rollout.eval_samples)
            for first in range(0, len(groups), at_once):
                batch = batch_of_rollouts(groups[first : first + at_once], model.batcher)
                model.forward_only(self.prepare(batch), self.loss, metrics)
                tokens += batch.counts.labelled
        return metrics.gathered(world), tokens


def _kl(first: Tensor, second: Tensor) -> Tensor:
    tiny = torch.finfo(first.dtype).tiny
    return (first * (first.clamp(min=tiny).log() - second.clamp(min=tiny).log())).sum()
