"""What a device can do at best: MFU is a share of it, and `plan` goes by it."""

import time
from dataclasses import dataclass
from functools import cache

import torch

from launcher.kernels.matmul import matmul, matmul_dtype


@dataclass(frozen=True)
class Gpu:
    """The maker's nominal figures."""

    name: str  # a part of the name that the driver gives
    tflops: float  # dense, 16-bit
    fp32_tflops: float
    memory_gib: float
    link: float  # GB/s each way, to the other GPUs of the node
    network: float  # GB/s each way for each GPU, in the usual cluster
    capability: tuple[int, int]
    per_node: int = 8


# The first name found in a device's name counts.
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


def find_gpu(device_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS if gpu.name in device_name), None)


def peak_flops(device: torch.device, dtype: torch.dtype, repeats: int = 5) -> float:
    """From the table for a listed GPU, where an fp8 run goes by the 16-bit figure; otherwise measured."""
    if device.type == "cuda" and (gpu := find_gpu(torch.cuda.get_device_name(device))):
        if dtype != torch.float32:
            return gpu.tflops * 1e12
        if torch.backends.cuda.matmul.fp32_precision != "tf32":
            return gpu.fp32_tflops * 1e12
    return _measured_once(device, matmul_dtype(dtype, device), repeats, torch.get_num_threads())


@cache
def _measured_once(device: torch.device, dtype: torch.dtype, repeats: int, threads: int) -> float:
    return measure_flops(device, dtype, repeats)


def measure_flops(
    device: torch.device, dtype: torch.dtype, repeats: int = 5, side: int | None = None
) -> float:
    """The best of a few square matrix products, by torch's own route and by the one that training takes."""
    side = side or (4096 if device.type == "cuda" else 512)
    a, b = (torch.rand(side, side, device=device).to(dtype) for _ in range(2))
    best = float("inf")
    for route in (torch.mm, matmul) * repeats:
        began = time.perf_counter()
        route(a, b.T)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best
