"""Running the real trainer for a few steps, and saving what each rank holds after each of them."""

import gc
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from launcher.checkpoint.tensors import flatten
from launcher.common import compat
from launcher.common.errors import RunError, UsageError
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config, PrecisionConfig
from launcher.kernels.nf4 import PACKED
from launcher.parallel.fsdp import own_memory
from launcher.parallel.mesh import local
from launcher.parallel.precision import compute_dtype
from launcher.parallel.world import World, join_world
from launcher.planner.auto import choose_mesh
from launcher.planner.blocks import spec_without_data
from launcher.storage.files import writing
from launcher.storage.rundir import RunDirectory
from launcher.train.callbacks import Callback
from launcher.train.loop import Loop
from launcher.train.run import run
from launcher.train.step import StepResult
from launcher.verify.reduced_run import build_reduced_spec, layers_to_keep, shortened

_LOSS_SCALE = 2.0**10  # a real run starts higher, and skips steps until the scale has come down


@dataclass(frozen=True)
class Snapshot:
    """The shards of some tensors that each rank held at one moment, kept on disk until they are compared."""

    folder: Path
    label: str

    def write(self, rank: int, tensors: Mapping[str, Tensor]) -> None:
        parts = {}
        for name, tensor in tensors.items():
            if local(tensor).numel():
                corner = [cut.start for cut in compat.local_region(tensor)]
                part = local(tensor).to("cpu", copy=True)
                parts[name] = (
                    tuple(tensor.shape),
                    corner,
                    part.view(torch.int32) if name.endswith(PACKED) else part,
                )
        path = self.folder / f"{self.label}.{rank}.pt"
        with writing(path), path.open("wb") as file:
            torch.save(parts, file)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def unsharded(self, name: str) -> Tensor:
        """Assemble a tensor from the ranks' shards. Any part that no rank held is NaN."""
        unsharded = torch.full(self._parts[name][0][0], torch.nan)
        if name.endswith(PACKED):  # bits, which are compared as integers
            unsharded = unsharded.view(torch.int32)
        for _, corner, part in self._parts[name]:
            unsharded[tuple(slice(at, at + size) for at, size in zip(corner, part.shape, strict=True))] = part
        return unsharded

    def replica_difference(self, name: str) -> float | None:
        """Return the largest difference between ranks that hold the same shard, or None if no two do."""
        first: dict[tuple[int, ...], Tensor] = {}
        differences = []
        for _, corner, part in self._parts[name]:
            known = first.setdefault(tuple(corner), part)
            if known is not part:
                differences.append((part - known).abs().max().item())
        return max(differences, default=None)

    @cached_property
    def _parts(self) -> dict[str, list[tuple[tuple[int, ...], list[int], Tensor]]]:
        parts: dict[str, list[tuple[tuple[int, ...], list[int], Tensor]]] = {}
        for path in sorted(self.folder.glob(f"{self.label}.*.pt")):
            for name, part in torch.load(path, mmap=True, weights_only=True).items():
                parts.setdefault(name, []).append(part)
        return parts


@dataclass
class Recording:
    """The results of the steps on one mesh, and the folder that holds their snapshots."""

    folder: Path
    shape: MeshShape
    device: str
    layers: int
    all_layers: int
    dtype: torch.dtype = torch.float32
    vocab_size: int = 0
    results: list[StepResult] = field(default_factory=list)
    config: Config | None = None  # with what the run filled in

    def completed(self, config: Config) -> Config:
        """Return `config` with the model, the data and the batch that the recorded run settled on."""
        assert self.config
        sections = {name: getattr(self.config, name) for name in ("model", "lora", "moe", "data", "train")}
        return replace(config, **sections)

    def snapshot(self, kind: str, step: int) -> Snapshot:
        """Return the `weights` or the `optimizer` after a step, or the `gradients` that its update used."""
        return Snapshot(self.folder, f"{kind}{step}")


