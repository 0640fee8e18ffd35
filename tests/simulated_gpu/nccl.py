"""NCCL's rules, over gloo. They are those of nccl.h and of torch's ProcessGroupNCCL.cpp.

- A communicator is made at its first use, which waits for every member.
- Collectives and batched transfers use the group's communicator; a lone transfer uses one for its pair.
- A communicator runs its operations in order, and knows no tags.
- All sides give the same operation, dtype and count, in contiguous tensors on their own device.

Where NCCL would hang or corrupt memory, this raises.
"""

import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_gpu.device import host, note, require

COLLECTIVES = {
    "allreduce_": "all-reduce",
    "allreduce_coalesced_": "all-reduce",
    "broadcast_": "broadcast",
    "allgather_": "all-gather",
    "_allgather_base_": "all-gather",
    "allgather_into_tensor_coalesced_": "all-gather",
    "reduce_scatter_": "reduce-scatter",
    "_reduce_scatter_base_": "reduce-scatter",
    "reduce_scatter_tensor_coalesced_": "reduce-scatter",
    "alltoall_base_": "all-to-all",
}

_c10d = torch.library.Library("c10d", "IMPL")
_communicators = {}
_gloo_send, _gloo_recv = dist.ProcessGroup.send, dist.ProcessGroup.recv


def patience():
    return float(os.environ.get("SIMULATED_GPU_PATIENCE", 120))


def communicator(group, peer=None):
    """The thread that runs its operations."""
    members = range(group.size()) if peer is None else sorted((group.rank(), peer))
    key = group, str(members)
    if key not in _communicators:
        store, name, deadline = group.get_group_store(), f"nccl/{members}", time.monotonic() + patience()
        store.add(name, 1)
        while (came := store.add(name, 0)) < len(members):
            hang = (
                f"NCCL hangs: {came} of the {len(members)} ranks of {group.group_desc} made their first call"
            )
            require(time.monotonic() < deadline, hang)
            time.sleep(0.005)
        _communicators[key] = ThreadPoolExecutor(1, "nccl")
    return _communicators[key]


@dataclass
class Work:
    future: object

    def wait(self, *_):
        try:
            self.future.result(patience())
        except TimeoutError:
            raise RuntimeError("NCCL hangs: a transfer has no partner on its communicator") from None
        return True


def buffer(tensor):
    require(tensor.is_cuda, "NCCL takes CUDA tensors only")
    here = torch.cuda.current_device()
    require(tensor.device.index == here, f"The tensor is on {tensor.device}, and this thread on cuda:{here}")
    require(tensor.is_contiguous(), "Tensors must be contiguous")
    require(tensor.dtype != torch.int16, "Unconvertible NCCL type")
    is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
    return host(tensor).view(torch.uint8) if is_fp8 else host(tensor)


def digest(call):
    return torch.tensor([zlib.crc32(str(call).encode())])


def collective(operator, name, *args):
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    buffers = tree_map_only(torch.Tensor, buffer, args)
    note(f"{name} over {group.group_desc}")
    Work(communicator(group).submit(int)).wait()  # for the transfers before it

    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    call = name, [(x.dtype, x.numel() if name != "all-to-all" else None) for x in tensors]
    theirs = [digest(call) for _ in range(group.size())]
    group.allgather([theirs], [digest(call)]).wait()
    require(len({int(other) for other in theirs}) == 1, f"NCCL's ranks disagree; this one called {call}")

    result = operator(*buffers)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def transfer(group, moves, *, batched):
    """`moves` are (sends, tensor, peer). Those of a batch make progress together."""
    buffers = [buffer(tensor) for _, tensor, _ in moves]
    for sends, tensor, _ in moves:
        note("send" if sends else "receive", sent=tensor.nbytes * sends)
    tag = 100 + batched  # a batch never meets a lone transfer

    def run():
        calls = [(tensor.dtype, tensor.numel()) for _, tensor, _ in moves]
        headers = [digest(call) for call in calls]
        for parts in (headers, buffers):
            works = [
                (_gloo_send if sends else _gloo_recv)(group, [part], peer, tag)
                for (sends, _, peer), part in zip(moves, parts, strict=True)
            ]
            for work in works:
                work.wait()
            agree = all(header == digest(call) for header, call in zip(headers, calls, strict=True))
            require(agree, f"NCCL's ranks disagree; this one expected {calls}")

    return Work(communicator(group, None if batched else moves[0][2]).submit(run))


def send(group, tensors, peer, tag):
    if not tensors[0].is_cuda:
        return _gloo_send(group, tensors, peer, tag)
    return transfer(group, [(True, tensors[0], peer)], batched=False)


def receive(group, tensors, peer, tag):
    if not tensors[0].is_cuda:
        return _gloo_recv(group, tensors, peer, tag)
    return transfer(group, [(False, tensors[0], peer)], batched=False)


def batch_isend_irecv(operations, on_gloo=dist.batch_isend_irecv):
    if not operations[0].tensor.is_cuda:
        return on_gloo(operations)
    moves = [(op.op is dist.isend, op.tensor, op.group_peer) for op in operations]
    return [transfer(operations[0].group, moves, batched=True)]  # one work for them all


def init_process_group(backend=None, *args, on_gloo=dist.init_process_group, **options):
    return on_gloo("gloo" if "nccl" in (backend or "nccl") else backend, *args, **options)


def install():
    for operator, name in COLLECTIVES.items():
        _c10d.impl(operator, partial(collective, getattr(torch.ops.c10d, operator).default, name), "CUDA")
    dist.ProcessGroup.send, dist.ProcessGroup.recv = send, receive
    for module in (dist, distributed_c10d):
        module.init_process_group, module.batch_isend_irecv = init_process_group, batch_isend_irecv
