"""The reference of `objective=dpo`: the run's first weights, which take turns with the trained ones.

It is no second model, only a copy of this rank's shards of the weights that a checkpoint holds. So it lies
on any mesh as they do, and under LoRA it is as small as the adapters.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from launcher.checkpoint.buffers import Buffers, BufferState, load_buffers
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.tensors import Reader, Tree
from launcher.errors import UsageError
from launcher.parallel.mesh import local, plain
from launcher.parallel.world import World

_KEY = "reference"  # in a checkpoint


class Reference:
    def __init__(
        self, weights: Mapping[str, Tensor], buffers: Callable[[], Buffers], device: torch.device
    ) -> None:
        """Of the model's live `weights` and `buffers`, before they are loaded. `device` computes."""
        self.live_weights, self.live_buffers, self.device = weights, buffers, device
        self.weights = {name: torch.empty_like(plain(weight)) for name, weight in weights.items()}
        self.buffers = {name: buffer.clone() for name, buffer in buffers().items()}
        self.buffer_state = BufferState(lambda: self.buffers)

    def start(self, checkpoint: Checkpoint | None) -> None:
        """Take the checkpoint's reference, or for a new run the weights that the model has now."""
        if checkpoint is None:
            for name, weight in self.live_weights.items():
                local(self.weights[name]).copy_(local(weight))
            self.buffers = {name: buffer.clone() for name, buffer in self.live_buffers().items()}
            return
        reader = Reader(checkpoint.path)
        if not any(key.startswith(f"{_KEY}.") for key in reader.tensors):
            raise UsageError(
                f"objective=dpo compares with the run's first weights, and {checkpoint.path} was trained "
                "without a reference. Keep its objective, or start a new run from its weights with "
                f"train.init_from={checkpoint.path} and a new run.dir."
            )
        reader.load({_KEY: self.weights})
        load_buffers(self.buffers, reader, _KEY)

    def pack(self, world: World) -> Tree:
        """What a checkpoint holds of it. Collective."""
        return {_KEY: {**self.weights, **self.buffer_state.changed(world)}}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model must hold no gathered weights, on entry and on exit."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """By value, since FSDP keeps views of the shards."""
        pairs = [(local(live), local(self.weights[name])) for name, live in self.live_weights.items()]
        if self.device.type == "cuda" and any(live.is_cpu for live, _ in pairs):
            torch.cuda.synchronize(self.device)  # offloaded weights may still be on their way to the device
        for live, own in pairs:
            held = live.clone()
            live.copy_(own)
            own.copy_(held)
        for name, buffer in self.live_buffers().items():
            if name in self.buffers:
                buffer.data, self.buffers[name] = self.buffers[name], buffer.data
