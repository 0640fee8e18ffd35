"""What a piece of a model allocates and multiplies, seen by running it on fake tensors.

A trace takes a prime number of rows. Whatever grows with the batch is then a multiple of that prime, and
nothing else is, so one trace gives the sizes for any number of tokens.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from launcher.parallel import compat

ROWS = 10_007
_MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


@dataclass(frozen=True)
class Footprint:
    """Bytes of one micro-batch, above what was held before its forward pass."""

    kept: float = 0  # between the two passes
    forward: float = 0  # at the height of that pass
    backward: float = 0  # likewise, with the gradients of the weights


class Trace:
    def __init__(self, run: Callable[[], Any], columns: int, *, ring: bool) -> None:
        """`run` is a forward pass over ROWS rows of `columns` tokens."""
        self.flops = 0.0  # of the matrix products of both passes, a token
        self.attention_passes = 0  # forward ones: recomputation may add a second
        self.query_width = self.kv_width = 0.0  # numbers a token, the latter of keys and values together
        self._tokens, self._ring = ROWS * columns, ring
        self._changes: list[tuple[float, float]] = [(0, 0)]  # in the bytes held: fixed, and for each token
        self._seen = WeakIdKeyDictionary()

        with compat.WatchOperators(self._watch):
            output = compat.tensors_in(run())[0]
            self._turn = len(self._changes)
            self.storages = int(np.sign([sum(change) for change in self._changes]).sum())  # that are kept
            if output.requires_grad:
                output.backward(torch.empty_like(output))
        self._held = np.cumsum(self._changes, axis=0)
        self.footprint = cache(self._footprint)

    def _footprint(self, tokens: float) -> Footprint:
        held, turn = self._held @ (1, tokens), self._turn
        return Footprint(float(held[turn - 1]), float(held[:turn].max()), float(held[turn - 1 :].max()))

    def _watch(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for tensor in inputs:  # a view of what existed before the trace allocates nothing
            self._seen.setdefault(tensor.untyped_storage(), True)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._seen:
                self._seen[storage], size = True, storage.nbytes()
                fixed, each = (size, 0) if size % ROWS else (0, size / self._tokens)
                self._changes.append((fixed, each))
                weakref.finalize(storage, self._changes.append, (-fixed, -each))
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
        elif operator.name() == "meshlaunch::attention_backward" and self._ring:
            # Inside the operator: keys and values or their gradients, five times, and the sums in fp32.
            inside = self.kv_width * (5 * inputs[0].element_size() + 4) + self.query_width * 4
            self._changes += [(0, inside), (0, -inside)]
