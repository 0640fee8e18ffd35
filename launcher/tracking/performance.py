"""Measuring performance: throughput, MFU, peak memory, and the profiler."""

import logging
import resource
import sys
import time
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from launcher.common import compat
from launcher.config.schema import ProfileConfig
from launcher.kernels.matmul import matmul, matmul_dtype
from launcher.parallel.world import World
from launcher.storage.files import on_disk
from launcher.storage.rundir import RunDirectory
from launcher.tracking.clock import Clock

log = logging.getLogger(__name__)


# A CPU that was busy when its peak was measured would make every MFU too high, so it is measured again.
_SECONDS_BETWEEN_PEAKS = 3


@dataclass(frozen=True)
class Gpu:
    """The maker's nominal figures for a GPU, which MFU and `plan` go by."""

    name: str  # a part of the name that the driver gives
    tflops: float  # dense, 16-bit
    fp32_tflops: float
    memory_gib: float
    link: float  # GB/s each way, to the other GPUs of the node
    network: float  # GB/s each way for each GPU, in the usual cluster
    capability: tuple[int, int]
    per_node: int = 8


# A device is taken for the first of these whose name is a part of its own.
GPUS = (
    Gpu("GB200", 2500, 80, 184, 900, 50, (10, 0), per_node=4),
    Gpu("B200", 2250, 75, 178, 900, 50, (10, 0)),
    Gpu("H200 NVL", 835, 60, 139, 64, 25, (9, 0)),
    Gpu("H200", 989, 67, 139, 450, 50, (9, 0)),
    Gpu("H100 NVL", 835, 60, 93, 64, 25, (9, 0)),
    Gpu("H100 PCIe", 756, 51, 79, 64, 25, (9, 0)),
    Gpu("H100", 989, 67, 79, 450, 50, (9, 0)),
    Gpu("A100", 312, 19.5, 79, 300, 25, (8, 0)),
    Gpu("A100 40GB", 312, 19.5, 39, 300, 25, (8, 0)),
    Gpu("L40S", 362, 91, 44, 32, 6, (8, 9)),
    Gpu("L40", 181, 90, 44, 32, 6, (8, 9)),
    Gpu("L4", 121, 30, 22, 32, 1.5, (8, 9)),
    Gpu("RTX 4090", 165, 82, 23, 32, 1.5, (8, 9)),
    Gpu("V100", 125, 15.7, 31, 150, 6, (7, 0)),
    Gpu("MI300X", 1307, 163, 191, 448, 50, (9, 4)),
)


class Meter:
    """Measures throughput, MFU and peak memory between one reading and the next."""

    def __init__(self, world: World, dtype: torch.dtype, clock: Clock) -> None:
        self.world, self.clock = world, clock
        self.dtype, self.peak = dtype, peak_flops(world.device, dtype)
        self.tokens, self.flops, self.since = 0, 0, clock.training_seconds()

    def add(self, tokens: int, flops: int) -> None:
        self.tokens += tokens
        self.flops += flops

    def read(self) -> dict[str, float]:
        """Return the figures of the steps since the last reading. Collective."""
        memory = self.world.all_reduce_max(peak_memory(self.world.device))
        seconds = max(self.clock.training_seconds() - self.since, 1e-9)
        rate, flops = self.tokens / seconds, self.flops / seconds / self.world.size
        if self.world.device.type == "cpu" and seconds > _SECONDS_BETWEEN_PEAKS:
            self.peak = max(self.peak, peak_flops(self.world.device, self.dtype, repeats=1))
        self.tokens, self.flops, self.since = 0, 0, self.clock.training_seconds()
        return {"tokens_per_s": rate, "mfu": flops / self.peak, "peak_memory_bytes": memory}


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes since the process began: of tensors on a GPU, and of the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def find_gpu(device_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS if gpu.name in device_name), None)


def peak_flops(device: torch.device, dtype: torch.dtype, repeats: int = 5) -> float:
    """Return a device's peak FLOP/s: from GPUS if it is listed, and otherwise measured.

    An fp8 run goes by the 16-bit figure.
    """
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    if gpu:
        if dtype != torch.float32:
            return gpu.tflops * 1e12
        if torch.backends.cuda.matmul.fp32_precision != "tf32":
            return gpu.fp32_tflops * 1e12
    return _measured_once(device, matmul_dtype(dtype, device), repeats, torch.get_num_threads())


@cache
def _measured_once(device: torch.device, dtype: torch.dtype, repeats: int, threads: int) -> float:
    return measure_flops(device, dtype, repeats)


def measure_flops(device: torch.device, dtype: torch.dtype, repeats: int, side: int | None = None) -> float:
    """Return the best FLOP/s of a few square matmuls, by `torch.mm` and by the kernel that training uses."""
    side = side or (4096 if device.type == "cuda" else 512)
    a, b = (torch.rand(side, side, device=device).to(dtype) for _ in range(2))
    best = float("inf")
    for route in (torch.mm, matmul) * repeats:
        began = time.perf_counter()
        route(a, b.T)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best


class Profiler:
    """Writes a trace of a few steps, and a snapshot of their memory, to the run's profile/ folder."""

    def __init__(self, config: ProfileConfig, directory: RunDirectory, world: World, last_step: int) -> None:
        self.config, self.folder, self.rank = config, directory.path / "profile", world.rank
        self.snapshot = config.memory and world.device.type == "cuda"
        self.trace: torch.profiler.profile | None = None
        self.after(last_step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    def after(self, step: int) -> None:
        """Start or finish the trace, if that is due after this step."""
        if step + 1 == self.config.start:
            self.trace = torch.profiler.profile(record_shapes=True, profile_memory=self.config.memory)
            self.trace.start()
            if self.snapshot:
                compat.record_cuda_allocations(True)
        elif self.config.start and step + 1 == self.config.start + self.config.steps:
            self._finish()

    def _finish(self) -> None:
        trace, self.trace = self.trace, None
        if trace is None:
            return
        trace.stop()
        self.folder.mkdir(exist_ok=True)
        with on_disk(self.folder) as folder:
            stem = folder / f"step{self.config.start}_rank{self.rank}"
            trace.export_chrome_trace(f"{stem}.trace.json")
            if self.snapshot:
                compat.dump_cuda_allocations(f"{stem}.memory.pickle")
                compat.record_cuda_allocations(False)
        log.info("Wrote the profile to %s", self.folder)
