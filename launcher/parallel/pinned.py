"""Pinned host memory, in the sizes that torch's allocator does not round up.

torch rounds every pinned allocation up to a power of two and never returns it to the system, so pinning
tensors one by one can take twice their size.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

MAX_WASTE = 1 / 16  # the share of pinned memory that may hold nothing
_ALIGNMENT = 64  # bytes, as for any tensor on the host
_BLOCK_SIZES_TRIED = 6  # from the smallest that holds a tensor, doubling

_Item = tuple[int, int]  # a tensor's aligned size in bytes, and its index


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
