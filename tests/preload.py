"""What the fork server holds, so that no rank or command forked from it pays for these imports."""

import ctypes
import gc
import importlib
import itertools
import os
import sys
from unittest import mock

from launcher.config.hydra.compose import load_config
from launcher.parallel.host import has_gpu_driver

MODULES = [
    *("torch._dynamo", "pytest", "launcher.cli.main", "launcher.sweep.run", "launcher.api"),
    "launcher.parallel.pipeline",
]
_PR_SET_TIMERSLACK, _SLACK_NANOSECONDS = 29, 200_000_000
_GROUPS_OF_A_RUN = 20  # these are left as they are, so a single run is the one that users get


def let_idle_groups_sleep():
    """Each gloo group has a thread that wakes every 10 ms, and a launch of many cases keeps hundreds.

    On eight ranks that fills a core. A thread inherits its maker's timer slack, which delays no traffic.
    """
    c10d, prctl = sys.modules["torch.distributed.distributed_c10d"], ctypes.CDLL(None).prctl
    make, numbers, kept = c10d._new_process_group_helper, itertools.count(), []

    def make_with_slack(*args, **options):
        if next(numbers) < _GROUPS_OF_A_RUN:
            return make(*args, **options)
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_SLACK_NANOSECONDS))
        try:
            kept.append(make(*args, **options))  # freeing one would wait for its thread to wake
            return kept[-1]
        finally:
            prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(0))  # the default

    c10d._new_process_group_helper = make_with_slack


def import_peft():
    """Import peft without starting the CUDA driver, after which no forked rank could use a GPU.

    It imports torchao and bitsandbytes, which look for a GPU. So the simulated ones are hidden for that time.
    """
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        importlib.import_module("peft")
        importlib.import_module("launcher.kernels.nf4").bitsandbytes_operators()
    sys.modules["torch.utils._triton"].has_triton.cache_clear()  # which has noted that there is no GPU


# A collection in a child would walk these objects, and so copy every page that holds one.
gc.disable()
for name in MODULES:
    importlib.import_module(name)
if not has_gpu_driver():  # a real driver starts even if its GPUs are hidden
    import_peft()
if sys.platform == "linux":
    let_idle_groups_sleep()
load_config(["data=files", "data.path=any", "precision=fp32"])
gc.freeze()
gc.enable()
