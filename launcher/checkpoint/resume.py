"""Finding a run's directory, and the checkpoint that it resumes or starts from."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from launcher.checkpoint import manifest
from launcher.checkpoint.changes import check_same_phase, describe_changes, with_first_launch_values
from launcher.checkpoint.fingerprints import describe_drift, provenance
from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import RunError, UsageError
from launcher.config.requeue import is_repeated
from launcher.config.schema import Config
from launcher.parallel.world import World
from launcher.storage.files import Location, location
from launcher.storage.lock import RunLock
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import (
    Result,
    RunDirectory,
    choose_directory,
    locate,
    read_records,
    read_stored_config,
)
from launcher.storage.secrets import remember_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    """Where a launch begins: from scratch, from its own checkpoint, or from another run's weights."""

    checkpoint: Checkpoint | None = None  # to resume from
    weights: Checkpoint | None = None  # to start a new run from
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)  # of this launch, taken before any long wait
    ended: Result | None = None  # how the run ended, if it did so at that checkpoint

    @property
    def is_complete(self) -> bool:
        """Whether the checkpoint is the last one of a run that completed."""
        if self.checkpoint is None:
            return False
        is_last = self.checkpoint.progress.step == self.checkpoint.config["train"]["steps"]
        return is_last or (self.ended is not None and self.ended.status == "completed")


def find_directory(config: Config, world: World) -> RunDirectory:
    """Return the run's directory. The store remembers it for workers that torchrun restarts. Collective."""
    remember_secrets(config)  # a rank need not be the process that composed the config

    def choose() -> RunDirectory:
        store = world.lasting_store
        if store.check(["run_dir"]):
            return RunDirectory(os.fsdecode(store.get("run_dir")))
        directory = choose_directory(config.run.dir, config.resume)
        store.set("run_dir", os.fsencode(str(directory.path)))  # type: ignore[arg-type]
        return directory

    return world.run_on_rank0(choose)


@contextmanager
def locked(directory: RunDirectory, world: World, patience: float) -> Iterator[RunLock]:
    """Hold the run directory's lock, which rank 0 takes for all ranks. Collective."""
    lock = RunLock(directory)
    lock.follow(world.run_on_rank0(partial(lock.acquire, patience)))
    try:
        yield lock
    finally:
        lock.release()


def find_start(config: Config, directory: RunDirectory, world: World) -> StartingPoint:
    """Find and verify the checkpoint that this launch begins from, and note what has changed. Collective."""
    source = world.run_on_rank0(partial(_resume_source, config, directory, world))
    now = world.run_on_rank0(partial(provenance, config))
    if source is None:
        if config.train.new_phase:
            raise UsageError(
                "train.new_phase continues from a checkpoint, and this run has none. "
                "Add resume=RUN_DIR, or leave it out to start a new run."
            )
        if config.train.init_from is None:
            return StartingPoint(provenance=now)
        return StartingPoint(weights=find_checkpoint(config.train.init_from, world), provenance=now)

    checkpoint = find_checkpoint(source, world)
    changes = describe_changes(checkpoint, with_first_launch_values(config, checkpoint))
    step = checkpoint.progress.step
    if config.train.length_key == "steps" and step > config.train.steps:
        raise UsageError(
            f"train.steps is {config.train.steps}, and {checkpoint.path} is at step {step}; raise it."
        )
    changes += describe_drift(launch_that_saved(checkpoint), now)
    notes = [f"Resuming after step {step}, from {checkpoint.path}"]
    notes += [f"  changed {line}" for line in changes]
    ended = world.run_on_rank0(locate(checkpoint.path)[0].read_result)
    if ended and (ended.step != step or ended.was_cut_short):
        ended = None
    return StartingPoint(checkpoint, notes=notes, provenance=now, ended=ended)


def launch_that_saved(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the record in starts.jsonl of the launch that saved the checkpoint, or {} if there is none."""
    starts = read_records(locate(checkpoint.path)[0].starts_file)
    return next((row for row in reversed(starts) if row.get("step", 0) < checkpoint.progress.step), {})


def _resume_source(config: Config, directory: RunDirectory, world: World) -> Location | None:
    """Return the run or the checkpoint to resume from, or None to start from step 0."""
    holds_run = bool(directory.checkpoints())
    # Workers that torchrun starts again have the same command line, and so has a job that is requeued.
    restarted = world.lasting_store.check([f"adopted/{directory.path}"])
    if holds_run and (config.resume == "auto" or restarted or is_repeated(config, directory)):
        return directory.path
    if holds_run and config.resume == "never":
        raise UsageError(
            f"resume=never would start over in {directory.path}, which holds a run of another command; "
            "set another run.dir, or resume=auto to resume it."
        )
    if config.resume in ("auto", "never"):
        return None
    if holds_run and not location(config.resume).exists():
        raise UsageError(
            f"{config.resume} is gone, and this is not the command that began from it. "
            f"Name another checkpoint, or continue with resume={directory.path}."
        )
    source, checkpoint = locate(config.resume)
    if holds_run and source.path.resolve() != directory.path.resolve():
        raise UsageError(
            f"run.dir={directory.path} already holds a run; set a new one for a branch of {config.resume}, "
            f"or continue with resume={directory.path}."
        )
    ended = source.read_result()
    if checkpoint or source.checkpoints() or (ended and not ended.was_cut_short):
        return location(config.resume)
    log.info("%s ended before its first save, and starts over.", config.resume)
    return None


def find_checkpoint(path: str | Location, world: World | None = None) -> Checkpoint:
    """Return the checkpoint that `path` names, or that run's latest intact one. Collective over `world`."""
    folders = world.run_on_rank0(partial(_candidates, path)) if world else _candidates(path)
    faults: list[str] = []
    for folder in folders:
        damage = _find_damage(folder, world)
        if damage is None:
            for fault in faults:
                log.warning("Skipping a damaged checkpoint. %s", fault)
            read = partial(_read, folder, folders[0] if faults else None)
            return world.run_and_sync_errors(read) if world else read()
        if isinstance(folder, RemotePath):
            folder.downloaded.clear()
        faults.append(f"{folder}: {damage}.")
    raise RunError(
        f"No whole checkpoint is in {path}. {' '.join(faults)} "
        "Restore one from a copy, resume from another, or start over in another run.dir."
    )


def _read(folder: Location, damaged: Location | None) -> Checkpoint:
    """Read a checkpoint. If it replaces a `damaged` one, which gave the config, check that both agree."""
    checkpoint = Checkpoint.read(folder)
    if damaged:
        check_same_phase(checkpoint, read_stored_config(damaged))
    return checkpoint


def _candidates(path: str | Location) -> list[Location]:
    run, named = locate(path)
    if named:
        return [named]
    checkpoints = run.checkpoints()
    if not checkpoints:
        raise UsageError(f"{path} holds no checkpoint; restore one, or train it again.")
    return list(reversed(checkpoints.values()))


def _find_damage(folder: Location, world: World | None) -> str | None:
    """Return what is wrong with a checkpoint, or None. Each rank verifies a share of the files."""
    try:
        if world:
            world.run_on_rank0(partial(manifest.check_listing, folder))
            world.run_and_sync_errors(partial(manifest.verify, folder, world.rank, world.size))
        else:
            manifest.check_listing(folder)
            manifest.verify(folder)
    except manifest.Damaged as found:
        return str(found)
    return None
