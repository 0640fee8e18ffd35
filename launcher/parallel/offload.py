"""Activation offload, and the pinned host memory that it and asynchronous saves use.

torch rounds every pinned allocation up to a power of two and never returns it to the system, so pinning
tensors one by one can take twice their size. The functions here ask only for sizes that waste little.
"""

import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from launcher.common import compat

MAX_WASTE = 1 / 16  # the share of pinned memory that may hold nothing
_ALIGNMENT = 64  # bytes, as for any tensor on the host
_BLOCK_SIZES_TRIED = 6  # from the smallest that holds a tensor, doubling

_Item = tuple[int, int]  # a tensor's aligned size in bytes, and its index


_MIN_BYTES = 4096  # below this, a copy costs more than it frees
LOOKAHEAD = 4  # storages that start their way back before the backward pass asks for them
MAX_IN_FLIGHT = 16  # copies out that the host may run ahead of, each still holding its device memory


class _Offloaded:
    """One storage in host memory, however many saved tensors are views of it."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None, before: list["_Offloaded"]) -> None:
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
    """Move what autograd saves in this block to the host, on a side `stream` (None on a CPU)."""
    offloaded = WeakIdKeyDictionary()
    order: list[_Offloaded] = []

    def pack(tensor: Tensor) -> Any:
        ours = type(tensor) is Tensor and tensor.device == device and not compat.is_parameter_view(tensor)
        if not ours or tensor.nbytes < _MIN_BYTES:
            return tensor.detach()
        storage = tensor.untyped_storage()
        if storage not in offloaded or offloaded[storage].version != compat.version_of(tensor):
            offloaded[storage] = _Offloaded(tensor, stream, order[-LOOKAHEAD:])
            order.append(offloaded[storage])
            if stream is not None and len(order) > MAX_IN_FLIGHT:
                order[-MAX_IN_FLIGHT].copied.synchronize()
        return offloaded[storage], tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield
    finally:
        # From here the autograd graph alone keeps each copy alive, and frees it once it has been used.
        order.clear()
        offloaded.clear()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    offloaded, dtype, view = packed
    data = offloaded.fetch()
    for reference in offloaded.before:
        if (upcoming := reference()) is None:
            break
        upcoming.fetch()
    if offloaded.stream is not None:
        torch.cuda.current_stream(offloaded.device).wait_event(offloaded.copied)
    return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *view)


def rounded_size(size: int) -> int:
    """Return the bytes that torch pins when it is asked for `size`."""
    return 1 << (size - 1).bit_length() if size else 0


def piece_sizes(size: int) -> list[int]:
    """Split `size` bytes into at most five pieces, which rounding enlarges by little in all."""
    pieces = []
    left = size
    while rounded_size(left) - left > MAX_WASTE * size:
        pieces.append(rounded_size(left) // 2)
        left -= pieces[-1]
    return [*pieces, left]


def pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return an empty, contiguous host tensor for each of `tensors`, packed together into pinned blocks.

    A tensor that fills no block well stays in pageable memory, where copying it is slower but as correct.
    """
    packed = {}
    for block_size, items in pack([tensor.nbytes for tensor in tensors]):
        block = torch.empty(block_size, dtype=torch.uint8, pin_memory=True).untyped_storage()
        start = 0
        for size, index in items:
            tensor = tensors[index]
            # A slice of the storage rather than a view, since DCP would clone each view in order to save it.
            storage = block[start : start + tensor.nbytes]
            packed[index] = torch.empty(0, dtype=tensor.dtype).set_(storage).view(tensor.shape)
            start += size
    return [
        packed[index] if index in packed else torch.empty(tensor.shape, dtype=tensor.dtype)
        for index, tensor in enumerate(tensors)
    ]


def pack(sizes: Sequence[int]) -> list[tuple[int, list[_Item]]]:
    """Group tensors of these sizes into blocks. Return each block's size, a power of two, and its items."""
    waiting = sorted((size + -size % _ALIGNMENT, index) for index, size in enumerate(sizes) if size)
    blocks = []
    while waiting:
        for doublings in range(_BLOCK_SIZES_TRIED):
            block_size = rounded_size(waiting[-1][0]) << doublings
            items, rest = _fill(block_size, waiting)
            if sum(size for size, _ in items) >= (1 - MAX_WASTE) * block_size:
                blocks.append((block_size, items))
                waiting = rest
                break
        else:
            waiting.pop()
    return blocks


def _fill(room: int, waiting: list[_Item]) -> tuple[list[_Item], list[_Item]]:
    """Take the largest item that fits until none does. Return those taken and the rest, still sorted."""
    taken, rest = [], list(waiting)
    while fitting := bisect_right(rest, room, key=itemgetter(0)):
        taken.append(rest.pop(fitting - 1))
        room -= taken[-1][0]
    return taken, rest
