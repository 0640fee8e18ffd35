"""The Python side of device.cpp: reaching a tensor's memory, adding kernels, and counting what runs."""

import ctypes
import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.simulated_gpu.build import LIBRARY

library = ctypes.CDLL(os.environ[LIBRARY])
library.count_launches.argtypes, library.count_launches.restype = [ctypes.c_long], ctypes.c_long
library.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_aten = torch.library.Library("aten", "IMPL")


def host(tensor):
    """The same memory as a CPU tensor. What is done with that is no launch and no wait."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    assert storage.nbytes(), "An illegal memory access was encountered: the storage was freed"
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def from_host(tensor, device, dtype=None):
    made = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)
    host(made).copy_(tensor)
    return made


def add_kernel(name, function, namespace=_aten):
    """Make `function` the CUDA kernel of an operator."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        namespace.impl(name, function, "CUDA")


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


@dataclass(eq=False)
class Trace:
    """What the host asked of the device."""

    values: bool  # false: the attention kernels leave their results unwritten, and so take no time
    launches: int = 0  # operators that read or write the device's memory, collectives left out
    events: list = field(default_factory=list)  # in order: kernels and collectives by name, and "wait: CAUSE"
    sent: int = 0  # bytes, point to point

    def count(self, prefix):
        return sum(event.startswith(prefix) for event in self.events)


_traces = []


@contextmanager
def tracing(*, values=True):
    trace, before = Trace(values), library.count_launches(0)
    _traces.append(trace)
    library.listen_to_waits(_note_wait)
    try:
        yield trace
    finally:
        _traces.remove(trace)
        trace.launches = library.count_launches(0) - before
        if not _traces:
            library.listen_to_waits(None)


def note(event, *, launches=0, sent=0):
    library.count_launches(launches)
    for trace in _traces:
        trace.events.append(event)
        trace.sent += sent


def values_wanted():
    return all(trace.values for trace in _traces)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _note_wait(cause):
    note(f"wait: {cause.decode()}")
