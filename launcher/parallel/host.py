"""Settings of the process that make training on a CPU quicker."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_host(device: torch.device) -> None:
    """Have glibc keep freed memory, as torch's CUDA allocator does.

    Otherwise every large tensor is mapped afresh, and the kernel faults in and zeroes each of its pages.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