def record(config: Config, folder: Path | None) -> Recording:
    """Record the steps on the user's mesh, in rank 0's `folder`. Collective."""
    with join_world(config.run) as world:
        shared = world.all_gather_object(folder)[0]
        assert shared is not None
        if not all(world.all_gather_object(shared.is_dir())):
            raise UsageError(f"Not every node sees {shared}; start verify in a folder that they all share.")
        compute_dtype(config.precision, world.device)
        shape = choose_mesh(config, world)
        layers = world.run_on_rank0(partial(_choose_layers, config, shape, world))
        recording = Recording(shared / "mesh", shape, world.device.type, *layers)
        return _train(shortened(config, str(recording.folder)), recording)


def record_resume(config: Config, first: Recording) -> Recording:
    """Resume on this world from the checkpoint before the last step, and record that step. Collective."""
    with join_world(config.run) as world:
        folder, shape = first.folder.with_name("resumed"), MeshShape(shard=world.size)
        checkpoint = RunDirectory(first.folder).checkpoint(config.verify.steps - 1)
        config = replace(shortened(first.completed(config), str(folder)), resume=str(checkpoint))
        config = replace(config, fsdp=replace(config.fsdp, reshard_after_forward="auto", shard_dim="first"))
        if world.device.type != first.device:
            config = replace(config, precision=PrecisionConfig("fp32"))
        return _train(config, Recording(folder, shape, world.device.type, first.layers, first.all_layers))


def _choose_layers(config: Config, shape: MeshShape, world: World) -> tuple[int, int]:
    """Return how many layers to verify, and how many the model has."""
    spec = spec_without_data(config)
    memory = min(own_memory(world.device, 1), own_memory(torch.device("cpu"), 1))
    return layers_to_keep(spec, config, shape, memory), len(spec.plan.blocks_of(spec.network))


def _train(config: Config, recording: Recording) -> Recording:
    """Run the trainer with a callback that fills in the recording."""

    def write(loop: Loop, kind: str, step: int, tensors: Mapping[str, torch.Tensor]) -> None:
        world = loop.train_step.model.mesh.world
        world.run_and_sync_errors(partial(recording.snapshot(kind, step).write, world.rank, tensors))

    def write_state(loop: Loop) -> None:
        step = loop.state.progress.step
        write(loop, "weights", step, loop.train_step.model.parameters)
        if step == config.verify.steps - 1:
            write(loop, "optimizer", step, flatten(loop.state.optimizer_state.pack()[0]))

    def write_gradients(loop: Loop, *_: object) -> None:
        found = {name: p.grad for name, p in loop.train_step.model.trainable.items() if p.grad is not None}
        write(loop, "gradients", loop.state.progress.step + 1, found)

    def start(loop: Loop) -> None:
        recording.dtype, recording.vocab_size = loop.train_step.model.dtype, loop.state.vocab_size
        recording.config, loop.validation = loop.config, None
        if recording.dtype == torch.float16 and not loop.state.progress.step:
            loop.state.progress.loss_scale = _LOSS_SCALE
        for part in loop.train_step.optimizer.parts[:1]:  # a frozen stage has none
            part.register_step_pre_hook(partial(write_gradients, loop))
        write_state(loop)

    def after_step(loop: Loop, result: StepResult) -> None:
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            raise RunError(
                f"Step {result.step} on {recording.shape} has the loss {result.loss} and the gradient norm "
                f"{result.grad_norm}, so there is nothing to compare; try precision=fp32 or a lower optim.lr."
            )
        recording.results.append(result)
        write_state(loop)

    with _warnings_only():
        callbacks, build = (
            [Callback(after_step, on_start=start)],
            partial(build_reduced_spec, recording.layers),
        )
        outcome = run(config, callbacks, lambda *_: recording.shape, build)
    gc.collect()  # the model is held in cycles, and the next part may need this process's device
    if outcome.status != "completed":
        raise RunError(f"Stopped by {outcome.reason} before anything was compared.")
    return recording


@contextmanager
def _warnings_only() -> Iterator[None]:
    """Hide the trainer's notes, which would tell how to resume from a folder that is about to be removed."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
