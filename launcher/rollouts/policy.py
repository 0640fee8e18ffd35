"""Sampling and scoring the rollouts of some prompts with the weights that are being trained."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from launcher.common.errors import BatchError, LauncherError, describe_exception
from launcher.common.messages import counted
from launcher.config.schema import Config
from launcher.config.targets import check_args, import_callable
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.generation.decoding import cache_bytes_per_token
from launcher.generation.live import LivePredictor
from launcher.generation.sampling import Sampler
from launcher.modeling.spec import ModelSpec
from launcher.parallel.world import World
from launcher.rollouts.memory import SamplingMemory
from launcher.rollouts.rewards import Rewards
from launcher.rollouts.rollout import Complete, Group, Rollout, RolloutSampler, is_finite

log = logging.getLogger(__name__)

Weights = Callable[[], tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]  # gives the shards and the buffers


class Policy:
    """Completes and scores groups of rollouts. Every rank of the world samples prompts of its own."""

    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        world: World,
        dtype: torch.dtype,
        memory: SamplingMemory,
        weights: Weights,
    ) -> None:
        """`spec` has an unsharded network that nothing else uses."""
        self.config, self.world, self.memory, self.weights = config, world, memory, weights
        self.rewards, self.tokenizer = Rewards(config), open_tokenizer(config)
        self.target = None
        if config.rollout.target:
            self.target = import_callable("rollout.target", config.rollout.target)
            check_args("rollout.args", self.target, 2, config.rollout.args)
        self.predictor = LivePredictor(spec, config.train.seq_len, world, dtype, memory.gathers_each_token)
        tokenizer = self.tokenizer
        self.sampler = Sampler(self.predictor, tokenizer.vocab_size, tokenizer.stop_ids, tokenizer.decode)
        self.batch = config.rollout.batch

    def share_of(self, prompts: range) -> range:
        """Return the prompts that this rank samples."""
        return prompts[self.world.rank :: self.world.size]

    def complete(self, groups: Sequence[Group], step: int, steps_done: int) -> dict[str, float]:
        """Sample and score this rank's groups, and return the seconds that each took. Collective.

        `step` chooses the random numbers.
        """
        began = time.perf_counter()
        with self._engine() as complete:
            sampler = RolloutSampler(complete, self.tokenizer, self.config, step)
            self.world.run_and_sync_errors(
                partial(self._sample, [one for group in groups for one in group], sampler)
            )
        sampled = time.perf_counter()
        if not self.rewards.functions:
            return {"sampling_seconds": sampled - began}
        self.world.run_and_sync_errors(partial(self.rewards.score, groups, steps_done))
        return {"sampling_seconds": sampled - began, "reward_seconds": time.perf_counter() - sampled}

    @contextmanager
    def _engine(self) -> Iterator[Complete]:
        """Load the current weights into the inference engine, and yield its function. Collective."""
        with self.predictor.using(*self.weights()):
            if self.batch is None:
                self.batch = self.memory.sequences(cache_bytes_per_token(self.predictor))
                gathers = ", and gathers the weights for each token" if self.predictor.gathers else ""
                log.info("A rank samples up to %s at a time%s.", counted(self.batch, "sequence"), gathers)
            yield partial(self.sampler.complete_here, batch=self.batch)

    def _sample(self, rollouts: list[Rollout], sampler: RolloutSampler) -> None:
        try:
            if self.target and rollouts:
                self._call_target(self.target, rollouts, sampler)
            else:
                sampler.sample(rollouts)
        except LauncherError:
            self.predictor.serve_other_ranks()
            raise
        self.predictor.serve_other_ranks()
        if not all(map(is_finite, rollouts)):
            raise BatchError(
                "The sampler's log-probabilities are not finite. Resume from an earlier checkpoint with a "
                "lower optim.lr, or with precision=bf16 or fp32."
            )

    def _call_target(
        self, target: Callable[..., object], rollouts: list[Rollout], sampler: RolloutSampler
    ) -> None:
        try:
            target(rollouts, sampler, **self.config.rollout.args)
        except (LauncherError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise BatchError(f"rollout.target raised {describe_exception(error)}") from error
        for one in rollouts:
            if not len(one.completion_ids) == len(one.logprobs) == len(one.mask):
                raise BatchError(
                    "rollout.target has changed a rollout's completion_ids; add tokens through the sampler."
                )
            if (
                not one.prompt_ids
                or len(one.prompt_ids) + len(one.completion_ids) > self.config.train.seq_len
            ):
                raise BatchError(
                    "rollout.target has left a rollout with no prompt, or longer than train.seq_len."
                )
