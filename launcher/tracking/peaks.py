"""How many operations a second a device can do, which MFU is a share of."""

import time

import torch

from launcher.parallel.precision import product_dtype

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name found in a device's name counts.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 4090": 165,
    "V100": 125,
    "MI300X": 1307,
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the table for 16-bit work on a listed GPU, fp8 runs included; otherwise measured."""
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        if peak := next((peak for known, peak in _PEAKS.items() if known in name), None):
            return peak * 1e12
    return measure_flops(device, product_dtype(dtype, device))


def measure_flops(device: torch.device, dtype: torch.dtype, repeats: int = 5) -> float:
    """The best of a few square matrix products."""
    side = 4096 if device.type == "cuda" else 512
    a, b, out = (torch.rand(side, side, device=device).to(dtype) for _ in range(3))
    best = float("inf")
    for _ in range(repeats):
        began = time.perf_counter()
        torch.mm(a, b.T, out=out)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best
