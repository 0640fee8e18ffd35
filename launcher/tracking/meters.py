"""Throughput and memory."""

import resource
import sys
import time

import torch
import torch.distributed as dist

from launcher.parallel.world import World
from launcher.tracking.peaks import peak_flops

# A CPU that was busy when its peak was measured would make every MFU too high, so it is measured again.
_SECONDS_BETWEEN_PEAKS = 3


def peak_memory(device: torch.device) -> int:
    """Since the process began: bytes of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    def __init__(self, world: World, dtype: torch.dtype, flops_per_token: int, flops_per_score: int) -> None:
        self.world, self.flops_per_token, self.flops_per_score = world, flops_per_token, flops_per_score
        self.dtype, self.peak = dtype, peak_flops(world.device, dtype)
        self.restart()

    def restart(self) -> None:
        self.tokens, self.flops, self.since = 0, 0, time.perf_counter()

    def add(self, tokens: int, scores: int) -> None:
        self.tokens += tokens
        self.flops += tokens * self.flops_per_token + scores * self.flops_per_score

    def read(self) -> dict[str, float]:
        """Over the wall-clock time since the last reading, evaluation and saving included. Collective."""
        memory = torch.tensor(peak_memory(self.world.device))
        dist.all_reduce(memory, dist.ReduceOp.MAX, self.world.host_group)
        seconds = time.perf_counter() - self.since
        rate, flops = self.tokens / seconds, self.flops / seconds / self.world.size
        self.restart()
        if self.world.device.type == "cpu" and seconds > _SECONDS_BETWEEN_PEAKS:
            self.peak = max(self.peak, peak_flops(self.world.device, self.dtype, repeats=1))
        return {"tokens_per_s": rate, "mfu": flops / self.peak, "peak_memory_bytes": int(memory)}
