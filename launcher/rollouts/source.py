"""The batches of online RL. Rollouts are saved before they are trained on, and a resume replays them."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from typing import Any

from launcher.batching.batch import Batch
from launcher.batching.micro_batcher import MicroBatcher
from launcher.batching.source import BatchSource
from launcher.checkpoint.fingerprints import code_fingerprints
from launcher.common.errors import UsageError
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten
from launcher.config.schema import Config, with_learning_rate
from launcher.data.sequences import TrainData
from launcher.parallel.world import World
from launcher.rollouts.packing import PackedRollouts
from launcher.rollouts.policy import Policy
from launcher.rollouts.rewards import has_signal
from launcher.rollouts.rollout import Group, Rollout, begin_groups
from launcher.storage.files import digest
from launcher.storage.rollouts import prune_rollouts, read_rollouts, write_rollouts
from launcher.storage.rundir import RunDirectory, from_known_fields, run_of
from launcher.tracking.metrics import Metrics

log = logging.getLogger(__name__)


class RolloutSource(BatchSource):
    def __init__(self, data: TrainData, policy: Policy, batcher: MicroBatcher) -> None:
        self.data, self.policy, self.batcher = data, policy, batcher
        self.config, self.world = policy.config, policy.world
        self.run = RunDirectory(str(self.config.run.dir))
        config = with_learning_rate(self.config, batcher.spec.width)
        self.settings = digest(_deciding_settings(config), batcher.spec.identity)
        self.may_replay = True  # until a step has been sampled anew

    def batch(self, step: int) -> Batch:
        config, world = self.config, self.world
        places = range(config.train.batch_at(step))
        # Every rank reads all prompts, which is cheap, so that their hash does not depend on the mesh.
        prompts = self.data.batch(step, places)
        origin = digest(
            self.settings, prompts.tokens[prompts.is_text].tolist(), list(map(bytes.hex, prompts.records))
        )[:16]
        groups = world.run_on_rank0(partial(self._saved, step, origin)) if self.may_replay else []
        self.may_replay, seconds = bool(groups), {}
        if not groups:
            everything = begin_groups(prompts, places, config.objective.samples_per_prompt)
            own = [everything[place] for place in self.policy.share_of(places)]
            seconds = self.policy.complete(own, step, step - 1)
            groups = gather_groups(own, world)
            world.run_on_rank0(partial(self._save, step, origin, groups))

        batch, metrics = batch_of_rollouts(groups, self.batcher), summarise(groups)
        if config.objective.rewards:
            metrics.add("no_signal_share", sum(not has_signal(group) for group in groups), len(groups))
        return replace(batch, metrics=metrics.means() | seconds)

    def _saved(self, step: int, origin: str) -> list[Group]:
        """Return the step's saved rollouts, if they came from these prompts and settings."""
        config, runs = self.config, [self.run]
        if config.resume == "never" and step == 1:
            return []
        if config.resume not in ("auto", "never"):  # a branch replays those of the run that it comes from
            with suppress(UsageError):
                runs.append(run_of(config.resume))
        for run in runs:
            samples = read_rollouts(run, step)
            if not samples:
                continue
            if any(sample.get("origin") != origin for sample in samples):
                log.info(
                    "The saved rollouts from step %d on came from other settings, and are not used.", step
                )
                return []
            if len(samples) != config.train.batch_at(step) * config.objective.samples_per_prompt:
                raise UsageError(
                    f"{run.rollouts_file(step)} lacks samples; delete it to sample that step again."
                )
            log.info("Step %d replays its saved rollouts.", step)
            groups = as_groups(samples)
            if run is not self.run:
                self._save(step, origin, groups)
            return groups
        return []

    def _save(self, step: int, origin: str, groups: list[Group]) -> None:
        write_rollouts(self.run, step, ({**vars(one), "origin": origin} for group in groups for one in group))
        outdated = step - self.config.rollout.keep
        if outdated > 0:
            if self.config.checkpointing.mode != "none":
                outdated = min(outdated, max(self.run.checkpoints(), default=0))
            prune_rollouts(self.run, outdated)


def gather_groups(own: list[Group], world: World) -> list[Group]:
    """Return every rank's groups, in the order of their prompts. Collective."""
    groups = [group for part in world.all_gather_object(own) for group in part]
    return sorted(groups, key=lambda group: group[0].place)


def batch_of_rollouts(groups: Sequence[Group], batcher: MicroBatcher) -> Batch:
    """Pack a global batch of rollouts, and return this rank's part. Collective."""
    packed = PackedRollouts(groups, batcher.config, batcher.spec)
    batcher = batcher.resized(len(packed), keeps_shape=True)
    return batcher.cut(packed.take(batcher.rows), batcher.mesh.world.host_group)


def as_groups(samples: list[dict[str, Any]]) -> list[Group]:
    """Return the groups of a step's saved samples."""
    rollouts: list[Rollout] = [from_known_fields(Rollout, sample) for sample in samples]
    return [list(group) for _, group in groupby(rollouts, lambda one: one.place)]


def _deciding_settings(config: Config) -> list[tuple[str, object]]:
    """Return the keys and the hashes of code that can change a rollout, or the weights that it comes from."""
    keys = flatten(asdict(config)) | {f"{key}.code": code for key, code in code_fingerprints(config).items()}
    return sorted((key, value) for key, value in keys.items() if _can_decide(key))


def _can_decide(key: str) -> bool:
    # Another precision is like the sampler's own rounding, for which the loss corrects.
    return Trait.INCIDENTAL not in traits(key) and not key.startswith("precision.")


def summarise(groups: Sequence[Group]) -> Metrics:
    """Return the metrics of scored rollouts. A reward's mean leaves out the samples that it skips."""
    metrics = Metrics()
    for group in groups:
        for one in group:
            named = {"reward": one.reward} | {f"reward/{name}": value for name, value in one.rewards.items()}
            for name, value in named.items():
                if value is not None:
                    metrics.add(name, value, 1)
            metrics.add("completion_length", len(one.completion_ids), 1)
            metrics.add("truncated_share", one.finish_reason == "length", 1)
            metrics.add("entropy", one.entropy, sum(one.mask))
    return metrics
