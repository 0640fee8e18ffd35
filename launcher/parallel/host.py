"""Facts and settings of the host that need no torch: its GPU driver, its memory and its scheduling."""

import ctypes
import os
import platform
import resource
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def has_gpu_driver() -> bool:
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@cache
def _mallinfo() -> Any:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if function:
        function.restype = _MallocInfo
    return function


def allocated_bytes() -> int:
    """Return the memory that this process is using, without what glibc keeps of the memory that it freed."""
    if _mallinfo() is None:
        return psutil.Process().memory_info().rss
    info = _mallinfo()()
    return info.uordblks + info.hblkhd


def allow_more_files() -> None:
    """Raise the limit on open files, and so on sockets, as far as a user may."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def tune_host() -> None:
    """Tune malloc, oneDNN and the scheduler for training on the CPU.

    This is only for a process of our own, never for one that uses meshlaunch as a library. Call it before
    making process groups, whose threads inherit the scheduling policy.
    """
    # Have glibc keep freed memory, as torch's CUDA allocator does. Otherwise every large tensor is mapped
    # afresh, and the kernel faults in and zeroes each of its pages.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # oneDNN, and torch's layer over it, keep the kernels of 1,024 shapes. Rows of many lengths fill that,
    # with most of a GiB.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    # With every core busy, gloo's network thread would wake by pre-empting the thread whose lock it needs.
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
