"""Finding where a run starts from, and readying its directory without destroying anything."""

import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from launcher.checkpoint import manifest
from launcher.checkpoint.changes import check_same_model, describe_changes
from launcher.checkpoint.provenance import describe_drift, provenance
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.store import PARTIAL
from launcher.config.schema import Config
from launcher.errors import RunError, UsageError
from launcher.parallel.world import World
from launcher.storage.lock import RunLock
from launcher.storage.rundir import (
    RunDirectory,
    choose_directory,
    locate,
    read_rows,
    write_atomically,
    writing,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: Checkpoint | None = None  # to go on from
    weights: Checkpoint | None = None  # to start a new run from
    notes: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)  # of this start, taken before any long wait


def find_directory(config: Config, world: World) -> RunDirectory:
    """Collective. The store remembers a new directory for the workers that torchrun starts again."""

    def choose() -> RunDirectory:
        store = world.lasting_store
        if not store.check(["run_dir"]):
            store.set("run_dir", os.fsencode(choose_directory(config.run.dir, config.resume).path))  # type: ignore[arg-type]
        return RunDirectory(os.fsdecode(store.get("run_dir")))

    return world.on_main(choose)


@contextmanager
def locked(directory: RunDirectory, world: World, patience: float) -> Iterator[RunLock]:
    """Rank 0 holds the lock for all. Collective."""
    lock = RunLock(directory)
    world.on_main(partial(lock.acquire, patience))
    try:
        yield lock
    finally:
        lock.release()


def find_start(config: Config, directory: RunDirectory, world: World) -> StartingPoint:
    """Collective."""
    source = world.on_main(partial(_source, config, directory, world))
    now = world.on_main(partial(provenance, config))
    if source is None:
        if config.train.init_from is None:
            return StartingPoint(provenance=now)
        weights = find_checkpoint(config.train.init_from, world)
        check_same_model(weights, config)
        return StartingPoint(
            weights=weights, notes=[f"Starting from the weights of {weights.path}"], provenance=now
        )

    checkpoint = find_checkpoint(source, world)
    changes, step = describe_changes(checkpoint, config), checkpoint.progress.step
    if step > config.train.steps:
        raise UsageError(
            f"train.steps is {config.train.steps}, and {checkpoint.path} is at step {step}; raise it."
        )
    changes += describe_drift(_start_that_saved(checkpoint), now)
    notes = [
        f"Resuming after step {step}, from {checkpoint.path}",
        *(f"  changed {line}" for line in changes),
    ]
    return StartingPoint(checkpoint, notes=notes, provenance=now)


def _start_that_saved(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its row of starts.jsonl, which is empty for a checkpoint that was taken out of its run."""
    starts = read_rows(locate(checkpoint.path)[0].starts_file)
    return next((row for row in reversed(starts) if row.get("step", 0) < checkpoint.progress.step), {})


def _source(config: Config, directory: RunDirectory, world: World) -> Path | None:
    # Workers that torchrun starts again have the same command line, but must not start over with it.
    restarted = world.lasting_store.check([f"adopted/{directory.path}"])
    if config.resume == "auto" or (restarted and directory.checkpoints()):
        return directory.path if directory.checkpoints() else None
    if config.resume == "never":
        if directory.checkpoints():
            raise UsageError(
                f"resume=never would start over in {directory.path}, which holds a run; "
                "set another run.dir, or resume=auto to go on with it."
            )
        return None
    source, checkpoint = locate(config.resume)
    if source.path.resolve() != directory.path.resolve() and directory.checkpoints():
        raise UsageError(
            f"run.dir={directory.path} already holds a run; set a new one for a branch of {config.resume}, "
            f"or go on with resume={directory.path}."
        )
    ended = source.read_result()
    if checkpoint or source.checkpoints() or (ended and ended.status != "failed"):
        return Path(config.resume)
    log.info("%s ended before its first save, and starts over.", config.resume)
    return None


def find_checkpoint(path: str | Path, world: World | None = None) -> Checkpoint:
    """The checkpoint that `path` names, or the newest good one of that run. Collective over `world`."""
    folders = world.on_main(partial(_candidates, path)) if world else _candidates(path)
    faults: list[str] = []
    for folder in folders:
        damage = _damage(folder, world)
        if damage is None:
            for fault in faults:
                log.warning("Passing over a damaged checkpoint. %s", fault)
            return Checkpoint.read(folder)
        faults.append(f"{folder}: {damage}.")
    raise RunError(
        f"No whole checkpoint is in {path}. {' '.join(faults)} "
        "Restore one from a copy, resume from another, or start over in another run.dir."
    )


def _candidates(path: str | Path) -> list[Path]:
    run, named = locate(path)
    if named:
        return [named]
    if not run.checkpoints():
        raise UsageError(f"{path} holds no checkpoint; restore one, or train it again.")
    return list(reversed(run.checkpoints().values()))


def _damage(folder: Path, world: World | None) -> str | None:
    """Each rank checks a share of the files. Collective over `world`."""

    def check(rank: int, ranks: int) -> str | None:
        try:
            manifest.verify(folder, rank, ranks)
        except manifest.Damaged as found:
            return str(found)
        return None

    if world is None:
        return check(0, 1)
    return next(filter(None, world.gather(world.together(partial(check, world.rank, world.size)))), None)


def adopt(
    directory: RunDirectory, start: StartingPoint, config: Config, mesh: dict[str, int], world: World
) -> None:
    """Make the directory that of a run which stands at `start`. On rank 0, once nothing can be refused."""
    step, history = 0, directory
    if start.checkpoint:
        step, history = start.checkpoint.progress.step, locate(start.checkpoint.path)[0]
    with writing(directory.path):
        for leftover in directory.checkpoints_dir.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        _set_aside(directory, step)
        if history.path.resolve() != directory.path.resolve() and history.metrics_file.exists():
            shutil.copyfile(history.metrics_file, directory.metrics_file)
        _cut_after(directory.metrics_file, step)
        starts = [row for row in read_rows(history.starts_file) if step and row.get("step", 0) <= step]
        starts.append({"step": step, "time": time.time(), "mesh": mesh, **start.provenance})
        write_atomically(directory.starts_file, "".join(json.dumps(row) + "\n" for row in starts))
        directory.result_file.unlink(missing_ok=True)
        directory.write_config(config)
    world.lasting_store.set(f"adopted/{directory.path}", "yes")


def _cut_after(metrics: Path, step: int) -> None:
    """Drop the rows of later steps, and one that a kill cut short. It reads from the end, and no further."""
    with metrics.open("a+b") as file:
        if not file.tell():
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    if json.loads(text[start:end])["step"] <= step:
                        break
                end = start
        file.truncate(end)


def _set_aside(directory: RunDirectory, step: int) -> None:
    """Move what lies beyond `step` into superseded/, where it is a run directory of its own."""
    later = [path for saved, path in directory.checkpoints().items() if saved > step]
    ended = directory.read_result()
    if not later and not (ended and ended.step > step and ended.status != "failed"):
        return
    shelf = directory.path / "superseded"
    shelf.mkdir(exist_ok=True)
    aside = RunDirectory(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir=shelf))
    shutil.copymode(shelf, aside.path)
    aside.checkpoints_dir.mkdir()
    for file in (directory.config_file, directory.metrics_file, directory.starts_file, directory.result_file):
        if file.exists():
            shutil.copy(file, aside.path)
    for path in later:
        path.rename(aside.checkpoints_dir / path.name)
    log.info("What came after step %d is now in %s", step, aside.path)
