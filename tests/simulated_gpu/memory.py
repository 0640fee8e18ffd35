"""The memory of a simulated GPU: what stands in for the allocator's statistics, and a way to measure it."""

import ast
import os
import tempfile
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

_BLOCK = 512  # bytes, to a multiple of which CUDA's caching allocator rounds every tensor


@dataclass
class Usage:
    peak: int = 0  # bytes on the device, as `max_memory_allocated` counts them
    pinned: int = 0  # bytes of all pinned allocations, each rounded up to a power of two as torch does


class _Allocations(TorchDispatchMode):
    """Sees the results of operators, and so not the scratch memory of the CPU kernels that stand in."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.usage, self.sizes, self.total = Usage(), {}, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # a DTensor comes back here as its local tensor
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cuda:
                self.note(tensor.untyped_storage())
        if (kwargs or {}).get("pin_memory") and result.nbytes:
            self.usage.pinned += 1 << (result.nbytes - 1).bit_length()
        return result

    def note(self, storage):
        if storage._cdata not in self.sizes:
            weakref.finalize(storage, self.free, storage._cdata)
        self.free(storage._cdata)
        self.sizes[storage._cdata] = size = storage.nbytes() + -storage.nbytes() % _BLOCK
        self.total += size
        self.usage.peak = max(self.usage.peak, self.total)

    def free(self, key):
        self.total -= self.sizes.pop(key, 0)


@contextmanager
def measuring():
    """Count the memory that this thread and its backward passes allocate inside the block."""
    allocations, resize = _Allocations(), torch.UntypedStorage.resize_

    def noted_resize(storage, size):  # which is how FSDP gathers and frees weights
        resize(storage, size)
        if storage.device.type == "cuda":
            allocations.note(storage)
        return storage

    with mock.patch.object(torch.UntypedStorage, "resize_", noted_resize), allocations:
        yield allocations.usage


@contextmanager
def allocating_as_inductor():
    """Run compiled graphs by the code that Inductor generates, with its Triton kernels left out.

    Each buffer is then allocated, reused and freed as on a GPU. It holds no meaningful values, so a model
    that routes tokens by them cannot run.
    """
    from tests.simulated_gpu import inductor  # slow to import

    def load(folder, *args, write_source=inductor.write_source, **options):
        before = set(folder.glob("*.py"))
        write_source(folder, *args, **options)
        (written,) = set(folder.glob("*.py")) - before
        return _without_kernels(written.read_text())

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SIMULATED_GPU_TRITON=folder),
        mock.patch.object(inductor, "write_source", load),
    ):
        yield


def _without_kernels(source):
    """Return the `call` function of a module that Inductor generated."""
    from torch._inductor.async_compile import AsyncCompile

    def empty(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    module = ast.parse(source)
    module.body = [node for node in module.body if "_cuda_getCurrentRawStream" not in ast.unparse(node)]
    names = {"__name__": "generated"}
    kernel = mock.NonCallableMock(run=lambda *args, **options: None)
    with mock.patch.object(AsyncCompile, "triton", return_value=kernel):
        exec(compile(module, "generated", "exec"), names)
    names.update(empty_strided_cuda=empty, get_raw_stream=lambda index: 0)

    def call(arguments):
        with mock.patch.object(torch.cuda, "_DeviceGuard", nullcontext):
            return names["call"](arguments)

    call._boxed_call = True
    return call


def memory_allocated(device=None):
    """A simulated GPU's memory is the host's heap."""
    from launcher.parallel.host import allocated_bytes  # not while torch is being imported

    return allocated_bytes()


def install():
    torch.cuda.memory_allocated = memory_allocated
