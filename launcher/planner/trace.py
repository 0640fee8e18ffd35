"""Measuring the memory and FLOPs of a part of a model by running it on fake tensors.

A trace uses a prime number of sequences. Whatever grows with the batch is then a multiple of that prime, and
nothing else is, so one trace gives the sizes for any number of tokens.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from launcher.common import compat

TRACED_BATCH = 10_007
_MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
# Besides the operators that torch tags as pointwise.
_FUSIBLE = {
    *("_to_copy", "clone", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward"),
    *("sum", "mean", "amax", "native_layer_norm", "native_layer_norm_backward"),
}


@dataclass(frozen=True)
class Footprint:
    """The bytes that one micro-batch needs, beyond those held before its forward pass."""

    kept: float = 0  # saved for the backward pass
    forward: float = 0  # at the peak of that pass
    backward: float = 0  # likewise, with the gradients of the weights


@dataclass(frozen=True)
class _Operation:
    """One call of an operator. Storages are numbered, and those from before the trace are left out."""

    is_fusible: bool
    reads: tuple[int, ...]
    creates: tuple[int, ...]


class Trace:
    """The allocations and FLOPs of a forward and a backward pass through a part of a model."""

    def __init__(self, run: Callable[[], Any], length: int, *, ring: bool, compiled: bool = False) -> None:
        """Trace `run`, a forward pass over TRACED_BATCH sequences of `length` tokens.

        It always runs uncompiled. With `compiled`, the effect of fusion on memory is estimated.
        """
        self.flops = 0.0  # per token, of the matmuls of both passes
        self.attention_passes = 0  # forward ones: recomputation may add a second
        self.query_width = self.kv_width = 0.0  # values per token; the latter of keys and values together
        self._tokens, self._ring = TRACED_BATCH * length, ring
        self._sizes: list[tuple[float, float]] = []  # of each storage, in bytes: fixed, and for each token
        self._numbers = WeakIdKeyDictionary()  # a storage's index in `_sizes`; None if it was there before
        self._operations: list[_Operation] = []
        self._freed_after: dict[int, int] = {}  # from a storage to an operation

        with compat.WatchOperators(self._watch):
            output = compat.tensors_in(run())[0]
            backward_start, self.forward_flops = len(self._operations), self.flops
            if output.requires_grad:
                output.backward(torch.empty_like(output))
        lifetimes = {  # the first and the last operation during which each storage is allocated
            storage: (index, self._freed_after.get(storage, len(self._operations)))
            for index, operation in enumerate(self._operations)
            for storage in operation.creates
        }
        if compiled:
            results = [storage for storage in lifetimes if storage not in self._freed_after]
            sizes = [fixed + per_token * length for fixed, per_token in self._sizes]
            lifetimes = _compiled_lifetimes(self._operations, backward_start, sizes, results)

        changes = np.zeros((len(self._operations) + 2, 2))
        for storage, (first, last) in lifetimes.items():
            changes[first] += self._sizes[storage]
            changes[last + 1] -= self._sizes[storage]
        self._held, self._backward_start = np.cumsum(changes, axis=0), backward_start
        kept = [storage for storage, (first, last) in lifetimes.items() if first < backward_start <= last]
        self.storages = sum(any(self._sizes[storage]) for storage in kept)  # saved for the backward pass
        self._kept = np.sum([(0, 0), *(self._sizes[storage] for storage in kept)], axis=0)
        self.footprint = cache(self._footprint)

    def _footprint(self, tokens: float) -> Footprint:
        kept = float(self._kept @ (1, tokens))
        forward, backward = np.split(self._held @ (1, tokens), [self._backward_start])
        return Footprint(kept, float(forward.max(initial=kept)), float(backward.max(initial=kept)))

    def _allocate(self, fixed: float, per_token: float) -> int:
        self._sizes.append((fixed, per_token))
        return len(self._sizes) - 1

    def _free(self, storage: int) -> None:
        self._freed_after[storage] = len(self._operations) - 1

    def _watch(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        numbers = [self._numbers.setdefault(tensor.untyped_storage(), None) for tensor in inputs]
        created = []
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._numbers:  # a view allocates nothing
                size = storage.nbytes()
                number = (
                    self._allocate(size, 0) if size % TRACED_BATCH else self._allocate(0, size / self._tokens)
                )
                self._numbers[storage] = number
                created.append(number)
                weakref.finalize(storage, self._free, number)
        scratch = []
        if operator.name() == "meshlaunch::attention_backward" and self._ring:
            # Inside the operator: keys and values or their gradients, five times, and the sums in fp32.
            inside = self.kv_width * (5 * inputs[0].element_size() + 4) + self.query_width * 4
            scratch = [self._allocate(0, inside)]
            self._freed_after[scratch[0]] = len(self._operations)
        if created or operator.name().partition(".")[0].endswith("_"):  # the latter works in place
            reads = tuple(number for number in numbers if number is not None)
            fusible = torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _FUSIBLE
            self._operations.append(_Operation(fusible and bool(created), reads, (*created, *scratch)))
        self._count_flops(operator, inputs, outputs)

    def _count_flops(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if operator.overloadpacket in _MATMULS:
            self.flops += 2 * outputs[0].numel() * inputs[-1].shape[-2] / self._tokens
        elif operator.name() == "meshlaunch::grouped_linear":
            self.flops += 2 * outputs[0].numel() * inputs[0].shape[1] / self._tokens
        elif operator.name() == "meshlaunch::grouped_outer":
            self.flops += 2 * inputs[0].numel() * inputs[1].shape[1] / self._tokens
        elif operator.name() == "meshlaunch::attention":
            self.attention_passes += 1
            self.query_width = inputs[0].numel() / self._tokens
            self.kv_width = 2 * inputs[1].numel() / self._tokens


def _compiled_lifetimes(
    operations: Sequence[_Operation], backward_start: int, sizes: Sequence[float], results: Collection[int]
) -> dict[int, tuple[int, int]]:
    """Return, for each storage that survives `torch.compile`, the operations that create and last read it.

    Running the compiler for every strategy would take minutes, so this applies its two main rules to the
    uncompiled trace. A tensor that only passes between fusible operators is never stored. A tensor that the
    backward pass can cheaply compute again is not saved for it. `results` are the storages that outlive the
    block: its output and its gradients.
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
        available = stored
        if index >= backward_start:
            available = saved | {storage for storage in stored if graph.created_at[storage] >= backward_start}
        for storage in operation.reads:
            last_read.update(dict.fromkeys(graph.sources(storage, available), index))
    last_read.update(dict.fromkeys(results, len(operations)))
    return {storage: (graph.created_at[storage], last) for storage, last in last_read.items()}


