"""CUDA's rule on forks: once a process has started the driver, no process forked from it can use a GPU.

`torch.cuda.is_available()` is enough to start the driver, and some libraries call it as they are imported.
`device_count()` asks NVML instead, and is safe. The rule is that of torch's `torch/cuda/__init__.py`.
"""

import os
import traceback
from functools import wraps

import torch

# Every use of a GPU begins with one of these.
STARTS_THE_DRIVER = (
    "init",
    "_lazy_init",
    "set_device",
    "current_device",
    "get_device_properties",
    "get_device_capability",
    "get_device_name",
)


class Driver:
    process = None  # the id of the process that started it
    origin = ""  # and the calls that did


def start_driver():
    if Driver.process is None and torch.cuda.device_count():
        calls = [frame for frame in traceback.extract_stack()[:-2] if "importlib" not in frame.filename]
        Driver.process, Driver.origin = os.getpid(), "".join(traceback.format_list(calls[-4:]))


def asking(function):
    @wraps(function)
    def ask():
        if not torch.compiler.is_compiling() and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
            start_driver()
        return function()

    return ask


def using(function):
    @wraps(function)
    def use(*args, **options):
        if not torch.compiler.is_compiling():
            start_driver()
            if Driver.process not in (None, os.getpid()):
                raise RuntimeError(
                    "Cannot re-initialize CUDA in forked subprocess. "
                    f"Its parent started the driver here:\n{Driver.origin}"
                )
        return function(*args, **options)

    return use


def install():
    torch.cuda.is_available = asking(torch.cuda.is_available)
    for name in STARTS_THE_DRIVER:
        setattr(torch.cuda, name, using(getattr(torch.cuda, name)))
