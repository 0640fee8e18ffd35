"""Finding where a run starts from, and readying its directory without destroying anything."""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from launcher.checkpoint import manifest
from launcher.checkpoint.changes import check_same_model, describe_changes, unset_rope_keys
from launcher.checkpoint.history import adopt_history
from launcher.checkpoint.provenance import describe_drift, provenance
from launcher.checkpoint.state import Checkpoint, Phase
from launcher.config.repeats import is_repeated, request_of
from launcher.config.schema import Config
from launcher.errors import RunError, UsageError
from launcher.parallel.world import World
from launcher.redaction import remember
from launcher.storage.files import Location, location
from launcher.storage.lock import RunLock
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import (
    RunDirectory,
    choose_directory,
    locate,
    read_rows,
    write_atomically,
    writing,
)
from launcher.storage.secrets import variables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: Checkpoint | None = None  # to go on from
    weights: Checkpoint | None = None  # to start a new run from
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)  # of this start, taken before any long wait
    request: dict[str, str] | None = None  # by which the same command is known again


def find_directory(config: Config, world: World) -> RunDirectory:
    """Collective. The store remembers a new directory for the workers that torchrun starts again."""
    remember(variables(config))  # a rank need not be the process that composed the config

    def choose() -> RunDirectory:
        store = world.lasting_store
        if not store.check(["run_dir"]):
            store.set("run_dir", os.fsencode(str(choose_directory(config.run.dir, config.resume).path)))  # type: ignore[arg-type]
        return RunDirectory(os.fsdecode(store.get("run_dir")))

    return world.on_main(choose)


@contextmanager
def locked(directory: RunDirectory, world: World, patience: float) -> Iterator[RunLock]:
    """Rank 0 holds the lock for all. Collective."""
    lock = RunLock(directory)
    lock.follow(world.on_main(partial(lock.acquire, patience)))
    try:
        yield lock
    finally:
        lock.release()


def find_start(config: Config, directory: RunDirectory, world: World) -> StartingPoint:
    """Collective."""
    request = world.on_main(partial(request_of, config, directory))
    source = world.on_main(partial(_source, config, directory, request, world))
    now = world.on_main(partial(provenance, config))
    if source is None:
        if config.train.new_phase:
            raise UsageError(
                "train.new_phase goes on from a checkpoint, and this run has none. "
                "Add resume=RUN_DIR, or leave it out to start a new run."
            )
        if config.train.init_from is None:
            return StartingPoint(provenance=now, request=request)
        weights = find_checkpoint(config.train.init_from, world)
        check_same_model(weights, config)
        return StartingPoint(
            weights=weights,
            notes=[f"Starting from the weights of {weights.path}", *unset_rope_keys(weights, config)],
            provenance=now,
            request=request,
        )

    checkpoint = find_checkpoint(source, world)
    changes, step = describe_changes(checkpoint, config), checkpoint.progress.step
    if config.train.length_key == "steps" and step > config.train.steps:
        raise UsageError(
            f"train.steps is {config.train.steps}, and {checkpoint.path} is at step {step}; raise it."
        )
    changes += describe_drift(_start_that_saved(checkpoint), now)
    notes = [
        f"Resuming after step {step}, from {checkpoint.path}",
        *(f"  changed {line}" for line in changes),
    ]
    return StartingPoint(checkpoint, notes=notes, provenance=now, request=request)


def _start_that_saved(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its row of starts.jsonl, which is empty for a checkpoint that was taken out of its run."""
    starts = read_rows(locate(checkpoint.path)[0].starts_file)
    return next((row for row in reversed(starts) if row.get("step", 0) < checkpoint.progress.step), {})


def _source(
    config: Config, directory: RunDirectory, request: dict[str, str] | None, world: World
) -> Location | None:
    holds_run = bool(directory.checkpoints())
    # Workers that torchrun starts again have the same command line, and so has a job that is requeued.
    restarted = world.lasting_store.check([f"adopted/{directory.path}"])
    if holds_run and (config.resume == "auto" or restarted or is_repeated(request, directory)):
        return directory.path
    if holds_run and config.resume == "never":
        raise UsageError(
            f"resume=never would start over in {directory.path}, which holds a run of another command; "
            "set another run.dir, or resume=auto to go on with it."
        )
    if config.resume in ("auto", "never"):
        return None
    if holds_run and not location(config.resume).exists():
        raise UsageError(
            f"{config.resume} is gone, and this is not the command that began from it. "
            f"Name another checkpoint, or go on with resume={directory.path}."
        )
    source, checkpoint = locate(config.resume)
    if holds_run and source.path.resolve() != directory.path.resolve():
        raise UsageError(
            f"run.dir={directory.path} already holds a run; set a new one for a branch of {config.resume}, "
            f"or go on with resume={directory.path}."
        )
    ended = source.read_result()
    if checkpoint or source.checkpoints() or (ended and not ended.was_cut_short):
        return location(config.resume)
    log.info("%s ended before its first save, and starts over.", config.resume)
    return None


def find_checkpoint(path: str | Location, world: World | None = None) -> Checkpoint:
    """The checkpoint that `path` names, or the newest good one of that run. Collective over `world`."""
    folders = world.on_main(partial(_candidates, path)) if world else _candidates(path)
    faults: list[str] = []
    for folder in folders:
        damage = _damage(folder, world)
        if damage is None:
            for fault in faults:
                log.warning("Passing over a damaged checkpoint. %s", fault)
            if world:
                return world.together(partial(Checkpoint.read, folder))
            return Checkpoint.read(folder)
        if isinstance(folder, RemotePath):
            folder.downloaded.clear()
        faults.append(f"{folder}: {damage}.")
    raise RunError(
        f"No whole checkpoint is in {path}. {' '.join(faults)} "
        "Restore one from a copy, resume from another, or start over in another run.dir."
    )


def _candidates(path: str | Location) -> list[Location]:
    run, named = locate(path)
    if named:
        return [named]
    if not (checkpoints := run.checkpoints()):
        raise UsageError(f"{path} holds no checkpoint; restore one, or train it again.")
    return list(reversed(checkpoints.values()))


def _damage(folder: Location, world: World | None) -> str | None:
    """Each rank checks a share of the files. Collective over `world`."""
    try:
        if world:
            world.on_main(partial(manifest.check_listing, folder))
            world.together(partial(manifest.verify, folder, world.rank, world.size))
        else:
            manifest.check_listing(folder)
            manifest.verify(folder)
    except manifest.Damaged as found:
        return str(found)
    return None


def adopt(
    directory: RunDirectory,
    start: StartingPoint,
    config: Config,
    mesh: dict[str, int],
    phases: Sequence[Phase],
    world: World,
) -> None:
    """Make the directory that of a run which stands at `start`. On rank 0, once nothing can be refused."""
    step, history = 0, directory
    if start.checkpoint:
        step, history = start.checkpoint.progress.step, locate(start.checkpoint.path)[0]
    with writing(directory.path):
        adopt_history(directory, history, step)
        starts = [row for row in read_rows(history.starts_file) if step and row.get("step", 0) <= step]
        starts.append({"step": step, "time": time.time(), "mesh": mesh, **start.provenance})
        if phases:
            starts[-1]["phases"] = [phase.step for phase in phases]
        if start.request:
            starts[-1]["request"] = start.request
        directory.result_file.unlink(missing_ok=True)
        directory.write_config(config)
        # Last, since from now on the same command goes on from here.
        write_atomically(directory.starts_file, "".join(json.dumps(row) + "\n" for row in starts))
    world.lasting_store.set(f"adopted/{directory.path}", "yes")
