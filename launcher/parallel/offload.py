"""Activation offload: what the backward pass needs waits in host memory, copied there on a side stream."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from launcher.parallel import compat
from launcher.parallel.pinned import piece_sizes

_MIN_BYTES = 4096  # below this, a copy costs more than it frees
LOOKAHEAD = 4  # storages that start their way back before the backward pass asks for them
MAX_IN_FLIGHT = 16  # copies out that the host may run ahead of, each still holding its device memory


class _Parked:
    """One storage in host memory, however many saved tensors are views of it."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None, before: list["_Parked"]) -> None:
        self.device, self.stream, self.version = tensor.device, stream, compat.version_of(tensor)
        self.before = [weakref.ref(earlier) for earlier in reversed(before)]
        self.fetched: Tensor | None = None
        source = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.sizes = piece_sizes(len(source))
        self.host = [torch.empty(n, dtype=torch.uint8, pin_memory=stream is not None) for n in self.sizes]
        self._copy(self.host, source.split(self.sizes), on_device=source)

    def fetch(self) -> Tensor:
        if self.fetched is None:
            self.fetched = torch.empty(sum(self.sizes), dtype=torch.uint8, device=self.device)
            self._copy(self.fetched.split(self.sizes), self.host, on_device=self.fetched)
        return self.fetched

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], *, on_device: Tensor) -> None:
        if self.stream is None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        on_device.record_stream(self.stream)  # or the allocator could reuse it in the middle of the copy
        self.copied = self.stream.record_event()


@contextmanager
def offloaded_activations(device: torch.device, stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Park what autograd saves inside this block. `stream` is None on a CPU."""
    parked = WeakIdKeyDictionary()
    order: list[_Parked] = []

    def pack(tensor: Tensor) -> Any:
        ours = type(tensor) is Tensor and tensor.device == device and not compat.is_parameter_view(tensor)
        if not ours or tensor.nbytes < _MIN_BYTES:
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage not in parked or parked[storage].version != compat.version_of(tensor):
            parked[storage] = _Parked(tensor, stream, order[-LOOKAHEAD:])
            order.append(parked[storage])
            if stream is not None and len(order) > MAX_IN_FLIGHT:
                order[-MAX_IN_FLIGHT].copied.synchronize()
        return parked[storage], tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield
    finally:
        # From here the autograd graph alone keeps each copy alive, and frees it once it has been used.
        order.clear()
        parked.clear()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    parked, dtype, view = packed
    data = parked.fetch()
    for reference in parked.before:
        if (upcoming := reference()) is None:
            break
        upcoming.fetch()
    if parked.stream is not None:
        torch.cuda.current_stream(parked.device).wait_event(parked.copied)
    return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *view)
