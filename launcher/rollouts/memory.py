"""How a device's memory is used while it samples, when no activations or gradients take any."""

from dataclasses import dataclass

import torch

from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.kernels.nf4 import BYTES_PER_VALUE
from launcher.modeling.spec import ModelSpec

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
        spec: ModelSpec,
        teacher: ModelSpec | None,
        shape: MeshShape,
        dtype: torch.dtype,
        device_type: str,
        memory: int,
    ) -> "SamplingMemory":
        rollout, ranks, is_gpu = config.rollout, shape.size // shape.replicate, device_type != "cpu"
        size = sum(parameter.numel() for parameter in spec.network.parameters())
        trained = sum(parameter.numel() for parameter in spec.network.parameters() if parameter.requires_grad)
        is_offloaded = config.offload.parameters and is_gpu
        # The weights, two moments, and any reference.
        state = _held_bytes(spec, dtype) + (12 if config.objective.needs_reference else 8) * trained
        free = memory - (0 if is_offloaded else state / ranks)
        if teacher and not (config.teacher.offload and is_gpu):
            free -= _held_bytes(teacher, dtype) / ranks
        has_dtype = (dtype == torch.float32 or bool(spec.lora_base)) and not spec.quantized
        weights = 0 if ranks == 1 and has_dtype and not is_offloaded else size * dtype.itemsize
        each_token = rollout.gather == "each_token" or (rollout.gather == "auto" and weights > 0.6 * free)
        if each_token:
            weights = 0
        prompts = min(1, 2 / config.objective.samples_per_prompt) * (
            config.train.seq_len - rollout.max_tokens
        )
        own = 1 << (rollout.max_tokens - 1).bit_length()
        return cls(each_token, weights, free - weights, own + prompts, _MOST_SEQUENCES[device_type])

    def sequences(self, bytes_per_token: int) -> int:
        """Return how many sequences to sample at a time."""
        fitting = int(_CACHE_SHARE * self.free / max(1, bytes_per_token * self.tokens))
        return max(1, min(self.most, fitting))


def _held_bytes(spec: ModelSpec, dtype: torch.dtype) -> float:
    """Return the bytes of the weights as all ranks together hold them."""
    itemsizes = dict.fromkeys(spec.lora_base, float(dtype.itemsize)) | dict.fromkeys(
        spec.quantized, BYTES_PER_VALUE
    )
    return sum(weight.numel() * itemsizes.get(name, 4) for name, weight in spec.network.named_parameters())
