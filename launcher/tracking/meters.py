"""Throughput and memory."""

import resource
import sys
import time

import torch
import torch.distributed as dist

from launcher.parallel.world import World
from launcher.tracking.peaks import peak_flops


def peak_memory(device: torch.device) -> int:
    """Since the process began: bytes of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    def __init__(self, world: World, dtype: torch.dtype, flops_per_token: int) -> None:
        self.world = world
        self.full_speed = world.size * peak_flops(world.device, dtype) / flops_per_token  # tokens a second
        self.restart()

    def restart(self) -> None:
        self.tokens, self.since = 0, time.perf_counter()

    def read(self) -> dict[str, float]:
        """Over the wall-clock time since the last reading, evaluation and saving included. Collective."""
        memory = torch.tensor(peak_memory(self.world.device))
        dist.all_reduce(memory, dist.ReduceOp.MAX, self.world.host_group)
        rate = self.tokens / (time.perf_counter() - self.since)
        self.restart()
        return {"tokens_per_s": rate, "mfu": rate / self.full_speed, "peak_memory_bytes": int(memory)}
