"""The real Inductor, as far as the Triton source that it generates for a graph.

The source is written to a file and never run: the graph then runs operator by operator. Only what would
need a real device is replaced, which is its properties, benchmarks, and loading the compiled kernels.
"""

import copy
import itertools
import os
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._inductor.graph import GraphLowering
from torch.utils import _triton
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu.compiler import operator_by_operator

WITHOUT_A_DEVICE = {"shape_padding": False, "fx_graph_cache": False, "compile_threads": 1}
H100_LIMITS = {
    "warp_size": 32,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_multiprocessor": 228 << 10,
    "L2_cache_size": 50 << 20,
}
_numbers = itertools.count()


class Generated(BaseException):
    """Carries the source out of Inductor, past its handlers of errors."""


def lower(graph, inputs, options, folder):
    """Compile a graph of Dynamo's, and write the source of its forward and backward graphs to `folder`."""
    inner = partial(write_source, folder)
    with inductor_without_a_device():
        return compile_fx.compile_fx(graph, inputs, inner, config_patches=options | WITHOUT_A_DEVICE)


def write_source(folder, graph, inputs, **options):
    with _disable_current_modes():  # Inductor's passes change the graph, so they get a copy
        copied = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    copied.meta.update(graph.meta)
    try:
        with inductor_without_a_device():  # a backward graph may be compiled later, at its first use
            compile_fx.compile_fx_inner(copied, inputs, **options)
    except Generated as generated:
        direction = "backward" if options.get("is_backward") else "forward"
        folder.mkdir(parents=True, exist_ok=True)
        name = f"rank{os.environ.get('RANK', 0)}_{next(_numbers):03}_{direction}.py"
        (folder / name).write_text(generated.args[0])
    return operator_by_operator(graph)


def generate(lowering):
    raise Generated(lowering.codegen()[0].value)


def properties(device=None, basic=torch.cuda.get_device_properties):
    found = copy.copy(basic(device))
    vars(found).update({"gcnArchName": found.name} | H100_LIMITS | vars(found))
    return found


def inductor_without_a_device():
    stack = ExitStack()
    for owner, name, value in (
        (GraphLowering, "compile_to_module", generate),
        (torch.cuda, "get_device_properties", properties),
        (CudaInterface, "get_device_properties", staticmethod(properties)),
        (CudaInterface.Worker, "get_device_properties", staticmethod(properties)),
        (CudaInterface, "raise_if_triton_unavailable", staticmethod(lambda device=None: None)),
        (_triton, "triton_hash_with_backend", lambda: "simulated"),
        (torch.distributed, "is_nccl_available", lambda: True),
    ):
        stack.enter_context(mock.patch.object(owner, name, value))
    stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
    return stack
