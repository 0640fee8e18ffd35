"""torch.compile up to the point where Inductor would write Triton, and the operators that only it runs.

A graph is traced, differentiated and partitioned as for Inductor, goes through Inductor's pass for
asynchronous tensor parallelism where that is asked for, and then runs operator by operator. With
SIMULATED_GPU_TRITON set, inductor.py sends it through all of Inductor first.
"""

import os
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch._decomp import get_decompositions
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)
from torch.distributed import _symmetric_memory as symmetric
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.device import add_kernel, host, note, require, values_wanted

_symm_mem = torch.library.Library("symm_mem", "IMPL")


def backend(wrapper, graph, inputs, inductor=torch._TorchCompileInductorWrapper.__call__, **others):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    if not any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
        return inductor(wrapper, graph, inputs, **others)
    if folder := os.environ.get("SIMULATED_GPU_TRITON"):
        from tests.simulated_gpu.inductor import lower  # slow to import

        return lower(graph, inputs, wrapper.config, Path(folder))
    finish = partial(runnable, options=wrapper.config)
    views = get_decompositions([torch.ops.aten._unsafe_view])  # of Inductor's, the one that its pass needs
    options = {"decompositions": views, "partition_fn": min_cut_rematerialization_partition}
    return aot_autograd(fw_compiler=finish, **options)(graph, inputs)


def runnable(graph, inputs, *, options):
    from torch._inductor.fx_passes import micro_pipeline_tp, post_grad

    if options.get("_micro_pipeline_tp"):
        post_grad.view_to_reshape(graph)
        post_grad.remove_noop_ops(graph.graph)
        options["post_grad_custom_pre_pass"](graph.graph)
        with mock.patch.object(torch.distributed, "is_nccl_available", return_value=True):
            micro_pipeline_tp.micro_pipeline_tp_pass(graph.graph)
        graph.graph.eliminate_dead_code()
        graph.recompile()
    return operator_by_operator(graph)


def operator_by_operator(graph):
    def run(arguments):
        note("compiled graph")
        return graph(*arguments)

    run._boxed_call = True
    return run


def overlapped(name, unfused, *args, **options):
    require(torch.cuda.can_device_access_peer(0, 1), "Symmetric memory needs peer access between the GPUs")
    note(f"overlapped {name}")
    return unfused(*args, **options)


def flex_forward(q, k, v, *rest):
    require(q.shape[-1] >= 16, "NYI: embedding dimension of the query, key, and value must be at least 16")
    note("attention: flex", launches=1)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
    if values_wanted():
        for target, found in zip((out, lse), sdpa_dense(*to_host(q, k, v, *rest)), strict=False):
            host(target).copy_(found)
    return out, lse, torch.empty_like(lse)


def flex_backward(q, k, v, *rest):
    note("attention: flex backward", launches=2)  # the row sums, and the kernel
    grads = [torch.empty_like(x) for x in (q, k, v)]
    if values_wanted():
        for target, found in zip(grads, sdpa_dense_backward(*to_host(q, k, v, *rest)), strict=False):
            host(target).copy_(found)
    return *grads, ()


def to_host(*args):
    """For torch's dense FlexAttention, which goes by the mask's function and never looks at its blocks."""
    return tree_map_only(torch.Tensor, lambda x: host(x).float() if x.is_floating_point() else host(x), args)


def install():
    torch._TorchCompileInductorWrapper.__call__ = backend
    flex_attention.py_impl(torch._C.DispatchKey.CUDA)(flex_forward)
    flex_attention_backward.py_impl(torch._C.DispatchKey.CUDA)(flex_backward)
    # torch's own unfused forms of the two operators that work through symmetric memory.
    for name, unfused in (
        ("all_gather_matmul", symmetric._fused_all_gather_matmul_fallback),
        ("matmul_reduce_scatter", symmetric._fused_matmul_reduce_scatter_fallback),
    ):
        add_kernel(f"fused_{name}", partial(overlapped, name, unfused), _symm_mem)