class _Graph:
    def __init__(self, operations: Sequence[_Operation]) -> None:
        self.operations = operations
        self.created_at = {
            storage: index for index, operation in enumerate(operations) for storage in operation.creates
        }

    def sources(self, storage: int, available: Collection[int]) -> Iterator[int]:
        """Yield the storages that a fused kernel must read in order to have the values of `storage`."""
        waiting, seen = [storage], {storage}
        while waiting:
            current = waiting.pop()
            creator = self.operations[self.created_at[current]]
            if current in available or not creator.is_fusible:
                yield current
            else:
                waiting += set(creator.reads) - seen
                seen.update(creator.reads)


def _choose_saved(graph: _Graph, backward_start: int, sizes: Sequence[float]) -> set[int]:
    """Return the storages that the forward pass saves. This is a greedy form of torch's min-cut partition."""
    saved, optional = set(), set()
    for operation in graph.operations[backward_start:]:
        for storage in operation.reads:
            created_at = graph.created_at[storage]
            if created_at >= backward_start:
                continue
            if operation.is_fusible and graph.operations[created_at].is_fusible:
                optional.add(storage)
            else:
                saved.add(storage)
    for storage in sorted(optional - saved):
        extra = set(graph.sources(storage, saved)) - saved
        saved |= extra if sum(sizes[source] for source in extra) <= sizes[storage] else {storage}
    return saved
