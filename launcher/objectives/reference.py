"""The reference model of an objective such as DPO: the run's initial weights.

It is not a second model, only a copy of this rank's shards of the weights that a checkpoint holds, which are
swapped in for a forward pass. So it is sharded like them on any mesh, and under LoRA it is as small as the
adapters.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from launcher.batching.batch import Batch, MicroBatch
from launcher.checkpoint.components import BufferState, load_buffers
from launcher.checkpoint.tensors import Reader
from launcher.common.errors import UsageError
from launcher.kernels.loss import Logits
from launcher.objectives.base import LossFunction, Model
from launcher.parallel.mesh import local, plain
from launcher.parallel.world import World
from launcher.tracking.metrics import Metrics

REFERENCE_LOGPROB = "reference_logprob"  # the column with each label's log-probability under the reference


class Reference:
    def __init__(self, model: Model, temperature: float = 1.0) -> None:
        """Allocate the copy. The model's weights need not be loaded yet."""
        self.model, self.device, self.temperature = model, model.mesh.device, temperature
        self.live_weights = {
            name: weight
            for name, weight in model.parameters.items()
            if weight.requires_grad or name in model.spec.frozen  # a resume may thaw those
        }
        self.weights = {name: torch.empty_like(plain(weight)) for name, weight in self.live_weights.items()}
        self.buffers = {name: buffer.clone() for name, buffer in model.buffers().items()}
        self.buffer_state = BufferState(lambda: self.buffers)

    def copy_model(self) -> None:
        """Make the model's current weights the reference."""
        for name, weight in self.live_weights.items():
            local(self.weights[name]).copy_(local(weight))
        self.buffers = {name: buffer.clone() for name, buffer in self.model.buffers().items()}

    def pack(self, world: World) -> tuple[Mapping[str, Tensor], Any]:
        return {**self.weights, **self.buffer_state.changed(world)}, None

    def load(self, reader: Reader, name: str, form: Any) -> None:
        if not any(key.startswith(f"{name}.") for key in reader.tensors):
            raise UsageError(
                f"This objective compares with the run's initial weights, and {reader.folder} was trained "
                "without a reference. Keep its objective, or start a new run from its weights with "
                f"train.init_from={reader.folder} and a new run.dir."
            )
        reader.load({name: self.weights})
        load_buffers(self.buffers, reader, name)

    def add_logprobs(self, batch: Batch) -> Batch:
        """Return the batch with the column REFERENCE_LOGPROB. Collective."""
        batch = batch.with_column(REFERENCE_LOGPROB, 0.0, self.device)
        self.forward(batch, self._store_logprobs)
        return batch

    def forward(self, batch: Batch, read: LossFunction) -> None:
        """Run the batch through the reference, and call `read` on each micro-batch's logits. Collective."""
        with self._swapped_in():
            self.model.forward_only(batch, read, Metrics())

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        """Give the model the reference's weights in this block. None may be gathered at its start or end."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """Exchange the weights by value, since FSDP keeps views of the shards."""
        pairs = [(local(live), local(self.weights[name])) for name, live in self.live_weights.items()]
        if self.device.type == "cuda" and any(live.is_cpu for live, _ in pairs):
            torch.cuda.synchronize(self.device)  # offloaded weights may still be on their way to the device
        for live, own in pairs:
            held = live.clone()
            live.copy_(own)
            own.copy_(held)
        for name, buffer in self.model.buffers().items():
            if name in self.buffers:
                buffer.data, self.buffers[name] = self.buffers[name], buffer.data

    def _store_logprobs(self, logits: Logits, batch: MicroBatch, factor: float, metrics: Metrics) -> Tensor:
        logprobs = logits.at_temperature(self.temperature).scores().logprob
        return batch.columns[REFERENCE_LOGPROB].copy_(logprobs).sum()
