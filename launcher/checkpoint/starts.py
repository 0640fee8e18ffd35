"""starts.jsonl: what each launch of a run adds to its record, and what later launches read from there."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.checkpoint.changes import has_other_validation
from launcher.checkpoint.history import adopt_history
from launcher.checkpoint.resume import StartingPoint, start_that_saved
from launcher.checkpoint.state import Phase
from launcher.config.repeats import request_of
from launcher.config.schema import Config
from launcher.parallel.world import World
from launcher.storage.rundir import RunDirectory, locate, read_records, write_atomically, writing


@dataclass(frozen=True)
class Launch:
    """What a launch records of itself."""

    mesh: dict[str, int]
    phases: Sequence[Phase]
    validation: str  # a hash of what the validation loss is computed on, and how
    is_idle: bool  # whether the run in this directory has no step left to take


def adopt(
    directory: RunDirectory, start: StartingPoint, config: Config, launch: Launch, world: World
) -> None:
    """Make the directory that of a run which stands at `start`. On rank 0, once nothing can be refused."""
    step, history = 0, directory
    if start.checkpoint:
        step, history = start.checkpoint.progress.step, locate(start.checkpoint.path)[0]
    with writing(directory.path):
        starts = [row for row in read_records(history.starts_file) if step and row.get("step", 0) <= step]
        starts.append({"step": step, **_describe(launch, start, config, directory)})
        adopt_history(directory, history, step)
        if not (launch.is_idle and directory.config_file.exists()):  # the record of what ran stays true
            directory.result_file.unlink(missing_ok=True)
            directory.write_config(config)
        # Last, since from now on the same command resumes from here.
        write_atomically(directory.starts_file, "".join(json.dumps(row) + "\n" for row in starts))
    world.lasting_store.set(f"adopted/{directory.path}", "yes")


def final_steps(directory: RunDirectory) -> list[int]:
    """Return the steps at which the run had completed before it was made longer."""
    return [row["step"] for row in read_records(directory.starts_file) if row.get("extends")]


def _describe(
    launch: Launch, start: StartingPoint, config: Config, directory: RunDirectory
) -> dict[str, Any]:
    row = {"time": time.time(), "mesh": launch.mesh, **start.provenance, "validation": launch.validation}
    optional = {
        "phases": [phase.step for phase in launch.phases],
        "request": request_of(config, directory),
        "extends": start.is_complete and not launch.is_idle,
        "rankings": _ranking_starts(launch, start, config),
    }
    return row | {name: value for name, value in optional.items() if value}


def _ranking_starts(launch: Launch, start: StartingPoint, config: Config) -> list[int]:
    """Return the steps after which the validation loss came to measure something else."""
    if start.checkpoint is None:
        return []
    earlier = start_that_saved(start.checkpoint)
    if "validation" in earlier:
        has_changed = earlier["validation"] != launch.validation
    else:
        has_changed = has_other_validation(start.checkpoint, config)
    steps = earlier.get("rankings", [])
    return [*steps, start.checkpoint.progress.step] if has_changed and not launch.is_idle else steps
