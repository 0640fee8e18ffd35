"""The KV cache for generation. Sequences are padded on the right, and each has its own position."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.attention.tiled import soft_cap
from launcher.kernels.scan import Kernel
from launcher.parallel.context import Layout

_ROOM = 64  # tokens by which a cache grows


class KvCache:
    """The inputs of each layer's attention or scan so far, as (batch, heads, tokens, ...)."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = {}

    def write(self, layer: int, fresh: Sequence[Tensor], positions: Tensor, length: int) -> list[Tensor]:
        """Store `fresh`, (batch, tokens, heads, ...), at `positions`. Return the first `length` tokens."""
        held = self.layers.setdefault(layer, [x.transpose(1, 2)[:, :, :0] for x in fresh])
        rows = torch.arange(len(positions), device=positions.device)[:, None]
        for index, x in enumerate(fresh):
            if held[index].shape[2] < length:
                held[index] = _grown(held[index], length + _ROOM)
            held[index].transpose(1, 2)[rows, positions] = x
        return [x[:, :, :length] for x in held]

    def keep(self, rows: Tensor) -> None:
        """Keep only the sequences with these indices. An index that repeats makes copies."""
        for held in self.layers.values():
            held[:] = [x[rows] for x in held]

    def extend(self, other: "KvCache") -> None:
        """Add the sequences of another cache of the same model after these."""
        for layer, held in self.layers.items():
            for index, (own, added) in enumerate(zip(held, other.layers[layer], strict=True)):
                columns = max(own.shape[2], added.shape[2])
                held[index] = torch.cat([_grown(own, columns), _grown(added, columns)])


def _grown(x: Tensor, columns: int) -> Tensor:
    if x.shape[2] == columns:
        return x
    larger = x.new_zeros(*x.shape[:2], columns, *x.shape[3:])
    larger[:, :, : x.shape[2]] = x
    return larger


@dataclass(frozen=True)
class CachedLayout(Layout):
    """A layout that fills the cache from whole prompts, or decodes one more token of each sequence.

    It tells the layers apart by the order of their calls.
    """

    cache: KvCache = field(default_factory=KvCache)
    length: int = 0  # of the longest sequence, with these tokens
    calls: count = field(default_factory=count)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        keys, values = self.cache.write(next(self.calls), [k, v], self.positions, self.length)
        if self.length == q.shape[1]:
            return super().attend(q, k, v, **options)
        # For one query, plain matmuls are a handful of launches, and need no compiling for each length.
        queries = q[:, 0].unflatten(1, (keys.shape[1], -1)) * (options.get("scale") or q.shape[-1] ** -0.5)
        scores = soft_cap(queries @ keys.mT, options.get("softcap"))  # (rows, kv_heads, group, length)
        scores.masked_fill_(~self._visible(options.get("window"), options.get("chunk")), -torch.inf)
        out = (scores.softmax(-1) @ values).flatten(1, 2)
        sinks = options.get("sinks")
        if sinks is not None:
            out *= torch.sigmoid(scores.logsumexp(-1).flatten(1) - sinks).unsqueeze(-1)
        return out[:, None]

    def scan(
        self, kernel: Kernel, sequences: Sequence[Tensor], weights: Sequence[Tensor | None] = (), **_: Any
    ) -> Tensor:
        """Run a scan over all cached inputs again, since its kernel does not return its state."""
        held = self.cache.write(next(self.calls), sequences, self.positions, self.length)
        out = kernel(*(x.transpose(1, 2).contiguous() for x in held), *weights)
        return out[torch.arange(len(out), device=out.device)[:, None], self.positions]

    def _visible(self, window: int | None, chunk: int | None) -> Tensor:
        behind = self.positions - torch.arange(self.length, device=self.positions.device)
        visible = behind >= 0
        if window:
            visible &= behind < window
        if chunk:
            visible &= behind <= self.positions % chunk
        return visible[:, None, None]
