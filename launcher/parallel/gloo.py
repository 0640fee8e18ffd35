"""FSDP's two collectives as direct sends, for gloo.

gloo's reduce-scatter is an all-reduce and a slice, which moves twice the bytes, and its all-gather goes
through a second buffer.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Direct:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Direct):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():
            parts[group.rank()] = input_tensor
        for to, source in _partners(group):
            _swap(input_tensor, to, parts[source], source, group)


class ReduceScatter(_Direct):
    """Always a sum, which is the only reduction that `apply_fsdp` asks for."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]
        for to, source in _partners(group):
            _swap(parts[to], to, output_tensor, source, group)
            last = (to + 1) % group.size() == group.rank()
            torch.add(total, output_tensor, out=output_tensor if last else total)


def _partners(group: dist.ProcessGroup) -> list[tuple[int, int]]:
    rank, size = group.rank(), group.size()
    return [((rank + shift) % size, (rank - shift) % size) for shift in range(1, size)]


def _swap(sent: Tensor, to: int, received: Tensor, source: int, group: dist.ProcessGroup) -> None:
    for transfer in (group.recv([received], source, 0), group.send([sent], to, 0)):
        transfer.wait()
