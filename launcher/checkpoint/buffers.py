"""Buffers that change in training. The others come from the model's constructor, and are not saved."""

from collections.abc import Callable

import torch
import xxhash
from torch import Tensor

from launcher.checkpoint.tensors import Reader
from launcher.common.errors import RunError
from launcher.parallel.world import World

Buffers = dict[str, Tensor]


class BufferState:
    def __init__(self, current: Callable[[], Buffers]) -> None:
        """`current` is asked each time, since a model may replace a buffer. Build this before loading."""
        self.current = current
        self.first = {name: digest_of(buffer) for name, buffer in current().items()}

    def changed(self, world: World) -> Buffers:
        """Refuses one that differs between ranks, of which DCP would keep any one. Collective."""
        buffers = self.current()
        digests = {name: digest_of(buffer) for name, buffer in buffers.items()}
        seen: dict[str, str] = {}
        for rank, found in enumerate(world.gather(digests)):
            for name, digest in found.items():
                if seen.setdefault(name, digest) != digest:
                    raise RunError(
                        f"The model's buffer {name} differs between ranks (first on rank {rank}), so the run "
                        "depends on the mesh. Update it in a callback, from metrics of the global batch; or, "
                        "if it is only scratch, register it with persistent=False."
                    )
        return {name: buffer for name, buffer in buffers.items() if digests[name] != self.first.get(name)}


def load_buffers(buffers: Buffers, reader: Reader, part: str = "model") -> None:
    """Those that the checkpoint has, in the shape that they had."""
    stored = {name: entry for name in buffers if (entry := reader.tensors.get(f"{part}.{name}"))}
    values = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    if values:
        reader.load({part: values})
    for name, value in values.items():
        buffers[name].data = value.to(buffers[name].device)


def digest_of(buffer: Tensor) -> str:
    return xxhash.xxh64_hexdigest(buffer.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
