"""How a device's memory is used while it samples, when no activations or gradients take any."""

from dataclasses import dataclass

import torch

from launcher.config.schema import Config

_MOST_SEQUENCES = {"cpu": 64, "cuda": 512}
_CACHE_SHARE = 0.5  # of what is free. A cache that grows is held twice for a moment


@dataclass(frozen=True)
class SamplingMemory:
    gathers_each_token: bool
    weights: float  # the bytes of the gathered copy
    free: float  # the bytes that are left for the KV cache
    tokens: float  # that the cache holds for one sequence, with its share of the prompts
    most: int  # sequences at a time

    @classmethod
    def choose(
        cls,
        config: Config,
        sizes: tuple[int, int],
        ranks: int,
        dtype: torch.dtype,
        device_type: str,
        memory: int,
    ) -> "SamplingMemory":
        """`sizes` count all parameters and the trained ones. `ranks` share one copy of them."""
        (size, trained), rollout = sizes, config.rollout
        is_offloaded = config.offload.parameters and device_type != "cpu"
        # fp32 weights, two moments, and any reference.
        state = 4 * size + (12 if config.objective.needs_reference else 8) * trained
        if config.lora.rank:
            state -= (4 - dtype.itemsize) * (size - trained)
        free = memory - (0 if is_offloaded else state / ranks)
        is_held = ranks == 1 and not is_offloaded and (dtype == torch.float32 or bool(config.lora.rank))
        weights = 0 if is_held else size * dtype.itemsize
        each_token = rollout.gather == "each_token" or (rollout.gather == "auto" and weights > 0.6 * free)
        if each_token:
            weights = 0
        prompts = min(1, 2 / config.objective.group_size) * (config.train.seq_len - rollout.max_tokens)
        own = 1 << (rollout.max_tokens - 1).bit_length()
        return cls(each_token, weights, free - weights, own + prompts, _MOST_SEQUENCES[device_type])

    def sequences(self, bytes_per_token: int) -> int:
        """Return how many sequences to sample at a time."""
        fitting = int(_CACHE_SHARE * self.free / max(1, bytes_per_token * self.tokens))
        return max(1, min(self.most, fitting))
