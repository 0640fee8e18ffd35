"""CUDA graphs, and the debug mode that warns of waits.

As on a GPU, a capture changes no memory, refuses any wait for the device, and fixes the address of every
tensor and the value of every other argument. A replay runs no Python of the captured code.
"""

import warnings
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu.device import host, note, require, tracing


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = (
            dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        )
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = [x for x in tree_leaves(given.get(argument.name)) if x is not None and x.is_cuda]
                self.overwritten += [(host(x), host(x).clone()) for x in written]
        result = operator(*args, **kwargs)
        if not operator.is_view and any(getattr(x, "is_cuda", False) for x in tree_leaves(result)):
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result)))
            )
        return result

    def replay(self):
        note("graph")
        for operator, args, kwargs, result in self.calls:
            for kept, fresh in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if kept.data_ptr() != fresh.data_ptr():
                    host(kept).copy_(host(fresh))


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()
    with tracing() as trace, cuda_graph:
        yield
    require(not trace.count("wait"), "CUDA error: operation not permitted when stream is capturing")
    for memory, before in reversed(cuda_graph.overwritten):
        memory.copy_(before)


_debugging, _traces = ExitStack(), []


def set_sync_debug_mode(mode):
    """torch warns at each wait. Here the warning comes when the mode is turned off."""
    _debugging.close()
    if _traces and _traces.pop().count("wait"):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    if mode in (1, "warn"):
        _traces.append(_debugging.enter_context(tracing()))


def install():
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        graph=graph,
        set_sync_debug_mode=set_sync_debug_mode,
        get_sync_debug_mode=lambda: len(_traces),
    )
