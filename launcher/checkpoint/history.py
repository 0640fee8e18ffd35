"""Bringing a run directory's checkpoints and metrics to the step that a start begins at."""

import logging
import shutil
import time
import uuid
from pathlib import Path

from launcher.checkpoint import manifest
from launcher.checkpoint.store import PARTIAL, remove
from launcher.common import progress
from launcher.storage import journal
from launcher.storage.files import Location, write_atomically
from launcher.storage.remote import RemotePath, in_parallel
from launcher.storage.results import adopt_task_records
from launcher.storage.rundir import RunDirectory

log = logging.getLogger(__name__)


def adopt_history(directory: RunDirectory, history: RunDirectory, step: int) -> None:
    """`history` is the run that took the steps so far: `directory` itself, unless that is a new branch."""
    _remove_unfinished(directory)
    _set_aside(directory, step)
    if history.path.resolve() != directory.path.resolve() and any(journal.lines(history.metrics_file)):
        journal.copy(history.metrics_file, directory.metrics_file)
    journal.cut_after(directory.metrics_file, step)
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
    """Move what lies beyond `step` into superseded/, where it is a run directory of its own."""
    later = [path for saved, path in directory.checkpoints().items() if saved > step]
    ended = directory.read_result()
    if not later and not (ended and ended.step > step and not ended.was_cut_short):
        return
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:8]}"
    aside = RunDirectory(directory.path / "superseded" / name)
    aside.checkpoints_dir.mkdir(parents=True)
    journal.copy(directory.metrics_file, aside.metrics_file)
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
