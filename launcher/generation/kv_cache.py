"""The KV cache for generation, which holds a prompt once however many sequences continue it.

A prompt has a slot, and each slot has a few lanes for the sequences that continue it. A sequence also has a
row for its own tokens. Attention over the prompts is computed by lane, so that a prompt's keys are read once
for its whole group. It is then merged with each row's attention over its own tokens.

The layouts tell a model's layers apart by the order of their calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from launcher.kernels.attention.tiled import soft_cap
from launcher.kernels.scan import Kernel
from launcher.parallel.context import Layout


class Store:
    """The inputs of each layer's attention or scan, as (entries, heads, tokens, ...)."""

    def __init__(self, entries: int) -> None:
        self.entries, self.capacity = entries, 0
        self.layers: dict[int, list[Tensor]] = {}

    def reserve(self, tokens: int) -> bool:
        """Make room for that many tokens in each entry. Return True if the tensors have moved."""
        if tokens <= self.capacity:
            return False
        for held in self.layers.values():
            for index, x in enumerate(held):
                held[index] = x.new_zeros(*x.shape[:2], tokens, *x.shape[3:])
                held[index][:, :, : self.capacity] = x
        self.capacity = tokens
        return True

    def of(self, layer: int, like: Sequence[Tensor]) -> list[Tensor]:
        """Return a layer's tensors. The first call makes them, for inputs of (batch, tokens, heads, ...)."""
        if layer not in self.layers:
            shapes = [(self.entries, x.shape[2], self.capacity, *x.shape[3:]) for x in like]
            self.layers[layer] = [x.new_zeros(shape) for x, shape in zip(like, shapes, strict=True)]
        return self.layers[layer]

    def write(self, layer: int, fresh: Sequence[Tensor], entries: Tensor, columns: Tensor) -> list[Tensor]:
        """Store each token of `fresh` at its entry and column, and return the layer's tensors."""
        held = self.of(layer, fresh)
        for target, x in zip(held, fresh, strict=True):
            target.transpose(1, 2)[entries, columns] = x.flatten(0, 1)
        return held

    def move(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        """Copy the first `tokens` of some entries to others."""
        for held in self.layers.values():
            for x in held:
                x[targets, :, :tokens] = x[sources, :, :tokens]

    def bytes_per_token(self) -> int:
        return sum(x[0, :, 0].nbytes for held in self.layers.values() for x in held)


@dataclass(frozen=True, kw_only=True)
class PrefillLayout(Layout):
    """A layout of prompts that are packed into one sequence, which writes them to their slots."""

    prompts: Store
    slots: Tensor  # of each token
    calls: count = field(default_factory=count)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        self.prompts.write(next(self.calls), [_widened(k), _widened(v)], self.slots, self.positions[0])
        return super().attend(q, k, v, **options)

    def scan(
        self,
        kernel: Kernel,
        sequences: Sequence[Tensor],
        weights: Sequence[Tensor | None] = (),
        **options: Any,
    ) -> Tensor:
        self.prompts.write(next(self.calls), sequences, self.slots, self.positions[0])
        return super().scan(kernel, sequences, weights, **options)


@dataclass(frozen=True, kw_only=True)
class DecodeLayout(Layout):
    """A layout of one more token in each row. No shape in it depends on a value on the device."""

    prompts: Store
    own: Store
    prompt_width: int  # how many of the stores' columns are read
    own_width: int
    prompt_lengths: Tensor  # of each row
    lane_of_row: Tensor  # slot × lanes + lane
    row_of_lane: Tensor  # (slots, lanes); any row, for a lane that is not in use
    calls: count = field(default_factory=count)
    masks: dict[tuple[int | None, int | None], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        shared, own = self._write([_widened(k), _widened(v)])
        hidden_shared, hidden_own = self._hidden(options.get("window"), options.get("chunk"))
        scale, softcap = options.get("scale") or q.shape[-1] ** -0.5, options.get("softcap")
        queries = _widened(q)
        out, lse = _attend(queries, own, hidden_own, scale, softcap)
        by_lane = _attend(queries[self.row_of_lane, 0], shared, hidden_shared, scale, softcap)
        part, part_lse = (x.flatten(0, 1)[self.lane_of_row, None] for x in by_lane)
        out = out.lerp(part, torch.sigmoid(part_lse - lse))
        if (sinks := options.get("sinks")) is not None:
            out *= torch.sigmoid(torch.logaddexp(lse, part_lse) - sinks[:, None])
        return out.to(q.dtype)

    def scan(
        self, kernel: Kernel, sequences: Sequence[Tensor], weights: Sequence[Tensor | None] = (), **_: Any
    ) -> Tensor:
        """Run a scan over all cached inputs again, since its kernel does not return its state."""
        shared, own = self._write(sequences)
        rows, slots = (
            self._arange(len(self.positions))[:, None],
            self.lane_of_row // self.row_of_lane.shape[1],
        )
        columns, lengths = self._arange(self.prompt_width + self.own_width), self.prompt_lengths[:, None]
        sources = columns.where(columns < lengths, columns - lengths + self.prompt_width).clamp(
            max=len(columns) - 1
        )
        inputs = (
            torch.cat([a[slots], b], 2).transpose(1, 2)[rows, sources]
            for a, b in zip(shared, own, strict=True)
        )
        return kernel(*inputs, *weights)[rows, self.positions]

    def _write(self, fresh: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Store the new tokens, and return the parts of this layer's two stores that are in use."""
        layer, rows = next(self.calls), len(self.positions)
        own = self.own.write(layer, fresh, self._arange(rows), self.positions[:, 0] - self.prompt_lengths)
        shared = [x[: len(self.row_of_lane), :, : self.prompt_width] for x in self.prompts.of(layer, fresh)]
        return shared, [x[:rows, :, : self.own_width] for x in own]

    def _hidden(self, window: int | None, chunk: int | None) -> tuple[Tensor, Tensor]:
        """Return masks of the keys that a lane may not see in its prompt, and a row in its own tokens."""

        def is_hidden(queries: Tensor, keys: Tensor, end: Tensor) -> Tensor:
            hidden = keys >= end
            if window:
                hidden |= queries - keys >= window
            if chunk:
                hidden |= keys < queries - queries % chunk
            return hidden[:, None, :, None]

        if (window, chunk) not in self.masks:
            positions, lengths = self.positions[:, :, None], self.prompt_lengths[:, None, None]
            lanes = self.row_of_lane
            self.masks[window, chunk] = (
                is_hidden(positions[lanes, 0], self._arange(self.prompt_width), lengths[lanes, 0]),
                is_hidden(positions, lengths + self._arange(self.own_width), positions + 1),
            )
        return self.masks[window, chunk]

    def _arange(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.positions.device)


def _attend(
    q: Tensor, kv: Sequence[Tensor], hidden: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, both in fp32, of queries of (entries, lanes, heads, dim)."""
    keys, values = kv
    entries, lanes, heads, dim = q.shape
    kv_heads, width = keys.shape[1:3]
    queries = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).reshape(entries * kv_heads, -1, dim)
    scores = soft_cap(_multiply(queries, keys.flatten(0, 1).mT).mul_(scale), softcap)
    # Not -inf, since a lane may see no key at all.
    scores.view(entries, kv_heads, lanes, -1, width).masked_fill_(hidden, torch.finfo(scores.dtype).min)
    top = scores.amax(-1, keepdim=True)
    total = scores.sub_(top).exp_().sum(-1, keepdim=True)
    out = _multiply(scores.to(values.dtype), values.flatten(0, 1)).div_(total)

    def by_lane(x: Tensor) -> Tensor:
        return (
            x.view(entries, kv_heads, lanes, -1, x.shape[-1])
            .transpose(1, 2)
            .reshape(entries, lanes, heads, -1)
        )

    return by_lane(out), by_lane(total.log_().add_(top))


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """Return a batched matmul's result in fp32, as the fused attention kernels keep their scores."""
    if a.dtype == torch.float32 or torch.version.hip:
        return a.bmm(b).float()
    return torch.bmm(a, b, out_dtype=torch.float32)


def _widened(x: Tensor) -> Tensor:
    """Return a tensor in the dtype of attention, which on a CPU is fp32."""
    return x.float() if x.is_cpu else x
