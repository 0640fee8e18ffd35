"""What the objectives share that train on the model's own samples."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace

from launcher.batching.source import BatchSource
from launcher.config.schema import Config
from launcher.data.sequences import TrainData, ValidationData
from launcher.modeling.spec import ModelSpec
from launcher.objectives.base import Model, Objective
from launcher.rollouts.memory import SamplingMemory
from launcher.rollouts.policy import Policy
from launcher.rollouts.rollout import Group, begin_groups
from launcher.rollouts.source import RolloutSource

_VALIDATION_SAMPLES = 256  # that a rank takes at a time


class OnPolicy(Objective):
    uses_dropout = False  # the sampler has none
    is_validated_at_start = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.run_config = config

    def before_sharding(self, spec: ModelSpec) -> None:
        super().before_sharding(spec)
        self.unsharded = replace(spec, network=deepcopy(spec.network))

    def attach(self, model: Model) -> None:
        super().attach(model)
        config, mesh = self.run_config, model.mesh
        teacher = model.teacher.teacher.spec if model.teacher else None
        memory = SamplingMemory.choose(
            config,
            self.unsharded,
            teacher,
            mesh.shape,
            model.dtype,
            mesh.device.type,
            model.memory,
        )
        self.policy = Policy(
            config,
            self.unsharded,
            mesh.world,
            model.dtype,
            memory,
            lambda: (model.parameters, model.buffers()),
        )

    def batch_source(self, data: TrainData, model: Model, last_step: int) -> BatchSource:
        return RolloutSource(data, self.policy, model.batcher)

    def validation_rollouts(
        self, data: ValidationData, step: int, between_batches: Callable[[], None]
    ) -> Iterator[list[Group]]:
        """Yield this rank's groups of each batch of prompts, with fixed random numbers. Collective."""
        policy, samples = self.policy, self.run_config.rollout.eval_samples
        at_once = max(1, _VALIDATION_SAMPLES // samples) * policy.world.size
        for first in range(0, len(data), at_once):
            if first:
                between_batches()
            places = policy.share_of(range(first, min(first + at_once, len(data))))
            groups = begin_groups(data.take(places), places, samples)
            policy.complete(groups, 0, step)
            yield groups
