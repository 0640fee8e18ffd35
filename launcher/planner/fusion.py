"""Which of a block's tensors still take memory, and for how long, once `torch.compile` has fused its kernels.

Running the compiler for every layout would take minutes, so this applies its two main rules to a trace of the
uncompiled block. A tensor that only passes between fusible operators is never stored. A tensor that the
backward pass can cheaply compute again is not saved for it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# Besides the operators that torch tags as pointwise.
_FUSIBLE = {
    *("_to_copy", "clone", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward"),
    *("sum", "mean", "amax", "native_layer_norm", "native_layer_norm_backward"),
}


@dataclass(frozen=True)
class Operation:
    """One call of an operator. Storages go by number, and those from before the trace are left out."""

    is_fusible: bool
    reads: tuple[int, ...]
    creates: tuple[int, ...]


def is_fusible(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _FUSIBLE


def compiled_lifetimes(
    operations: Sequence[Operation], backward_start: int, sizes: Sequence[float], results: Collection[int]
) -> dict[int, tuple[int, int]]:
    """Return, for each storage that is still allocated, the operations that create it and last read it.

    `results` are the storages that outlive the block: its output and its gradients.
    """
    graph = _Graph(operations)
    stored = {*results}
    for operation in operations:
        if not operation.is_fusible:
            stored.update(operation.reads, operation.creates)
    saved = _choose_saved(graph, backward_start, sizes)
    stored |= saved

    last_read = {storage: graph.created_at[storage] for storage in stored}
    for index, operation in enumerate(operations):
        if operation.is_fusible and stored.isdisjoint(operation.creates):
            continue  # it runs as a part of the kernels that read its result
        at_hand = stored
        if index >= backward_start:
            at_hand = saved | {storage for storage in stored if graph.created_at[storage] >= backward_start}
        for storage in operation.reads:
            last_read.update(dict.fromkeys(graph.sources(storage, at_hand), index))
    last_read.update(dict.fromkeys(results, len(operations)))
    return {storage: (graph.created_at[storage], last) for storage, last in last_read.items()}


class _Graph:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = operations
        self.created_at = {
            storage: index for index, operation in enumerate(operations) for storage in operation.creates
        }

    def sources(self, storage: int, at_hand: Collection[int]) -> Iterator[int]:
        """Yield the storages that a fused kernel must read in order to have the values of `storage`."""
        waiting, seen = [storage], {storage}
        while waiting:
            current = waiting.pop()
            creator = self.operations[self.created_at[current]]
            if current in at_hand or not creator.is_fusible:
                yield current
            else:
                waiting += set(creator.reads) - seen
                seen.update(creator.reads)


def _choose_saved(graph: _Graph, backward_start: int, sizes: Sequence[float]) -> set[int]:
    """Return the storages that the forward pass saves. This is a greedy form of torch's min-cut partition."""
    saved, optional = set(), set()
    for operation in graph.operations[backward_start:]:
        for storage in operation.reads:
            if (created_at := graph.created_at[storage]) >= backward_start:
                continue
            if operation.is_fusible and graph.operations[created_at].is_fusible:
                optional.add(storage)
            else:
                saved.add(storage)
    for storage in sorted(optional - saved):
        extra = set(graph.sources(storage, saved)) - saved
        saved |= extra if sum(sizes[source] for source in extra) <= sizes[storage] else {storage}
    return saved
