"""Preparing a run directory for a launch, and recording each launch in starts.jsonl."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.checkpoint import manifest
from launcher.checkpoint.changes import changed_keys
from launcher.checkpoint.resume import StartingPoint, launch_that_saved
from launcher.checkpoint.state import Phase
from launcher.checkpoint.store import PARTIAL, remove
from launcher.common import progress
from launcher.config.requeue import request_of
from launcher.config.schema import Config
from launcher.parallel.world import World
from launcher.storage import journal
from launcher.storage.files import Location, write_atomically, writing
from launcher.storage.remote import RemotePath, in_parallel
from launcher.storage.results import adopt_task_records
from launcher.storage.rundir import RunDirectory, locate, read_records
from launcher.storage.upgrade import has_other_validation


@dataclass(frozen=True)
class Launch:
    """The facts about a launch that go into starts.jsonl."""

    mesh: dict[str, int]
    phases: Sequence[Phase]
    validation: str  # a hash of what the validation loss is computed on, and how
    is_idle: bool  # whether the run in this directory has no step left to take


def adopt(
    directory: RunDirectory, start: StartingPoint, config: Config, launch: Launch, world: World
) -> None:
    """Prepare the directory for a launch that begins at `start`, and record that launch.

    Call it on rank 0 once nothing more can be refused, since it sets later checkpoints aside.
    """
    step, history = 0, directory
    if start.checkpoint:
        step, history = start.checkpoint.progress.step, locate(start.checkpoint.path)[0]
    with writing(directory.path):
        starts = [
            record for record in read_records(history.starts_file) if step and record.get("step", 0) <= step
        ]
        starts.append({"step": step, **_describe(launch, start, config, directory)})
        _adopt_history(directory, history, step)
        if not (launch.is_idle and directory.config_file.exists()):  # the record of what ran stays true
            directory.result_file.unlink(missing_ok=True)
            directory.write_config(config)
        # Last, since from now on the same command resumes from here.
        write_atomically(directory.starts_file, "".join(json.dumps(record) + "\n" for record in starts))
    world.lasting_store.set(f"adopted/{directory.path}", "yes")


def final_steps(directory: RunDirectory) -> list[int]:
    """Return the steps at which the run had completed before it was made longer."""
    return [record["step"] for record in read_records(directory.starts_file) if record.get("extends")]


def _describe(
    launch: Launch, start: StartingPoint, config: Config, directory: RunDirectory
) -> dict[str, Any]:
    record = {"time": time.time(), "mesh": launch.mesh, **start.provenance, "validation": launch.validation}
    optional = {
        "phases": [phase.step for phase in launch.phases],
        "request": request_of(config, directory),
        "extends": start.is_complete and not launch.is_idle,
        "rankings": _ranking_starts(launch, start, config),
    }
    return record | {name: value for name, value in optional.items() if value}


def _ranking_starts(launch: Launch, start: StartingPoint, config: Config) -> list[int]:
    """Return the steps after which the validation loss changed its meaning, and so is ranked anew."""
    if start.checkpoint is None:
        return []
    earlier = launch_that_saved(start.checkpoint)
    if "validation" in earlier:
        has_changed = earlier["validation"] != launch.validation
    else:
        has_changed = has_other_validation(changed_keys(start.checkpoint, config))
    steps = earlier.get("rankings", [])
    return [*steps, start.checkpoint.progress.step] if has_changed and not launch.is_idle else steps


log = logging.getLogger(__name__)


def _adopt_history(directory: RunDirectory, history: RunDirectory, step: int) -> None:
    """Bring the directory's checkpoints, metrics and scores to `step`.

    `history` is the run that took the steps so far: `directory` itself, unless that is a new branch.
    """
    _remove_unfinished(directory)
    _set_aside(directory, step)
    for own, earlier in (
        (directory.metrics_file, history.metrics_file),
        (directory.layers_file, history.layers_file),
    ):
        if history.path.resolve() != directory.path.resolve() and any(journal.lines(earlier)):
            journal.copy(earlier, own)
        if own is directory.metrics_file or any(journal.lines(own)):
            journal.cut_after(own, step or -1)  # a new start logs its step 0 again
    adopt_task_records(directory, history, step)


def _remove_unfinished(directory: RunDirectory) -> None:
    if isinstance(directory.checkpoints_dir, Path):
        for leftover in directory.checkpoints_dir.glob(f"{PARTIAL}*"):
            with progress.working():
                shutil.rmtree(leftover, ignore_errors=True)
        return
    published = directory.checkpoints()
    for step, folder in directory.step_folders().items():
        if step not in published:
            remove(folder)


def _set_aside(directory: RunDirectory, step: int) -> None:
    """Move the checkpoints and results after `step` into a run directory of their own, under superseded/."""
    later = [path for saved, path in directory.checkpoints().items() if saved > step]
    ended = directory.read_result()
    if not later and not (ended and ended.step > step and not ended.was_cut_short):
        return
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:8]}"
    aside = RunDirectory(directory.path / "superseded" / name)
    aside.checkpoints_dir.mkdir(parents=True)
    journal.copy(directory.metrics_file, aside.metrics_file)
    if any(journal.lines(directory.layers_file)):
        journal.copy(directory.layers_file, aside.layers_file)
    for file in (directory.config_file, directory.starts_file, directory.result_file, directory.tasks_file):
        if file.exists():
            write_atomically(aside.path / file.name, file.read_bytes())
    for path in later:
        _move(path, aside.checkpoints_dir / path.name)
    log.info("What came after step %d is now in %s", step, aside.path)


def _move(checkpoint: Location, target: Location) -> None:
    if isinstance(checkpoint, Path):
        checkpoint.rename(str(target))
        return
    assert isinstance(target, RemotePath)
    target.mkdir()
    files = [file for file in checkpoint.iterdir() if file.name != manifest.NAME]
    in_parallel(lambda file: file.copy_to(target / file.name), files)
    (checkpoint / manifest.NAME).copy_to(target / manifest.NAME)
    remove(checkpoint)
