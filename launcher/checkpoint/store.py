"""Saving checkpoints atomically, and removing old ones.

On a disk, a checkpoint is written to a temporary folder, synced, checksummed and renamed. An object store
cannot rename, so there it is written in place, and the manifest comes last.
"""

import logging
import shutil
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.checkpoint import manifest, tensors
from launcher.checkpoint.state import TrainState
from launcher.checkpoint.tensors import Tree, flatten
from launcher.common import compat, progress
from launcher.common.errors import LauncherError, RunError, is_shared
from launcher.config.schema import Config
from launcher.parallel.mesh import local
from launcher.parallel.offload import pinned_like
from launcher.parallel.world import World
from launcher.storage import journal, remote
from launcher.storage.files import NFS_PATIENCE, Location, sync, unseen, write_atomically, writing
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import RunDirectory, config_to_yaml

log = logging.getLogger(__name__)

PARTIAL = ".partial-"


class Checkpoints:
    """Saves a run's checkpoints, in a background thread under `async`, and removes old ones."""

    def __init__(
        self, config: Config, directory: RunDirectory, world: World, kept: Iterable[int] = ()
    ) -> None:
        """Set up the writers' group. The steps in `kept` are never removed. Collective."""
        self.config, self.directory, self.world = config, directory, world
        # A save on the training group would interleave with the step's collectives, and deadlock.
        self.writers = replace(world, host_group=world.new_host_group(gathers=True))
        self.pending: Future[None] | None = None
        self.staging = Staging()
        self.kept = {config.schedule.last_stable_step(config.train.steps), *kept}
        self.best: set[int] = set()  # steps that are kept for now

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if is_shared(error):  # all ranks are here, so the save under way can still be finished
            with suppress(LauncherError):
                self.wait()

    def save(self, state: TrainState) -> Location | None:
        """Save the state, and return the checkpoint's path. Collective.

        Under `async`, it returns as soon as the state has been copied to the host.
        """
        if self.config.checkpointing.mode == "none":
            return None
        self.wait()
        tree, state_json = state.pack(self.world, self.config)
        write = partial(self._write, state.progress.step, state_json)
        if self.config.checkpointing.mode == "sync":
            write(tree)
        else:
            # The thread ends with the save. While its idle OpenMP workers live, OpenMP takes the cores to be
            # oversubscribed, which slows a small model's training on a CPU by a third.
            thread = ThreadPoolExecutor(1, "checkpoint", self.world.use_device)
            self.pending = thread.submit(write, self.staging.copy(tree))
            thread.shutdown(wait=False)
        return self.directory.checkpoint(state.progress.step)

    def check(self, state: TrainState) -> None:
        """Raise now if the state could not be saved, rather than hours later at the first save.

        Collective.
        """
        if self.config.checkpointing.mode == "none":
            state.buffer_state.changed(self.world)
        else:
            state.pack(self.world, self.config)

    def is_written(self) -> bool:
        """Return True if no rank is still writing, so that `wait` would return at once. Collective."""
        return not self.world.all_reduce_max(int(self.pending is not None and not self.pending.done()))

    def has_failed(self) -> bool:
        """Return True if this rank has seen the pending save fail. Then all ranks must call `wait`."""
        return self.pending is not None and self.pending.done() and self.pending.exception() is not None

    def wait(self) -> None:
        """Wait for the pending save, and raise its error if it failed."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    def _write(self, step: int, state_json: str, tree: Tree) -> None:
        began, writers, target = time.monotonic(), self.writers, self.directory.checkpoint(step)
        writers.run_and_sync_errors(partial(_check_finite, tree, step))
        folder = target
        if isinstance(target, Path):
            folder = writers.run_on_rank0(lambda: target.with_name(f"{PARTIAL}{step}-{uuid.uuid4().hex[:8]}"))
        try:
            with writing(target):
                own = tensors.write(tree, folder, writers.host_group)
            if isinstance(folder, Path):
                own = writers.run_and_sync_errors(partial(self._measure, folder, target))
            parts: list[Any] | None = [None] * writers.size if writers.is_main else None
            dist.gather_object(own, parts, dst=0, group=writers.host_group)
            files = {name: entry for part in parts or () for name, entry in part.items()}
            writers.run_on_rank0(partial(self._publish, folder, step, state_json, files))
        except RunError:
            if writers.is_main and isinstance(folder, Path):  # at a URL, the next launch clears it away
                shutil.rmtree(folder, ignore_errors=True)
            raise
        log.info("Saved step %d in %.1f s", step, time.monotonic() - began)

    def _measure(self, folder: Path, target: Location) -> manifest.Entries:
        with writing(target):
            # Not by glob, which finds nothing, without a word, in a folder that NFS denies.
            own = f"__{self.world.rank}_"
            return manifest.measure(file for file in folder.iterdir() if file.name.startswith(own))

    def _publish(self, folder: Location, step: int, state_json: str, files: manifest.Entries) -> None:
        """Add the small files and the manifest, and give the checkpoint its name. Runs on rank 0."""
        target = self.directory.checkpoint(step)
        with writing(target):
            missing = unseen(folder, files, NFS_PATIENCE)
            if missing:
                raise RunError(
                    f"Rank 0 cannot see {folder / missing[0]}; "
                    "put run.dir on a disk that all nodes share, or in a bucket."
                )
            for name, text in {"state.json": state_json, "config.yaml": config_to_yaml(self.config)}.items():
                write_atomically(folder / name, text)
                files[name] = manifest.entry([text.encode()])
            files |= manifest.measure(folder / name for name in manifest.REQUIRED if name not in files)
            journal.flush(self.directory.metrics_file)  # a resume from here will not log these steps again
            manifest.write(folder, step, files)
            if isinstance(folder, Path) and isinstance(target, Path):
                sync(folder)
                folder.rename(target)
                sync(target.parent)
        self._remove_old()

    def _remove_old(self) -> None:
        """Remove checkpoints beyond `checkpointing.keep`. It only follows a save, so a good one remains."""
        keep, milestone = self.config.checkpointing.keep, self.config.checkpointing.milestone
        if not keep:
            return
        kept = self.kept | self.best
        for step, path in list(self.directory.checkpoints().items())[:-keep]:
            if step not in kept and not (milestone and step % milestone == 0):
                try:
                    remove(path)
                except OSError as error:
                    log.warning("Could not remove %s: %s", path, error.strerror)


def remove(checkpoint: Location) -> None:
    """Delete a checkpoint. It is unpublished first, so that a kill leaves no half checkpoint."""
    if isinstance(checkpoint, RemotePath):
        (checkpoint / manifest.NAME).unlink()
        checkpoint.rmtree()
        return
    remote.check_lease(checkpoint)
    with progress.working():
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f"{PARTIAL}{checkpoint.name}-old")))


def _check_finite(tree: Tree, step: int) -> None:
    """Refuse to save non-finite values. Even a finite gradient can overflow in the update."""
    for key, tensor in flatten(tree).items():
        if not local(tensor).sum().isfinite():
            raise RunError(
                f"The run diverged: {key} is not finite after step {step}, which is not saved. "
                "Resume with a lower optim.lr."
            )


class Staging:
    """Copies the state to host memory for an asynchronous save. It reuses its buffers, as pinning is slow."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}  # of this rank's shards, by their keys in a checkpoint

    def copy(self, live: Tree) -> Tree:
        """Return a copy of `live` on the host. The copy that was returned before is overwritten."""
        sources = flatten(live)
        shards = {key: local(source) for key, source in sources.items()}
        self._allocate(shards)
        for key, shard in shards.items():
            self.buffers[key].copy_(shard, non_blocking=True)
        if any(shard.is_cuda for shard in shards.values()):
            torch.cuda.synchronize()
        buffers = {id(source): self.buffers[key] for key, source in sources.items()}

        def staged(source: Tensor) -> Tensor:
            buffer = buffers[id(source)]
            return compat.with_local(source, buffer) if isinstance(source, DTensor) else buffer

        return compat.map_tensors(staged, live)

    def _allocate(self, shards: dict[str, Tensor]) -> None:
        """Make the missing buffers. A user's optimizer or model may add a tensor, or change one's shape."""
        self.buffers = {
            key: buffer
            for key, buffer in self.buffers.items()
            if key in shards and (buffer.shape, buffer.dtype) == (shards[key].shape, shards[key].dtype)
        }
        missing = {key: shard for key, shard in shards.items() if key not in self.buffers}
        on_gpu = {key: shard for key, shard in missing.items() if shard.is_cuda}
        self.buffers.update(zip(on_gpu, pinned_like(list(on_gpu.values())), strict=True))
        for key in missing.keys() - on_gpu.keys():  # pinning speeds up only a copy from a GPU
            self.buffers[key] = torch.empty_like(missing[key], pin_memory=False)
